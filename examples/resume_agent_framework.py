"""A Microsoft Agent Framework workflow is killed midway, and resumes at its superstep with a request still pending."""

import os

os.environ["AGENT_FRAMEWORK_USER_AGENT_DISABLED"] = "true"

from agent_framework import (
    Agent,
    AgentExecutor,
    AgentExecutorResponse,
    BaseChatClient,
    ChatResponse,
    Executor,
    Message,
    WorkflowBuilder,
    WorkflowContext,
    handler,
    response_handler,
)
from crash_test import crash, did, kill_and_resume

from eventlog.integrations.agent_framework import EventLogCheckpointStorage


class ScriptedModel(BaseChatClient):
    async def _inner_get_response(self, *, messages, stream, options, **kwargs):
        did("assess the loan")
        return ChatResponse(messages=[Message("assistant", ["Lend 900."])])


class Review(Executor):
    @handler
    async def ask(self, assessment: AgentExecutorResponse, ctx: WorkflowContext[str]) -> None:
        did("ask the risk desk")
        await ctx.request_info(assessment.agent_response.text, bool)
        await ctx.send_message("Your loan is under review.")

    @response_handler
    async def decide(self, request: str, approved: bool, ctx: WorkflowContext[str, str]) -> None:
        did("pay")
        await ctx.yield_output(f"{request} Approved: {approved}")


class Notify(Executor):
    @handler
    async def notify(self, text: str, ctx: WorkflowContext) -> None:
        crash()
        did("notify the customer")


def build(storage):
    assess, review = AgentExecutor(Agent(ScriptedModel(), name="underwriter")), Review("review")
    builder = WorkflowBuilder(name="loan", start_executor=assess, checkpoint_storage=storage, output_from=[review])
    return builder.add_edge(assess, review).add_edge(review, Notify("notify")).build()


async def start(store):
    storage = EventLogCheckpointStorage(store, thread_id="loan-123")
    with storage.strict():
        await build(storage).run("Assess loan 123.")


async def resume(store):
    storage = EventLogCheckpointStorage(store, thread_id="loan-123")
    workflow = build(storage)
    latest = await storage.get_latest(workflow_name="loan")
    with storage.strict():
        (request,) = (await workflow.run(checkpoint_id=latest.checkpoint_id)).get_request_info_events()
        result = await workflow.run(responses={request.request_id: True})
    assert result.get_outputs() == ["Lend 900. Approved: True"]


if __name__ == "__main__":
    # A checkpoint names its executors' module, so both processes import this file under one name.
    import resume_agent_framework as example

    before, after = ["assess the loan", "ask the risk desk"], ["notify the customer", "pay"]
    kill_and_resume(example.start, example.resume, before=before, after=after)
