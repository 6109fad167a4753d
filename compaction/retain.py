"""Retention's part in a job: the threads that have fallen due, and the audit rows that have."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from typing import NamedTuple

import pyarrow as pa

from eventlog.compaction import policy as policies
from eventlog.compaction import retain_thread, rewrite, schedule
from eventlog.compaction.export import THREADS_AT_ONCE, isolated
from eventlog.compaction.policy import Retention
from eventlog.compaction.transient import Stripper, from_arrow
from eventlog.log import custody
from eventlog.log.names import TAIL, THREADS, from_key
from eventlog.log.tenant import Tenant
from eventlog.log.view import View
from eventlog.query import delta
from eventlog.query.files import DataFile, write_files
from eventlog.query.schema import SCHEMA, to_arrow
from eventlog.query.table import Table, each

_APPLIED = "retention/applied/"
_THREADS_A_REMOVAL = 4096


class Pass:
    """A new policy is applied to every thread once. After that, only threads that changed or fell due are opened."""

    def __init__(self, tenant: Tenant) -> None:
        self._tenant, self._objects = tenant, tenant.objects
        self._stored = policies.load(self._objects)
        self._policy = self._stored.policy
        self._marker = f"{_APPLIED}{self._stored.number}"
        self._new = bool(self._policy) and self._objects.read(self._marker) is None
        self._hints = schedule.due(self._objects, schedule.LOG) if self._stored.number else {}
        self.keys = set(self._hints) | (set(_living_keys(tenant)) if self._new else set())

    def finish(self, failed: dict[str, str]) -> int:
        """Call it once the job has been through `keys`, with its failures by key. Returns how many rows went."""
        objects = self._objects
        for key in (self.keys & failed.keys()) - self._hints.keys():
            schedule.at_once(objects, schedule.LOG, key)
        objects.delete([name for key, names in self._hints.items() if key not in failed for name in names])
        if self._new:
            if self._policy.transient:
                _strip_table(self._tenant, self._policy.transient)
            objects.write(self._marker, b"")
        hints, rows = schedule.due(objects, schedule.ROWS) if self._stored.number else {}, 0
        keys = iter(hints)
        while batch := list(islice(keys, _THREADS_A_REMOVAL)):
            expired = rewrite.on_latest(Table.load(objects), partial(self._expire_rows, batch, failed))
            rows += sum(found.rows for found in expired.values())
            objects.delete([name for key in expired for name in hints[key]])
        if rows:
            rewrite.vacuum(Table.load(objects), now=True)
        return rows

    def _expire_rows(self, keys: list[str], failed: dict[str, str], table: Table) -> dict[str, _Rows] | None:
        objects, expired = self._objects, dict[str, _Rows]()
        policy = policies.load(objects).policy

        def look(key: str) -> None:
            with isolated(key, failed):
                view = _view(self._tenant, key)
                if view.floor_number < view.history.layout.first:  # Or else the rows would be exported again.
                    expired[key] = _old_rows(table, view, policy, view.floor_seq)

        for start in range(0, len(keys), THREADS_AT_ONCE):
            each(objects, [partial(look, key) for key in keys[start : start + THREADS_AT_ONCE]])
        removals = [rewrite.Removal(key, found.generation, found.seq) for key, found in expired.items() if found.rows]
        if removals and not delta.commit(objects, table.version, "DELETE", *rewrite.without(table, removals)):
            return None
        for key, found in expired.items():
            if found.next_due_us is not None:
                schedule.at(objects, schedule.ROWS, key, found.next_due_us, policy)
        return expired


class _Rows(NamedTuple):
    """The rows up to `seq` may go."""

    generation: int = 0
    seq: int = 0
    rows: int = 0
    next_due_us: int | None = None


def _view(tenant: Tenant, key: str) -> View:
    with tenant.open(key).reading() as view:
        return view  # The journal is private, so the view stays as it is.


def _old_rows(table: Table, view: View, policy: Retention, dropped_seq: int, emptied: bool = False) -> _Rows:
    keep_us = retain_thread.rows_expire_after_us(view, policy, emptied) if dropped_seq else None
    if keep_us is None:
        return _Rows()
    now_us, seq, count, next_due_us = table.objects.store.now() * 1e6, 0, 0, None
    for rows in table.rows(view.history.names.key, ["generation", "seq", "time"]):
        columns = (rows[name].cast(pa.int64()).to_pylist() for name in rows.column_names)
        for generation, row_seq, time_us in zip(*columns, strict=True):
            if generation != view.generation or row_seq > dropped_seq:
                continue
            if time_us + keep_us <= now_us:
                seq, count = max(seq, row_seq), count + 1
            elif next_due_us is None or time_us + keep_us < next_due_us:
                next_due_us = time_us + keep_us
    return _Rows(view.generation, seq, count, next_due_us)


def _living_keys(tenant: Tenant) -> Iterator[str]:
    """The tail goes first: a thread that compaction takes out of it meanwhile has a cover by then."""
    yield from [key for key, _ in tenant.newest(TAIL)]
    yield from (key for key, part in tenant.newest(THREADS) if part.kind != "tombstone")


def _strip_table(tenant: Tenant, fields: Collection[str]) -> None:
    objects, stripper, clean = tenant.objects, Stripper(fields), set[str]()
    held = {key for key in custody.maybe_held(objects) if custody.hold_of(_view(tenant, key))}

    def strip(table: Table, file: DataFile) -> list[DataFile] | None:
        reader = table.reader(file)
        rows = from_arrow(reader.read(reader.groups, SCHEMA.names))
        stripped = [old if old.thread_key in held else new for old, new in zip(rows, stripper.rows(rows), strict=True)]
        if stripped == rows:
            return None
        return write_files(objects, to_arrow(stripped), table.version.number + 1, table.version.rows)

    def next_file(table: Table) -> bool | None:
        for file in table.files:
            if file.path not in clean and (added := strip(table, file)) is not None:
                if not delta.commit(objects, table.version, "UPDATE", added, [file]):
                    return None
                clean.update(new.path for new in added)
                return True
            clean.add(file.path)
        return False

    rewrite.remove_rows(objects, [])  # A job that is exporting under the old policy now loses its commit.
    table = Table.load(objects)
    while rewrite.on_latest(table := table.latest(), next_file):
        rewrite.vacuum(table, now=True)


class Loss(NamedTuple):
    """What the next compaction would take from one thread. `action` is None if only audit rows would go."""

    thread_id: str
    action: str | None
    events: int
    audit_rows: int


def preview(tenant: Tenant, policy: Retention, failed: dict[str, str]) -> list[Loss]:
    """It writes nothing, and opens every thread."""
    objects, losses = tenant.objects, list[Loss]()
    keys = sorted(set(_living_keys(tenant))) if policy and objects.exists() else []

    def look(table: Table, key: str) -> list[Loss]:
        with isolated(key, failed):
            view, now_us = _view(tenant, key), int(objects.store.now() * 1e6)
            plan = retain_thread.plan(view, policy, now_us)
            action, seq = (plan.action, plan.seq) if plan else (None, view.floor_seq)
            mark = table.mark(key)
            exported = max(view.floor_seq, mark.seq if mark.generation == view.generation else 0)
            if action == retain_thread.DELETE:
                rows = sum(map(len, table.rows(key, ["seq"]))) + max(0, seq - exported)
            else:
                emptied = action == retain_thread.EMPTY
                rows = _old_rows(table, view, policy, seq, emptied).rows
                if (keep_us := retain_thread.rows_expire_after_us(view, policy, emptied)) is not None:
                    rows += sum(entry.time_us + keep_us <= now_us for _, entry in view.entries(exported + 1, seq))
            if action or rows:
                return [Loss(view.thread_id or from_key(key) or key, action, seq - view.floor_seq, rows)]
        return []

    def look_at(batch: list[str], table: Table) -> list[list[Loss]]:
        return each(objects, [partial(look, table, key) for key in batch])

    table = Table(objects, delta.Version())
    for start in range(0, len(keys), 4 * THREADS_AT_ONCE):
        found = rewrite.on_latest(table := table.latest(), partial(look_at, keys[start : start + 4 * THREADS_AT_ONCE]))
        losses += (loss for some in found for loss in some)
    return sorted(losses)
