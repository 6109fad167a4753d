"""Removing checkpoints from a thread, and copying them to another."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

from eventlog.errors import ConflictError
from eventlog.integrations.langgraph import deltas, records, transcripts
from eventlog.integrations.langgraph.checkpoints import state_update
from eventlog.integrations.langgraph.records import (
    ANSWERS,
    CHECKPOINT_EVENT,
    CHECKPOINTS,
    FOLDS,
    REMOVED_EVENT,
    TRANSCRIPTS,
    WRITES,
    WRITES_EVENT,
    Stored,
    parts,
)
from eventlog.log.handle import Handle
from eventlog.log.transaction import Transaction
from eventlog.values import wire
from eventlog.values.frozen import leaf
from eventlog.values.reader import Reader
from eventlog.values.transfer import Transfer
from eventlog.values.wire import Piece

COPY_ACTOR = "copy_thread"
"""Marks events that restate another thread's, so that an audit counts their model calls once."""


def remove(transaction: Transaction, doomed: Callable[[str, dict[str, Piece]], Collection[str]]) -> None:
    """Remove the checkpoints that `doomed` picks from each namespace's records, and let their bytes go."""
    removed = False
    for ns in records.namespaces(transaction):
        held = transaction.records(CHECKPOINTS + ns)
        if gone := set(doomed(ns, held)):
            _remove_from(transaction, ns, held, gone)
            removed = True
    if removed:
        transaction.prune()


def _remove_from(transaction: Transaction, ns: str, held: dict[str, Piece], gone: set[str]) -> None:
    values = transaction.values
    kept = {key: Stored(values, record) for key, record in held.items() if key not in gone}
    orphans = filter(None, (records.locate(transaction, ns, key) for key in kept if kept[key].parent_id in gone))
    for checkpoint_id, fold in [(located.id, deltas.fold(transaction, located)) for located in orphans]:
        if fold is not None:
            transaction.put(FOLDS + ns, checkpoint_id, fold)
    latest, highest = records.latest_id(transaction, ns), max(held)
    # Writes whose checkpoint never came go too, unless it may still be on its way.
    strays = {key for key in transaction.records(WRITES + ns) if key not in held and key < highest}
    for checkpoint_id in sorted(gone | strays):
        for space in (CHECKPOINTS, WRITES, ANSWERS, FOLDS):
            transaction.remove(space + ns, checkpoint_id)
    _trim_transcripts(transaction, ns, kept.values())
    if latest not in kept:
        latest = max(kept, default=None)
    records.mark_latest(transaction, ns, latest, max(kept, default=None))
    state = values.fields(kept[latest].root) if latest else {}
    count = leaf(wire.encode({"checkpoints": len(gone)}))
    transaction.append(REMOVED_EVENT, count, update=state_update(state), whole=True, scope=ns)
    if not kept:
        transaction.drop_scope(ns)


def _trim_transcripts(transaction: Transaction, ns: str, kept: Collection[Stored]) -> None:
    heads = dict(sorted(ref for stored in kept for ref in transcripts.pointers(transaction.values, stored).values()))
    for transcript_id, record in transaction.records(TRANSCRIPTS + ns).items():
        if transcript_id in heads:
            transcripts.truncate(transaction, ns, transcript_id, record, heads[transcript_id])
        else:
            transaction.remove(TRANSCRIPTS + ns, transcript_id)


def copy(source: Handle, target: Handle) -> None:
    """In one commit, so that no one ever sees or continues half a history."""
    with source.reading() as view:
        values, held = view.values, {space: view.records(space) for space in view.spaces(records.SPACES)}
    if held:
        target.commit(partial(_copy_into, values, Transfer(values), held, target.thread_id))


def _copy_into(
    values: Reader, transfer: Transfer, held: dict[str, dict[str, Piece]], thread_id: str, transaction: Transaction
) -> None:
    if transaction.spaces(CHECKPOINTS):
        raise ConflictError(f"Thread {thread_id!r} already has checkpoints. Delete it first, or copy to a new id.")
    checkpoints = [
        (Stored(values, record), space.removeprefix(CHECKPOINTS), checkpoint_id)
        for space, found in held.items()
        if space.startswith(CHECKPOINTS)
        for checkpoint_id, record in found.items()
    ]
    seqs: dict[tuple[str, str | None], int] = {}
    for stored, ns, checkpoint_id in sorted(checkpoints, key=lambda found: found[0].seq):
        logged = transaction.append(
            CHECKPOINT_EVENT,
            transfer.freeze(stored.data),
            update=state_update({name: transfer.freeze(piece) for name, piece in values.fields(stored.root).items()}),
            whole=True,
            scope=ns,
            parent=seqs.get((ns, stored.parent_id), 0),
            metadata=transfer.freeze(stored.metadata),
            actor=COPY_ACTOR,
        )
        seqs[ns, checkpoint_id] = logged.seq
        records.index(transaction, ns, checkpoint_id, logged)
        for batches in (values.entries(held.get(WRITES + ns, {}).get(checkpoint_id, wire.EMPTY_MAP)) or {}).values():
            for batch in parts(values, batches):
                metadata = records.describe_writes(transaction, ns, values.thaw_all(parts(values, batch)[4::3]))
                transaction.append(WRITES_EVENT, transfer.freeze(batch), scope=ns, metadata=metadata, actor=COPY_ACTOR)
    for space, found in held.items():
        if not space.startswith((CHECKPOINTS, ANSWERS)):
            for key, piece in found.items():
                transaction.put(space, key, transfer.freeze(piece))
