"""One tenant's objects: its prefix in the store, the envelope around them, and the checks before first use."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from eventlog.errors import CorruptionError, FormatError, OutcomeUnknownError, StoreError, StoreUnavailableError
from eventlog.log.envelope import FAST, Envelope
from eventlog.log.format import VERSION
from eventlog.log.names import check_name, to_key
from eventlog.log.runtime import Runtime, Stamp
from eventlog.store import Entry, Page, Store

T = TypeVar("T")

FORMAT_NAME = "format.json"


class Objects:
    """Names here are relative to the tenant, so nothing above this class can reach another one."""

    def __init__(self, store: Store, tenant: str, runtime: Runtime | None = None) -> None:
        self.store = store
        self.tenant = check_name(tenant, "A tenant")
        self.prefix = to_key(self.tenant) + "/"
        self.runtime = runtime or Runtime()
        self.envelope = Envelope()
        self._format: bytes | None = None
        self._proven = False

    def place(self, name: str) -> str:
        """The object's full address, for messages."""
        return f"{self.store.url}/{self.prefix}{name}"

    def fresh(self, stamp: Stamp | None) -> bool:
        """Whether nothing that lacked a cover at `stamp` can have been deleted yet."""
        grace_s = self.store.grace_s
        return stamp is not None and grace_s > 0 and self.runtime.age_s(stamp) < grace_s / 2

    def together(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """In parallel where that pays, otherwise in order."""
        return self.runtime.parallel(calls) if self.store.remote else [call() for call in calls]

    def read(self, name: str) -> bytes | None:
        data = self.store.get(self.prefix + name)
        return None if data is None else self.envelope.unwrap(name, self.place(name), data)

    def write(self, name: str, payload: bytes, level: int = FAST) -> bool:
        return self.create(name, self.wrap(name, payload, level))

    def wrap(self, name: str, payload: bytes, level: int = FAST) -> bytes:
        self.prepare_to_write()
        return self.envelope.wrap(name, payload, level)

    def create(self, name: str, data: bytes) -> bool:
        self.prepare_to_write()
        return self.store.create(self.prefix + name, data)

    def delete(self, names: Sequence[str]) -> None:
        if names:
            self.store.delete([self.prefix + name for name in names])

    def list(self, prefix: str, *, after: str = "", limit: int = 1000, details: bool = False) -> Page:
        page = self.store.list(self.prefix + prefix, after=after and self.prefix + after, limit=limit, details=details)
        if not page.entries:
            return page
        skip = len(self.prefix)
        return Page([Entry(key[skip:], size, time) for key, size, time in page.entries], page.more, page.time_s)

    def scan(self, prefix: str, *, details: bool = False) -> Iterator[Entry]:
        skip = len(self.prefix)
        return (
            Entry(key[skip:], size, time) for key, size, time in self.store.scan(self.prefix + prefix, details=details)
        )

    @property
    def format_checked(self) -> bool:
        return self._format is not None

    def exists(self) -> bool:
        """Whether anything was ever written to this tenant. Refuses a format that this release does not know."""
        if self._format is None and (data := self.store.get(self.prefix + FORMAT_NAME)) is not None:
            self._accept(_parse_format(self.place(FORMAT_NAME), data))
            self._format = data
        return self._format is not None

    def _accept(self, settings: dict[str, Any]) -> None:
        if settings["format"] != VERSION:
            raise FormatError(
                f"{self.place('')} is in the newer format {settings['format']}; this release reads format {VERSION}. "
                "Upgrade eventlog."
            )

    def prepare_to_write(self) -> None:
        """Mark the tenant's format, and prove that the store refuses a second create: fencing rests on that."""
        if self._proven:
            return
        key = self.prefix + FORMAT_NAME
        try:
            if not self.exists():
                self.store.create(key, json.dumps({"format": VERSION}).encode() + b"\n")
                self.exists()
            if self._format is None:
                raise StoreError(f"{self.place(FORMAT_NAME)} cannot be read just after it was written.")
            overwrote = self.store.create(key, self._format)
        except OutcomeUnknownError as error:
            raise StoreUnavailableError(f"{self.store.url} did not answer; no event was written.") from error
        if overwrote:
            raise StoreError(
                f"{self.store.url} overwrote an object despite If-None-Match, so it cannot keep two writers apart. "
                "Use a store with conditional writes, such as S3 or MinIO."
            )
        self._proven = True


def _parse_format(place: str, data: bytes) -> dict[str, Any]:
    try:
        settings = json.loads(data)
    except (ValueError, RecursionError):
        settings = None
    if not isinstance(settings, dict) or type(settings.get("format")) is not int:
        raise CorruptionError(f"{place} is damaged: it names no format version.")
    return settings
