"""A workflow on a real dev server that passes the whole conversation to an activity, and gets it back longer."""

import json
from datetime import timedelta
from pathlib import Path

from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.contrib.aws.s3driver import S3StorageDriver, S3StorageDriverClient
from temporalio.converter import DataConverter, ExternalStorage
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from benchmarks.frameworks import INPUT_TOKENS, OUTPUT_TOKENS, page
from eventlog import EventLog
from eventlog.integrations.temporal import EventLogStorageDriver
from tests.support.services import find_service

OWN_STORE = "`S3StorageDriver`"


@activity.defn
async def agent_turn(state: dict) -> dict:
    step = state["step"]
    function = {"name": "lookup", "arguments": json.dumps({"step": step})}
    reply = {
        "role": "assistant",
        "content": f"I need page {step}.",
        "tool_calls": [{"id": f"call-{step}", "type": "function", "function": function}],
        "usage": {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS},
    }
    result = {"role": "tool", "tool_call_id": f"call-{step}", "content": page(step)}
    return {"step": step + 1, "messages": [*state["messages"], reply, result]}


@workflow.defn
class Reading:
    @workflow.run
    async def run(self, steps: int) -> dict:
        state = {"step": 0, "messages": [{"role": "user", "content": "Read every page."}]}
        for _ in range(steps):
            state = await workflow.execute_activity(agent_turn, state, start_to_close_timeout=timedelta(minutes=1))
        return state


class FolderClient(S3StorageDriverClient):
    """Keeps the S3 driver's objects as files, so that they can be measured alike."""

    async def put_object(self, *, bucket, key, data):
        Path(bucket, key).parent.mkdir(parents=True, exist_ok=True)
        Path(bucket, key).write_bytes(data)

    async def object_exists(self, *, bucket, key):
        return Path(bucket, key).exists()

    async def get_object(self, *, bucket, key):
        return Path(bucket, key).read_bytes()


async def start_server():
    command = find_service("temporal")
    if command is None:  # Given no path, the SDK would download a server.
        raise FileNotFoundError("temporal is not installed; `make services` installs it")
    return await WorkflowEnvironment.start_local(dev_server_existing_path=command, dev_server_log_level="error")


async def execute(server, driver, steps):
    converter = DataConverter(external_storage=ExternalStorage(drivers=[driver], payload_size_threshold=512))
    client = Client(server.client.service_client, data_converter=converter)
    runner = UnsandboxedWorkflowRunner()
    async with Worker(client, task_queue="pages", workflows=[Reading], activities=[agent_turn], workflow_runner=runner):
        return await client.execute_workflow(Reading.run, steps, id="reading", task_queue="pages")


async def run(store, steps):
    async with EventLog(store) as log, await start_server() as server:
        return (await execute(server, EventLogStorageDriver(log), steps))["step"]


async def run_own(folder, steps):
    async with await start_server() as server:
        await execute(server, S3StorageDriver(FolderClient(), folder), steps)
