"""One user's hold on one generation of a thread."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import TypeVar

from eventlog.errors import (
    ConflictError,
    EventLogError,
    LeaseHeldError,
    OutcomeUnknownError,
    PrunedError,
    ThreadDeletedError,
)
from eventlog.log import leases
from eventlog.log.collect import collect
from eventlog.log.journal import Journal
from eventlog.log.names import check_name
from eventlog.log.seal import bury
from eventlog.log.tenant import Tenant
from eventlog.log.transaction import Transaction
from eventlog.log.view import View

T = TypeVar("T")

logger = logging.getLogger("eventlog")


class Handle:
    """It takes the first generation that it finds or starts, and writes to no other.

    So a late write never revives one.
    """

    def __init__(self, tenant: Tenant, thread_id: str) -> None:
        self.tenant = tenant
        self.thread_id = check_name(thread_id, "A thread id")
        self.generation: int | None = None
        self.hold: leases.Hold | None = None

    @property
    def journal(self) -> Journal:
        return self.tenant.journal(self.thread_id)

    @contextmanager
    def reading(self) -> Iterator[View]:
        """See `Journal.reading`."""
        with self.journal.reading() as view:
            if self.generation is None and view.exists:
                self.generation = view.generation
            yield view

    def commit(
        self, build: Callable[[Transaction], T], *, linger_s: float = 0, alone: bool = False, past_lease: bool = False
    ) -> T:
        """See `Journal.commit`. While the thread is leased, only the holder may write, unless `past_lease`."""
        if not past_lease:
            build = self._under_lease(build)

        used = [self.generation]

        def fenced(transaction: Transaction) -> T:
            if self.generation not in (None, transaction.generation):
                raise ThreadDeletedError(
                    f"Thread {self.thread_id!r} was deleted. To start again under that id, open a new handle."
                )
            result = build(transaction)
            used[:] = [transaction.generation if transaction.exists or transaction.writes else None]
            return result

        try:
            result = self.journal.commit(fenced, linger_s=linger_s, alone=alone)
        except OutcomeUnknownError:
            # It may have landed and been erased since. A retry must not write it again under a new generation.
            self.generation = used[0]
            raise
        self.generation = used[0]
        return result

    def _under_lease(self, build: Callable[[Transaction], T]) -> Callable[[Transaction], T]:
        if self.hold is None:
            return partial(leases.as_other, build=build)
        return partial(leases.as_holder, hold=self.hold, began=self.tenant.objects.runtime.stamp(), build=build)

    @contextmanager
    def leased(self, duration_s: float) -> Iterator[None]:
        if self.hold is not None:
            raise LeaseHeldError(f"This handle already holds the lease on thread {self.thread_id!r}.")
        began = self.tenant.objects.runtime.stamp()
        epoch = self.commit(partial(leases.acquire, duration_s=duration_s), past_lease=True)
        self.hold = leases.Hold(epoch, duration_s, began)
        try:
            with self.heartbeats():
                yield
        finally:
            with suppress(EventLogError):  # It is lost already, or will lapse.
                self.commit(leases.release)
            self.hold = None

    def renew(self) -> None:
        """A commit with no event."""
        if hold := self.hold:
            self.commit(partial(leases.renew, hold=hold))

    @contextmanager
    def heartbeats(self) -> Iterator[None]:
        """Keep the lease while the holder has nothing else to commit."""
        hold, runtime = self.hold, self.tenant.objects.runtime
        assert hold is not None

        def beat() -> bool:
            try:
                if self.hold is hold and runtime.age_s(hold.renewed) > hold.duration_s / 4:
                    self.renew()
            except ConflictError:
                return False
            except EventLogError as error:
                logger.warning("Could not renew the lease on %r: %s", self.thread_id, error)
            return True

        stop = runtime.every(hold.duration_s / 6, beat)
        try:
            yield
        finally:
            stop()

    def delete(self, check: Callable[[Transaction], None] | None = None, *, past_lease: bool = False) -> None:
        """Hide the thread and fence its writers.

        Where no grace period applies, its bytes go too. `check` may refuse.
        """

        def build(transaction: Transaction) -> None:
            # If this handle's generation is gone already, the thread under its id is someone else's.
            if transaction.exists and self.generation in (None, transaction.generation):
                if check is not None:
                    check(transaction)
                transaction.delete()

        journal = self.journal
        journal.commit(build if past_lease else self._under_lease(build), alone=True)
        self.generation = None
        journal.upkeep.wait()
        with journal.reading() as view:
            head = view.head.copy()
        if head.base >= journal.history.layout.first:
            with suppress(PrunedError):  # A compaction got there first.
                bury(journal.history, head)
        if head.base and not self.tenant.objects.store.grace_s:
            collect(journal.history, exported=0)
