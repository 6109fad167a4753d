"""Keeps one process's idea of a thread's head in step with the store, and decides who won each segment."""

from __future__ import annotations

from eventlog.errors import CorruptionError, EventLogError, OutcomeUnknownError, PrunedError, StoreUnavailableError
from eventlog.log.format import Block, Commit, Snapshot
from eventlog.log.head import Head
from eventlog.log.history import History, batches
from eventlog.log.layout import Layout, list_covered
from eventlog.log.names import Part
from eventlog.log.runtime import Stamp

_PROBES = 3
_REPLAY_RATHER_THAN_RESTORE = 64


class Cursor:
    """Not thread-safe: the journal holds its lock around every call."""

    def __init__(self, history: History) -> None:
        self.head = Head()
        self.loaded = False
        self.read_from = 1  # The first segment since the snapshot that the head was restored from.
        self.others_wrote = False
        self._history = history
        self._objects = history.objects
        # As of this moment no segment after the head had a cover.
        self._clear_at: Stamp | None = None
        self._unresolved: tuple[Block, bytes] | None = None

    @property
    def fresh(self) -> bool:
        return self._objects.fresh(self._clear_at)

    def forget(self) -> None:
        """Start again from the store, because an error may have left the head half changed."""
        self.head, self.loaded, self.read_from, self._clear_at = Head(), False, 1, None

    def catch_up(self) -> None:
        """Afterwards the head holds every commit that was acknowledged before this call."""
        for _ in range(_PROBES):
            if not self.fresh:
                break
            block = self._history.read_block(self._history.names.segment(self.head.number + 1))
            if not self.fresh:
                break
            if block is None:
                return
            self._history.remember(block)
            self._advance(block)
            self.others_wrote = True
        self._history.using(self._replay, self._history.relist())

    def _replay(self, layout: Layout) -> None:
        history, head = self._history, self.head
        if layout.head < head.number:
            raise CorruptionError(f"{self._objects.place(history.names.segment(head.number).name)} is missing.")
        if layout.head > head.number:
            self.others_wrote = True
            start = layout.start(head.number)
            skips = start.last - head.number if start else 0
            if self.loaded and head.number + 1 >= layout.first and skips <= _REPLAY_RATHER_THAN_RESTORE:
                start = None
            for batch in batches(layout.tile((start.last if start else head.number) + 1, layout.head)):
                blocks = self._restore(layout, start, batch) if start else history.fetch(layout, batch)
                start = None
                for block in blocks:
                    self._advance(block)
        self.loaded, self._clear_at = True, layout.stamp

    def _restore(self, layout: Layout, start: Part, batch: list[Part]) -> list[Block]:
        """Read the snapshot in the same round of requests as the first blocks after it."""
        history = self._history
        snapshots: list[Snapshot] = []
        blocks = history.fetch(layout, batch, lambda: snapshots.append(history.read_snapshot(start)))
        self.head, self.read_from = history.restore(start, snapshots[0]), start.last + 1
        return blocks

    def _advance(self, block: Block) -> None:
        try:
            self.head.advance(block, block.last)
        except BaseException:
            self.forget()
            raise

    def prepare(self) -> bool:
        """Get ready to commit. True if the head is now known to be the latest."""
        if self._unresolved is not None:
            self._resolve(*self._unresolved)
        elif self.loaded and (self.fresh or not self._covers(self.head.number + 1)):
            return False
        self.catch_up()
        return True

    def _resolve(self, block: Block, data: bytes) -> None:
        """A commit whose outcome is unknown may still land, so the next one may not take its number."""
        self.catch_up()
        if self.head.number == block.first - 1:
            try:
                self._objects.create(self._history.names.segment(block.first).name, data)
            except OutcomeUnknownError as error:
                raise StoreUnavailableError(
                    f"An earlier write is still unanswered, so this one was not sent. {error}"
                ) from error
        self._unresolved = None

    def _covers(self, number: int) -> bool:
        covered, stamp = list_covered(self._objects, self._history.names)
        if covered < number:
            self._clear_at = stamp
        return covered >= number

    def send(self, name: str, block: Block, data: bytes) -> bool:
        """Try to commit the next segment. False means that another writer has it, and the head has caught up."""
        stamp = self._objects.runtime.stamp()
        self._unresolved = (block, data)
        try:
            created = self._objects.create(name, data)
        except EventLogError as error:
            if not isinstance(error, OutcomeUnknownError):
                self._unresolved = None
            raise
        try:
            if created and self.fresh:
                self._clear_at = stamp
            elif not created or self._covers(block.first):
                ours = self._read_back(block)
                self._unresolved = None
                return ours
        except EventLogError as error:
            raise OutcomeUnknownError(f"{block.place} may or may not be committed. {error}") from error
        self._history.remember(block)
        self._advance(block)
        self._unresolved = None
        return True

    def _read_back(self, block: Block) -> bool:
        """The name was taken, perhaps by our own first attempt, or has a cover. The writer id decides."""
        self.catch_up()
        if self.head.number < block.first:
            raise CorruptionError(f"{block.place} was refused as existing, but cannot be found.")
        winner: Commit | Snapshot | None
        try:
            winner = self._history.commit(block.first)
        except PrunedError:
            winner = self._history.bottom()
            if winner is None or winner.number != block.first:
                raise
        return (winner.writer, winner.counter) == (block.commits[0].writer, block.commits[0].counter)
