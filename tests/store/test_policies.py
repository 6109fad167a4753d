"""The IAM policies in the S3 guide, enforced by MinIO."""

import json
import re

import boto3
import pytest

from eventlog import EventLog, workflow
from eventlog.errors import StoreError
from eventlog.store import open_store
from tests.release.stored import KEYS
from tests.support.services import PROJECT_ROOT


def store_as(role, url):
    guide = (PROJECT_ROOT / "docs/s3.md").read_text(encoding="utf-8")
    policy = re.search(rf"### {role}\n.*?```json\n(.*?)```", guide, re.DOTALL)[1]
    policy = json.dumps(json.loads(policy.replace("my-bucket", open_store(url).bucket)))
    session = boto3.Session()
    granted = session.client("sts").assume_role(RoleArn="arn:minio:iam:::role/x", RoleSessionName="test", Policy=policy)
    keys = granted["Credentials"]
    client = session.client(
        "s3",
        aws_access_key_id=keys["AccessKeyId"],
        aws_secret_access_key=keys["SecretAccessKey"],
        aws_session_token=keys["SessionToken"],
    )
    return open_store(url, s3_client=client)


def allowed(call, *arguments):
    try:
        call(*arguments)
    except StoreError as error:
        assert "Permission denied" in str(error)
        return False
    return True


@pytest.mark.parametrize(
    ("role", "writes", "deletes"), [("Agent", True, False), ("Auditor", False, False), ("Job", True, True)]
)
def test_each_role_can_do_its_work_in_its_tenant_only(minio_url, role, writes, deletes):
    for key in ("acme/a", "other/a"):
        open_store(minio_url).create(key, b"x")
    store = store_as(role, minio_url)
    assert (store.get("acme/a"), store.get("acme/missing")) == (b"x", None)
    assert [entry.key for entry in store.scan("acme/")] == ["acme/a"]
    assert allowed(store.create, "acme/b", b"x") is writes
    assert allowed(store.delete, ["acme/a"]) is deletes
    assert not allowed(store.get, "other/a")
    assert not allowed(store.list, "other/")
    assert not allowed(store.create, "other/b", b"x")
    assert not allowed(store.delete, ["other/a"])


def log_as(role, url):
    store = store_as(role, url)
    store.grace_s = 0.5
    return EventLog(store, tenant="acme", key=KEYS[0])


@workflow
def payout(run, amount):
    return run.effect("pay", lambda params, idempotency_key: params, run.approval("pay", amount).params)


def test_each_policy_is_enough_for_its_role(minio_url, caplog):
    with log_as("Agent", minio_url) as agent:
        thread = agent.thread("loan")
        for n in range(34):  # Enough for a pack.
            thread.append("scanned", update={"n": n, "scan": thread.put_artifact(b"scan")})
        thread.add_subject("customer-7")
        thread.fork("copy").hold("audit")
        agent.thread("copy").release()
        for _ in range(2):
            agent.thread("reused").append("opened")
            agent.thread("reused").delete()
        agent.start(payout, "run", 900)

    with log_as("Worker", minio_url) as worker:
        worker.work([payout], until_idle=True)
        agent.run("run").approve("pay", actor="risk-desk")
        worker.work([payout], until_idle=True)
    assert agent.run("run").result() == 900
    assert not open_store(minio_url).list("acme/due/").entries

    job, auditor = log_as("Job", minio_url), log_as("Auditor", minio_url)
    job.set_retention(history_checkpoints=5)
    for _ in range(2):
        assert not job.compact(wait=True).failed
    assert auditor.sql("select count(*) from events where type = 'scanned'").fetchone() == (34,)
    assert auditor.thread("loan").state()["n"] == 33
    assert auditor.verify().ok

    eraser = log_as("Erasure and key rotation", minio_url)
    assert eraser.erase(subject="customer-7", actor="privacy-desk", reason="request").complete
    eraser.rotate_key(KEYS[1])
    assert eraser.threads() == ["run"]
    assert "Permission denied" not in caplog.text


@pytest.mark.parametrize("role", ["Agent", "Worker"])
def test_only_the_job_writes_the_audit_table_policies_and_receipts(minio_url, role):
    store = store_as(role, minio_url)
    for prefix in ("audit", "retention", "erasures"):
        assert not allowed(store.create, f"acme/{prefix}/x", b"x")
