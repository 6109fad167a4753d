"""Pydantic AI: one user turn a step, all in one workflow."""

from pydantic_ai import Agent, ModelResponse, RequestUsage, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from benchmarks.frameworks import INPUT_TOKENS, OUTPUT_TOKENS, page
from eventlog import EventLog, workflow
from eventlog.integrations.pydantic_ai import EventLogDurability

OWN_STORE = None


def reply(messages, info):
    step, answering = divmod(len(messages) // 2, 2)
    part = TextPart(f"answer {step}") if answering else ToolCallPart("lookup", {"step": step})
    return ModelResponse([part], usage=RequestUsage(input_tokens=INPUT_TOKENS, output_tokens=OUTPUT_TOKENS))


def lookup(step: int) -> str:
    """Read a page."""
    return page(step)


agent = Agent(FunctionModel(reply), name="clerk", tools=[lookup], capabilities=[EventLogDurability()])


@workflow()
async def converse(run, steps):
    history = []
    for step in range(steps):
        history = (await agent.run(f"question {step}", message_history=history)).all_messages()
    return len(history) // 2


def run(store, steps):
    with EventLog(store) as log:
        handle = log.start(converse, "pydantic_ai", steps)
        log.work([converse], until_idle=True)
        return handle.result()
