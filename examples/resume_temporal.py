"""A Temporal worker is killed midway, and a new one replays the workflow from payloads that are kept in the log.

It starts a local dev server, so it needs the `temporal` command on PATH, or `make services`.
"""

import asyncio
import os
import shutil
from datetime import timedelta
from pathlib import Path

from crash_test import crash, did, kill_and_resume
from temporalio import activity, workflow
from temporalio.client import Client
from temporalio.converter import DataConverter, ExternalStorage
from temporalio.testing import WorkflowEnvironment
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from eventlog import EventLog
from eventlog.integrations.temporal import EventLogStorageDriver

WORK = ["pull credit", "assess", "pay"]


@activity.defn
async def agent_turn(messages: list[dict]) -> list[dict]:
    """A scripted model: it does the next piece of work and adds its report to the conversation."""
    work = WORK[len(messages) - 1]
    if work == "pay":
        crash()
    did(work)
    return [*messages, {"role": "assistant", "content": f"Report on {work}. " * 100}]


@workflow.defn
class Underwrite:
    @workflow.run
    async def run(self, messages: list[dict]) -> list[dict]:
        for work in WORK:
            limit = timedelta(seconds=15 if work == "pay" else 120)  # Temporal notices the kill by this time-out.
            messages = await workflow.execute_activity(agent_turn, messages, start_to_close_timeout=limit)
        return messages


async def connect(store):
    storage = ExternalStorage(drivers=[EventLogStorageDriver(store)], payload_size_threshold=1024)
    converter = DataConverter(external_storage=storage)
    client = await Client.connect(os.environ["EXAMPLE_TEMPORAL_ADDRESS"], data_converter=converter)
    # Without a cache, no task waits for the killed worker, and each one replays from the stored payloads.
    return client, Worker(
        client,
        task_queue="loans",
        workflows=[Underwrite],
        activities=[agent_turn],
        workflow_runner=UnsandboxedWorkflowRunner(),
        max_cached_workflows=0,
    )


async def start(store):
    client, worker = await connect(store)
    async with worker:
        request = [{"role": "user", "content": "Underwrite loan 123."}]
        await client.execute_workflow(Underwrite.run, request, id="loan-123", task_queue="loans")


async def resume(store):
    client, worker = await connect(store)
    async with worker:
        messages = await client.get_workflow_handle("loan-123").result()
    assert [message["content"] for message in messages[1:]] == [f"Report on {work}. " * 100 for work in WORK]
    assert await EventLog(store).athreads() == ["temporal/default/workflow/loan-123"]


async def main():
    services = Path(os.environ.get("EVENTLOG_TEST_SERVICES") or Path(__file__).parents[1] / ".services")
    command = shutil.which("temporal") or shutil.which("temporal", path=services / "bin")
    if command is None:
        raise SystemExit("This example needs the `temporal` command on PATH; `make services` installs it too.")
    os.environ["TEMPORAL_VERSION_CHECK_DISABLED"] = "true"
    async with await WorkflowEnvironment.start_local(dev_server_existing_path=command) as server:
        os.environ["EXAMPLE_TEMPORAL_ADDRESS"] = server.client.service_client.config.target_host
        await asyncio.to_thread(kill_and_resume, start, resume, before=WORK[:2], after=WORK[2:])


if __name__ == "__main__":
    asyncio.run(main())
