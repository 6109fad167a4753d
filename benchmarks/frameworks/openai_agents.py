"""The OpenAI Agents SDK: one user turn a step."""

from pathlib import Path

from agents import Agent, RunConfig, Runner, SQLiteSession, function_tool
from agents.testing import ScriptedModel, assistant_message, function_call
from agents.usage import Usage

from benchmarks.frameworks import INPUT_TOKENS, OUTPUT_TOKENS, page
from eventlog import EventLog
from eventlog.integrations.openai_agents import EventLogSession

OWN_STORE = "`SQLiteSession`"
USAGE = Usage(
    requests=1, input_tokens=INPUT_TOKENS, output_tokens=OUTPUT_TOKENS, total_tokens=INPUT_TOKENS + OUTPUT_TOKENS
)


@function_tool
def lookup(step: int) -> str:
    """Read a page."""
    return page(step)


async def _converse(session, steps):
    model = ScriptedModel(default_usage=USAGE)
    agent = Agent(name="clerk", model=model, tools=[lookup])
    for step in range(steps):
        model.enqueue([function_call("lookup", {"step": step}, call_id=f"call-{step}")])
        model.enqueue([assistant_message(f"answer {step}", item_id=f"message-{step}")])
        await Runner.run(agent, f"question {step}", session=session, run_config=RunConfig(tracing_disabled=True))
    return len(model.calls)


async def run(store, steps):
    async with EventLog(store) as log:
        return await _converse(EventLogSession("openai_agents", log), steps)


async def run_own(folder, steps):
    session = SQLiteSession("openai_agents", Path(folder, "sessions.db"))
    await _converse(session, steps)
    session.close()
