"""A Strands agent is killed between two tools, and a new process goes on from its last message."""

import json
import os

os.environ["OTEL_SDK_DISABLED"] = "true"

from crash_test import crash, did, kill_and_resume
from strands import Agent, tool
from strands.models import Model
from strands.session import SnapshotSessionManager

from eventlog.integrations.strands import EventLogStorage


@tool
def pull_credit() -> int:
    """Fetch the applicant's credit score."""
    did("pull credit")
    return 712


@tool
def pay() -> str:
    """Pay out the loan."""
    crash()
    did("pay")
    return "paid"


class ScriptedModel(Model):
    """Calls each tool in turn, and then answers."""

    def get_config(self):
        return {"model_id": "scripted"}

    def update_config(self, **config):
        pass

    def structured_output(self, *args, **kwargs):
        raise NotImplementedError

    async def stream(self, messages, *args, **kwargs):
        results = sum("toolResult" in block for message in messages for block in message["content"])
        name = ["pull_credit", "pay", None][results]
        did(f"model: {name or 'answer'}")
        yield {"messageStart": {"role": "assistant"}}
        if name:
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": f"call-{results}", "name": name}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps({})}}}}
        else:
            yield {"contentBlockDelta": {"delta": {"text": "The loan is paid."}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "tool_use" if name else "end_turn"}}


def build(store):
    session = SnapshotSessionManager("loan-123", storage=EventLogStorage(store), save_latest_on="message")
    return Agent(model=ScriptedModel(), tools=[pull_credit, pay], session_manager=session, callback_handler=None)


def start(store):
    build(store)("Underwrite loan 123.")


def resume(store):
    result = build(store)()  # Without a prompt, the agent goes on from its last message.
    assert str(result).strip() == "The loan is paid."


if __name__ == "__main__":
    kill_and_resume(
        start, resume, before=["model: pull_credit", "pull credit", "model: pay"], after=["pay", "model: answer"]
    )
