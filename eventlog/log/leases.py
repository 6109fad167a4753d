"""One writer at a time.

A lease is a record with an expiry in store time and an epoch: the number of the segment that acquired it. Safety
never rests on a clock. The expiry only says when another writer may take over, and that commit fences the old holder.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from eventlog.errors import InvalidInputError, LeaseHeldError, LeaseLostError
from eventlog.log.events import to_datetime
from eventlog.log.runtime import Stamp
from eventlog.log.transaction import Transaction
from eventlog.log.view import View
from eventlog.values.wire import encode

T = TypeVar("T")

SPACE = "lease"
DEFAULT_S = 30.0
_LONGEST_S = 86_400


class Lease(NamedTuple):
    epoch: int
    expires_us: int


@dataclass(slots=True)
class Hold:
    """The holder's side of a lease."""

    epoch: int
    duration_s: float
    renewed: Stamp  # Taken before the last renewal began, so the lease lasts at least `duration_s` from then.
    watch: Callable[[Transaction], None] | None = None  # Sees the state that each of the holder's commits starts from.


def check_duration(lease_s: float) -> float:
    if isinstance(lease_s, bool) or not isinstance(lease_s, int | float) or not 0 < lease_s <= _LONGEST_S:
        raise InvalidInputError(f"A lease lasts more than 0 and at most {_LONGEST_S} seconds, not {lease_s!r:.60}.")
    return float(lease_s)


def recorded(view: View) -> Lease | None:
    piece = view.record(SPACE, "")
    return None if piece is None else Lease(*view.values.thaw(piece))


def live(view: View, now_us: int) -> Lease | None:
    lease = recorded(view)
    return lease if lease and lease.expires_us > now_us else None


def still_held(lease: Lease | None, hold: Hold) -> bool:
    """The fence."""
    return lease is not None and lease.epoch == hold.epoch


def acquire(transaction: Transaction, duration_s: float) -> int:
    """Returns the epoch."""
    require_free(transaction)
    epoch = transaction.number + 1
    _write(transaction, epoch, duration_s)
    return epoch


def release(transaction: Transaction) -> None:
    transaction.remove(SPACE, "")


def require_free(transaction: Transaction) -> None:
    if lease := live(transaction, transaction.now_us):
        raise LeaseHeldError(
            f"Thread {transaction.thread_id!r} is leased to another writer until "
            f"{to_datetime(lease.expires_us):%Y-%m-%d %H:%M:%S} UTC, or longer if it renews. Nothing was written."
        )


def as_holder(transaction: Transaction, hold: Hold, began: Stamp, build: Callable[[Transaction], T]) -> T:
    """Run `build` if the lease is still ours, and renew it with whatever that writes."""
    if not still_held(recorded(transaction), hold):
        raise LeaseLostError(
            f"The lease on thread {transaction.thread_id!r} lapsed, and another writer has been there since. "
            "Nothing was written."
        )
    if hold.watch is not None:
        hold.watch(transaction)
    writes = transaction.writes
    result = build(transaction)
    if transaction.writes != writes and transaction.record(SPACE, "") is not None:
        renew(transaction, hold)
        transaction.on_commit(lambda: setattr(hold, "renewed", max(hold.renewed, began)))
    return result


def as_other(transaction: Transaction, build: Callable[[Transaction], T]) -> T:
    """Run `build`, which may write only if nobody holds the lease. A write ends a lapsed one for good."""
    if transaction.record(SPACE, "") is None:
        return build(transaction)
    writes = transaction.writes
    result = build(transaction)
    if transaction.writes != writes:
        require_free(transaction)
        release(transaction)
    return result


def renew(transaction: Transaction, hold: Hold) -> None:
    _write(transaction, hold.epoch, hold.duration_s)


def _write(transaction: Transaction, epoch: int, duration_s: float) -> None:
    transaction.put(SPACE, "", encode([epoch, transaction.now_us + math.ceil(duration_s * 1e6)]))
