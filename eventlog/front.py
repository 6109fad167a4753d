"""The front door."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self

from eventlog.log.handle import Handle
from eventlog.log.objects import Objects
from eventlog.log.runtime import off_loop
from eventlog.log.tenant import Tenant
from eventlog.store import Store, open_store
from eventlog.thread import Thread


class EventLog:
    """One tenant's threads in a folder or under `s3://bucket/prefix`.

    Opening it sends no request and creates nothing.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store = ".eventlog",
        *,
        tenant: str = "default",
        s3_client: Any = None,
        s3_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._tenant = Tenant(Objects(open_store(store, s3_client=s3_client, s3_options=s3_options), tenant))

    def __repr__(self) -> str:
        objects = self._tenant.objects
        return f"EventLog({objects.store.url!r}, tenant={objects.tenant!r})"

    def thread(self, thread_id: str) -> Thread:
        """A handle on a thread, which begins to exist with its first event."""
        return Thread(Handle(self._tenant, thread_id))

    def threads(self, prefix: str = "") -> list[str]:
        """The ids of the threads that have events, sorted."""
        return sorted(thread_id for thread_id in self._tenant.thread_ids() if thread_id.startswith(prefix))

    async def athreads(self, prefix: str = "") -> list[str]:
        return await off_loop(self.threads, prefix)

    def close(self) -> None:
        """Wait for background packing and free the caches. Events are durable without it, and the log stays usable."""
        self._tenant.close()

    async def aclose(self) -> None:
        await off_loop(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()
