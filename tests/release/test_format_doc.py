"""A reader made from docs/format.md alone agrees with the product."""

import base64
import io
import re
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from uuid import UUID

import pytest
from msgspec import msgpack

from eventlog import Artifact, EventLog, Extend, Merge, Remove
from tests.release.make_stores import write_threads
from tests.release.reference_reader import Marked, Tenant, Thread, escape
from tests.release.stored import CONFIG, KEYS, Payments, build_graph

TENANT = "Zürich"
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


def marked(value):
    """The product's value as the reader spells it."""
    if isinstance(value, Extend):
        return Marked("Extend", marked(list(value.items)))
    if isinstance(value, Merge):
        return Marked("Merge", marked(dict(value.entries)))
    if isinstance(value, Remove):
        return Marked("Remove")
    if isinstance(value, Artifact):
        return Marked("Artifact", [value.sha256, value.size_bytes, value.name])
    if isinstance(value, dict):
        return {key: marked(item) for key, item in value.items()}
    return [marked(item) for item in value] if isinstance(value, list) else value


def assert_same(read, expected):
    assert repr(read) == repr(marked(expected))


def write(folder, kind):
    log = EventLog(folder, tenant=TENANT, key=KEYS[0] if kind == "encrypted" else False)
    write_threads(log)
    log.thread("nul").append("reserved name")
    if kind != "plain":
        log.compact()
    if kind == "encrypted":
        log.rotate_key(KEYS[1])
    if kind == "pruned":
        log.set_retention(history_checkpoints=5)
        log.compact()
        log.compact()
    log.thread("busy").append("later", update={"more": Extend([1])})
    log.close()
    return log, Tenant(folder, TENANT, base64.b64decode(KEYS[1]))


@pytest.mark.parametrize(
    ("kind", "objects"),
    [("plain", "snapshot"), ("encrypted", "claim"), ("compacted", "tombstone"), ("pruned", "floor")],
)
def test_states_and_events(tmp_path, kind, objects):
    log, tenant = write(tmp_path, kind)
    assert any(name.endswith(objects) for name in tenant.names(""))
    assert tenant.thread_ids() == log.threads()
    for thread_id in log.threads():
        thread, read = log.thread(thread_id), Thread(tenant, escape(thread_id))
        assert_same(read.state(), thread.state())
        assert_same(Thread(tenant, escape(thread_id), history=False).state(), thread.state())
        for entry, event in zip(read.events(), thread.events(), strict=True):
            assert EPOCH + timedelta(microseconds=entry["time_us"]) == event.time
            assert_same(entry["root"], thread.state(at=event.seq))
            for field in ("seq", "type", "data", "actor", "idempotency_key", "scope"):
                assert_same(entry[field], getattr(event, field))
            assert_same(entry["metadata"] or {}, event.metadata)
            if entry["update"] is not None:
                assert_same(entry["update"], event.update)
    for thread_id in ("Loan/1", "fork"):
        read = Thread(tenant, escape(thread_id))
        assert read.artifact(read.state()["scan"].value[0]) == b"scan" * 100


def test_encrypted_audit_files(tmp_path):
    import pyarrow.parquet

    log, tenant = write(tmp_path, "encrypted")
    log.compact()
    files = [tenant.audit_file(name) for name in tenant.names("audit") if ".parquet.key" in name]
    rows = [row for file in files for row in pyarrow.parquet.read_table(io.BytesIO(file)).to_pylist()]
    assert {row["seq"] for row in rows if row["thread_id"] == "busy"} == set(range(1, 35))


def test_runs_and_their_hints(tmp_path):
    log, payments = EventLog(tmp_path), Payments()
    log.start(payments.workflow, "waiting", 900)
    log.work([payments.workflow], until_idle=True)
    log.start(payments.workflow, "queued", 900)
    tenant = Tenant(tmp_path)
    waiting, queued = Thread(tenant, "waiting"), Thread(tenant, "queued")
    assert (waiting.record("run", "")["status"], waiting.record("run", "input")) == ("waiting", 900)
    assert waiting.record("run/step", "credit")["value"] == "credit"
    assert waiting.record("run/approval", "pay")["state"] == "pending"
    assert {event["scope"] for event in waiting.events()} == {"@run"}
    key = UUID(bytes=sha256(msgpack.encode(["default", "waiting", 0, "reserve"])).digest()[:16], version=4)
    assert waiting.record("run/effect", "reserve")["key"] == str(key) == payments.calls[-1][1]
    hint = queued.record("run", "")["hint"]
    assert re.fullmatch("[0-9a-f]{7}/[0-9a-f]{6}-r-0-1", hint)
    assert tenant.payload(f"due/{hint}-queued") == b""


def test_langgraph_checkpoints(tmp_path):
    with EventLog(tmp_path) as log:
        graph = build_graph(log)
        graph.invoke({"messages": [("user", "Pay 900?")]}, CONFIG, durability="sync")
    expected, read = graph.checkpointer.get_tuple(CONFIG), Thread(Tenant(tmp_path), "graph")
    _, (checkpoint_id, parent_id, _, shape, *_), metadata, state = read.record("lg.c:", max(read.records["lg.c:"]))
    assert checkpoint_id == expected.checkpoint["id"]
    assert parent_id == expected.parent_config["configurable"]["checkpoint_id"]
    newest = shape[0] + metadata["step"]
    versions = {channel: f"{version if version > 0 else newest + version:032}" for channel, version in shape[1].items()}
    assert versions == expected.checkpoint["channel_versions"]
    messages = [(tag, fields["content"]) for tag, fields in state["messages"]]
    assert messages == [("lc.human", "Pay 900?"), ("lc.ai", "Asking.")]
    batches = [batch for task in read.record("lg.w:", checkpoint_id).values() for batch in task]
    assert [name for batch in batches for name in batch[4::3]] == [name for _, name, _ in expected.pending_writes] != []
