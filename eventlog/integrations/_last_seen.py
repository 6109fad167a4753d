"""Notices a second writer, for frameworks that overwrite without saying which version they started from."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from eventlog import limits
from eventlog.cache import Cache
from eventlog.log.transaction import Transaction
from eventlog.log.view import View

_LIMIT_BYTES = 64 * limits.MIB
_ENTRY_BYTES = 400


class LastSeen:
    """The seq at which one adapter last read or wrote each thing. Seq 0 means that it did not exist."""

    def __init__(self) -> None:
        self._seen: Cache[Hashable, tuple[int, int]] = Cache(_LIMIT_BYTES)

    def knows(self, key: Hashable) -> bool:
        return self._seen.get(key) is not None

    def read(self, view: View, key: Hashable, seq: int) -> None:
        self._seen.put(key, (view.generation, seq), _ENTRY_BYTES)

    def wrote(self, transaction: Transaction, key: Hashable, seq: int) -> None:
        transaction.local[self, key] = version = (transaction.generation, seq)
        transaction.on_commit(partial(self._seen.put, key, version, _ENTRY_BYTES))

    def is_current(self, transaction: Transaction, key: Hashable, seq: int, *, if_unseen: bool) -> bool:
        seen = transaction.local.get((self, key)) or self._seen.get(key)
        return if_unseen if seen is None else seen == (transaction.generation, seq)
