"""A worker is killed in the middle of a Pydantic AI run. A new one repeats no finished model request or tool call."""

import time

from crash_test import crash, did, kill_and_resume
from pydantic_ai import Agent, ModelResponse, TextPart, ToolCallPart
from pydantic_ai.models.function import FunctionModel

from eventlog import EventLog, Run, workflow
from eventlog.integrations.pydantic_ai import EventLogDurability


def reply(messages, info):
    """Stands in for a real model: it calls each tool, and then answers."""
    results = len(messages) // 2
    did(f"model call {results + 1}")
    script = [ToolCallPart("pull_credit"), ToolCallPart("pay", {"amount": 900}), TextPart("The loan is paid out.")]
    return ModelResponse([script[results]])


agent = Agent(FunctionModel(reply), name="underwriter", capabilities=[EventLogDurability()])


@agent.tool_plain
def pull_credit() -> int:
    """Get the customer's credit score."""
    did("pull credit")
    return 712


@agent.tool_plain
def pay(amount: int) -> str:
    """Pay out the loan."""
    crash()
    did(f"pay {amount}")
    return "paid"


@workflow()
async def underwrite(run: Run, question: str) -> str:
    return (await agent.run(question)).output


def start(store):
    log = EventLog(store)
    log.start(underwrite, "loan-123", "I would like to borrow 900.")
    log.work([underwrite], until_idle=True, lease_s=5)


def resume(store):
    log = EventLog(store)
    while log.run("loan-123").status in ("running", "recoverable"):  # The dead worker's lease has to lapse first.
        log.work([underwrite], until_idle=True)
        time.sleep(0.2)
    did(log.run("loan-123").result())


if __name__ == "__main__":
    kill_and_resume(
        start,
        resume,
        before=["model call 1", "pull credit", "model call 2"],
        after=["pay 900", "model call 3", "The loan is paid out."],
    )
