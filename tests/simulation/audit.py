"""Whole compaction jobs and SQL scans beside writers that prune and delete."""

import json

from eventlog import EventLog
from eventlog.query import delta
from eventlog.query.files import FileGoneError
from eventlog.query.scan import Events, StaleError, new_fresh_cache
from eventlog.query.table import Table
from tests.simulation import threads

_COLUMNS = ["thread_id", "seq", "type", "actor"]


def compact(world, log):
    report = log.compact(workers=1)
    assert not report.failed, report.failed
    world.counts["compactions"] += 1


def compactor(world, log):
    while world.running:
        with world.tolerating():
            compact(world, log)
        world.pause()


def tokens_by_thread(rows, thread_ids):
    found = {}
    for thread_id in thread_ids:
        own = sorted((seq, actor or type) for name, seq, type, actor in rows if name == thread_id)
        assert [seq for seq, _ in own] == list(range(1, len(own) + 1)), f"{thread_id} has the rows {own}"
        found[thread_id] = tuple(token for _, token in own)
    return found


def auditor(thread_ids):
    """Scans as a query does, but without DuckDB, whose threads the scheduler cannot drive."""

    def loop(world, log):
        cache, table = new_fresh_cache(), Table(log._tenant.objects, delta.Version())
        while world.running:
            firsts = {thread_id: world.truth.head(thread_id) for thread_id in thread_ids}
            with world.tolerating(StaleError, FileGoneError):
                events = Events(log._tenant, table.latest, cache)
                tables = [rows.select(_COLUMNS).to_pydict() for rows in events._tables(_COLUMNS, None)]
                table = table.latest()
                rows = [row for columns in tables for row in zip(*columns.values(), strict=True)]
                for thread_id, tokens in tokens_by_thread(rows, thread_ids).items():
                    moments = world.truth.moments[thread_id][firsts[thread_id] :]
                    assert any(tokens == moment.tokens for moment in moments), f"SQL shows {thread_id} as {tokens}"
                world.counts["scans"] += 1
            world.pause()

    return loop


def scenario(world):
    rng, thread_ids = world.rng, ["a", "b", "c"]
    # A job sends many requests, and must get through them now and then.
    world.server.rates |= {"stall": rng.choice([0.003, 0.02]), "crash": rng.choice([0, 0.002])}
    writers = threads.Writers(world, thread_ids, drops=rng.choice([0, 0.03, 0.06]))
    supervisors = [world.start(writers.loop) for _ in range(2)] + [world.start(auditor(thread_ids))]
    supervisors += [world.start(compactor) for _ in range(rng.randrange(1, 4))]
    world.settle(supervisors, rng.uniform(200, 500))
    writers.check_refusals()
    for _ in range(2):
        compact(world, world.open())
        world.scheduler.sleep(70)
    assert not world.server.objects.list("default/tail/").entries, "a job left segments behind"
    threads.check_everything(world, thread_ids)
    world.afterwards.append(lambda: check_sql(world, thread_ids))


def check_sql(world, thread_ids):
    """The tail is empty by now, so this reads the audit table alone."""
    log = EventLog(world.server.objects)
    found = tokens_by_thread(log.sql(f"select {', '.join(_COLUMNS)} from events").fetchall(), thread_ids)
    assert found == {thread_id: world.truth.moments[thread_id][-1].tokens for thread_id in thread_ids}
    for thread_id, state in log.sql("select thread_id, state_at(thread_id, last_seq) from threads").fetchall():
        assert json.loads(state) == world.truth.moments[thread_id][-1].states[-1]
