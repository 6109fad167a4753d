"""Sealing exported threads, and deleting what their covers replace."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from eventlog.compaction.export import isolated
from eventlog.log.collect import collect
from eventlog.log.format import decode_snapshot
from eventlog.log.head import Head
from eventlog.log.history import History
from eventlog.log.names import Names
from eventlog.log.seal import seal
from eventlog.log.tenant import Tenant
from eventlog.query.table import each


@dataclass
class Settled:
    totals: Counter[str] = field(default_factory=Counter)  # Under the names of the report's fields.
    waiting: dict[str, int] = field(default_factory=dict)  # By key: the exported segment, if deletes remain.
    wait_s: float = 0.0
    failed: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Settle:
    """A task. By key: a head whose events are all in the table, or just its number if the thread is sealed already."""

    threads: dict[str, bytes | int]

    def run(self, tenant: Tenant) -> Settled:
        result = Settled()
        calls = [partial(_settle, tenant, key, head, result.failed) for key, head in self.threads.items()]
        for key, (totals, number, wait_s) in zip(self.threads, each(tenant.objects, calls), strict=True):
            result.totals.update(totals)
            if wait_s:
                result.waiting[key], result.wait_s = number, max(result.wait_s, wait_s)
        return result


def _settle(
    tenant: Tenant, key: str, exported: bytes | int, failed: dict[str, str]
) -> tuple[dict[str, int], int, float]:
    history = History(tenant.objects, Names(key))
    with isolated(key, failed):
        if isinstance(exported, int):
            gone = collect(history, exported)
            return {"objects_after": -gone.objects, "bytes_after": -gone.size_bytes}, exported, gone.wait_s
        place = tenant.objects.place(history.names.home)
        head = Head.restore(place, decode_snapshot(place, exported))
        before = _sizes(history)
        seal(history, head)
        gone = collect(history, head.number)
        totals = {"threads": 1, "objects_before": len(before), "bytes_before": sum(before)}
        return totals | {"objects_after": gone.kept, "bytes_after": gone.kept_bytes}, head.number, gone.wait_s
    return {}, 0, 0.0


def _sizes(history: History) -> list[int]:
    prefixes = (history.names.tail, history.names.home)
    return [entry.size_bytes for prefix in prefixes for entry in history.objects.scan(prefix, details=True)]
