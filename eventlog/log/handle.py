"""One user's hold on one generation of a thread."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TypeVar

from eventlog.errors import PrunedError, ThreadDeletedError
from eventlog.log.collect import collect
from eventlog.log.journal import Journal
from eventlog.log.names import check_name
from eventlog.log.seal import bury
from eventlog.log.tenant import Tenant
from eventlog.log.transaction import Transaction
from eventlog.log.view import View

T = TypeVar("T")


class Handle:
    """It takes the first generation that it finds or starts, and writes to no other.

    So a late write never revives one.
    """

    def __init__(self, tenant: Tenant, thread_id: str) -> None:
        self.tenant = tenant
        self.thread_id = check_name(thread_id, "A thread id")
        self.generation: int | None = None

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

    def commit(self, build: Callable[[Transaction], T], *, linger_s: float = 0, alone: bool = False) -> T:
        """See `Journal.commit`."""

        def fenced(transaction: Transaction) -> tuple[T, int | None]:
            if self.generation not in (None, transaction.generation):
                raise ThreadDeletedError(
                    f"Thread {self.thread_id!r} was deleted. To start again under that id, open a new handle."
                )
            result = build(transaction)
            return result, transaction.generation if transaction.exists or transaction.writes else None

        result, self.generation = self.journal.commit(fenced, linger_s=linger_s, alone=alone)
        return result

    def delete(self, check: Callable[[Transaction], None] | None = None) -> None:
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
        journal.commit(build, alone=True)
        self.generation = None
        journal.upkeep.wait()
        with journal.reading() as view:
            head = view.head.copy()
        if head.base >= journal.history.layout.first:
            with suppress(PrunedError):  # A compaction got there first.
                bury(journal.history, head)
        if head.base and not self.tenant.objects.store.grace_s:
            collect(journal.history, exported=0)
