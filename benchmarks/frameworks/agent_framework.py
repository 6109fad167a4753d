"""Two executors pass a growing conversation back and forth: an agent, and a loop that prompts it again."""

from agent_framework import (
    Agent,
    AgentExecutor,
    AgentExecutorRequest,
    AgentExecutorResponse,
    BaseChatClient,
    ChatResponse,
    Content,
    Executor,
    FileCheckpointStorage,
    FunctionInvocationLayer,
    Message,
    WorkflowBuilder,
    WorkflowContext,
    handler,
    tool,
)

from benchmarks.frameworks import INPUT_TOKENS, OUTPUT_TOKENS, page
from eventlog import EventLog
from eventlog.integrations.agent_framework import EventLogCheckpointStorage

OWN_STORE = "`FileCheckpointStorage`"


@tool
def lookup(step: int) -> str:
    """Fetch a page."""
    return page(step)


class ScriptedModel(FunctionInvocationLayer, BaseChatClient):
    calls = 0

    async def _inner_get_response(self, *, messages, stream, options, **kwargs):
        step, answers = divmod(self.calls, 2)
        self.calls += 1
        call = Content.from_function_call(f"call-{step}", "lookup", arguments={"step": step})
        return ChatResponse(
            messages=[Message("assistant", [f"Read page {step}." if answers else call])],
            usage_details={"input_token_count": INPUT_TOKENS, "output_token_count": OUTPUT_TOKENS},
        )


class Loop(Executor):
    def __init__(self, steps):
        super().__init__("loop")
        self.steps = steps

    @handler
    async def again(self, response: AgentExecutorResponse, ctx: WorkflowContext[AgentExecutorRequest]) -> None:
        step = ctx.get_state("step", 0) + 1
        ctx.set_state("step", step)
        if step < self.steps:
            await ctx.send_message(AgentExecutorRequest([Message("user", [f"Look up page {step}."])]))


async def _run(storage, steps):
    model, loop = ScriptedModel(), Loop(steps)
    agent = AgentExecutor(Agent(model, name="reader", tools=[lookup]))
    builder = WorkflowBuilder(
        name="reading", start_executor=agent, checkpoint_storage=storage, max_iterations=2 * steps, output_from=[agent]
    )
    await builder.add_edge(agent, loop).add_edge(loop, agent).build().run("Look up page 0.")
    return model.calls


async def run(store, steps):
    async with EventLog(store) as log:
        storage = EventLogCheckpointStorage(log, thread_id="agent_framework-reading")
        with storage.strict():
            return await _run(storage, steps)


async def run_own(folder, steps):
    await _run(FileCheckpointStorage(folder), steps)
