"""One tenant's objects: its prefix in the store, the envelope around them, and the checks before first use."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from eventlog.errors import (
    CorruptionError,
    EncryptionKeyError,
    FormatError,
    InvalidInputError,
    OutcomeUnknownError,
    ReadOnlyError,
    StoreError,
    StoreUnavailableError,
)
from eventlog.log import envelope
from eventlog.log.envelope import FAST
from eventlog.log.format import VERSION
from eventlog.log.keyring import Keyring, list_keys, store_key
from eventlog.log.masters import KEY_VARIABLE, Master
from eventlog.log.names import check_name, to_key
from eventlog.log.runtime import Runtime, Stamp
from eventlog.store import Entry, Page, Store, open_store
from eventlog.store.local import LocalStore
from eventlog.values.redaction import Redaction

T = TypeVar("T")

FORMAT_NAME = "format.json"


@dataclass(frozen=True)
class Settings:
    """What a job's worker process needs to open the same tenant. It holds the master keys."""

    url: str
    tenant: str
    grace_s: float
    read_only: bool
    masters: tuple[Master, ...] = field(repr=False)
    s3_options: dict[str, Any] = field(repr=False, hash=False)

    def open(self) -> Objects:
        store = open_store(self.url, s3_options=self.s3_options)
        store.grace_s = self.grace_s
        return Objects(store, self.tenant, masters=self.masters, read_only=self.read_only)


class Objects:
    """Names here are relative to the tenant, so nothing above this class can reach another one."""

    def __init__(
        self,
        store: Store,
        tenant: str,
        runtime: Runtime | None = None,
        *,
        masters: tuple[Master, ...] = (),
        redaction: Redaction | None = None,
        read_only: bool = False,
    ) -> None:
        self.store = store
        self.tenant = check_name(tenant, "A tenant")
        self.prefix = to_key(self.tenant) + "/"
        self.runtime = runtime or Runtime()
        self.masters = masters
        self.redaction = redaction
        self.read_only = read_only
        self._keyring: Keyring | None = None
        self._format: bytes | None = None
        self._proven = False

    def settings(self) -> Settings:
        store, options = self.store, {}
        if type(store) is not LocalStore:
            from eventlog.store.s3 import S3Store

            if type(store) is not S3Store or store.has_given_client:
                raise InvalidInputError(f"Another process cannot open {store.url} from its address alone.")
            options = store.options
        return Settings(store.url, self.tenant, store.grace_s, self.read_only, self.masters, options)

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
        if data is None:
            return None
        if not self.exists() and self.masters:
            raise CorruptionError(f"{self.place(FORMAT_NAME)} is missing.")
        return envelope.unwrap(name, self.place(name), data, self._keyring)

    def write(self, name: str, payload: bytes, level: int = FAST) -> bool:
        return self.create(name, self.wrap(name, payload, level))

    def wrap(self, name: str, payload: bytes, level: int = FAST) -> bytes:
        self.prepare_to_write()
        return envelope.wrap(name, payload, level, self._keyring.current() if self._keyring else None)

    def create(self, name: str, data: bytes) -> bool:
        self.prepare_to_write()
        return self.store.create(self.prefix + name, data)

    def delete(self, names: Sequence[str]) -> None:
        if names:
            self.require_writable()
            self.store.delete([self.prefix + name for name in names])

    def purge(self, prefix: str) -> None:
        """Remove the bytes that no listing shows: a versioned bucket's old versions, a folder's temporary files."""
        self.require_writable()
        self.store.purge_versions(self.prefix + prefix)

    def require_writable(self) -> None:
        if self.read_only:
            raise ReadOnlyError(f"{self.place('')} was opened read-only.")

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

    def opening(self, calls: Sequence[Callable[[], Any]]) -> Sequence[Any]:
        """As `together`. On first use the format and the keys are looked up in the same round."""
        if self._format is not None:
            if self._keyring is not None:
                self._keyring.get(1)  # A wrong key is refused every time, even where there is nothing to read.
            return self.together(calls)
        if not self.masters:
            return self.together([*calls, self.exists])[:-1]
        all_calls: list[Callable[[], Any]] = [*calls, self.exists, lambda: list_keys(self)]
        *results, _, listing = self.together(all_calls)
        if self._keyring is not None:
            self._keyring.load(listing)
        return results

    def keyring(self) -> Keyring | None:
        """None if the tenant is plain, or still empty. Refuses a wrong or missing key."""
        self.opening([])
        return self._keyring

    def rotate_key(self, master: Master) -> int:
        self.require_writable()
        # The new key goes last, so that it is tried if an earlier attempt died after its claim.
        if self.masters and master not in self.masters:
            self.masters += (master,)
        if (keyring := self.keyring()) is None:
            raise EncryptionKeyError(f"Tenant {self.tenant!r} has no encrypted data, so it has no key to rotate.")
        self.prepare_to_write()
        return keyring.rotate(master)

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
        if "key" in settings and not self.masters:
            raise EncryptionKeyError(
                f"Tenant {self.tenant!r} in {self.store.url} is encrypted. Pass key= or set {KEY_VARIABLE}."
            )
        if self.masters and "key" not in settings:
            raise EncryptionKeyError(
                f"Tenant {self.tenant!r} in {self.store.url} is not encrypted, but a key was given. Encryption starts "
                f"with a new tenant. To open this one, pass key=False or unset {KEY_VARIABLE}."
            )
        if self.masters and self._keyring is None:
            self._keyring = Keyring(self, settings["key"])

    def prepare_to_write(self) -> None:
        """Mark the tenant's format, and prove that the store refuses a second create: fencing rests on that."""
        if self._proven:
            return
        self.require_writable()
        key = self.prefix + FORMAT_NAME
        try:
            if not self.exists():
                # Of two first writers, the one that creates this object decides whether the tenant is encrypted.
                first_key = {"key": store_key(self, self.masters[0])} if self.masters else {}
                self.store.create(key, json.dumps({"format": VERSION, **first_key}).encode() + b"\n")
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
    if not re.fullmatch("[0-9a-f]+", str(settings.get("key", 0))):
        raise CorruptionError(f"{place} is damaged: it names no valid key.")
    return settings
