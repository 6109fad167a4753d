"""An OpenAI Agents run stops for approval and its process is killed. A new process approves and finishes it."""

from agents import Agent, Runner, function_tool, set_tracing_disabled
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from crash_test import crash, did, kill_and_resume

from eventlog.integrations.openai_agents import EventLogSession

set_tracing_disabled(True)


def reply(call):
    """Stands in for a real model: it calls each tool, and then answers."""
    results = sum(item.get("type") == "function_call_output" for item in call.input)
    did(f"model call {results + 1}")
    script = [
        function_call("pull_credit", {}, call_id="call-1"),
        function_call("pay", {"amount": 900}, call_id="call-2"),
        assistant_message("The loan is paid out."),
    ]
    return [script[results]]


@function_tool
def pull_credit() -> int:
    """Get the customer's credit score."""
    did("pull credit")
    return 712


@function_tool(needs_approval=True)
def pay(amount: int) -> str:
    """Pay out the loan."""
    did(f"pay {amount}")
    return "paid"


agent = Agent(name="underwriter", model=ScriptedModel([ModelStep.respond(reply)] * 3), tools=[pull_credit, pay])


async def start(store):
    session = EventLogSession("loan-123", store)
    result = await Runner.run(agent, "I would like to borrow 900.", session=session)
    if result.interruptions:
        await session.save_run_state(result.to_state())
    crash()


async def resume(store):
    session = EventLogSession("loan-123", store)
    state = await session.load_run_state(agent)
    for request in state.get_interruptions():
        state.approve(request)
    await session.claim_run_state(state, actor="risk-desk")
    result = await Runner.run(agent, state, session=session)
    did(result.final_output)
    did(f"the session has {len(await session.get_items())} items")


if __name__ == "__main__":
    kill_and_resume(
        start,
        resume,
        before=["model call 1", "pull credit", "model call 2"],
        after=["pay 900", "model call 3", "The loan is paid out.", "the session has 6 items"],
    )
