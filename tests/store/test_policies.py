"""The IAM policies in the S3 guide, enforced by MinIO."""

import json
import re

import boto3
import pytest

from eventlog.errors import StoreError
from eventlog.store import open_store
from tests.support.services import PROJECT_ROOT


def store_as(role, url):
    guide = (PROJECT_ROOT / "docs/s3.md").read_text(encoding="utf-8")
    policy = re.search(rf"### {role}\n.*?```json\n(.*?)```", guide, re.DOTALL)[1]
    policy = json.dumps(json.loads(policy.replace("my-bucket", open_store(url).bucket)))
    session = boto3.Session()
    granted = session.client("sts").assume_role(RoleArn="arn:minio:iam:::role/x", RoleSessionName=role, Policy=policy)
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
