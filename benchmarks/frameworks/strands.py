"""One session that is saved after every message, with the default sliding window."""

import json

from strands import Agent, tool
from strands.models import Model
from strands.session import SnapshotSessionManager
from strands.storage import LocalFileStorage

from benchmarks.frameworks import INPUT_TOKENS, OUTPUT_TOKENS, page
from eventlog import EventLog
from eventlog.integrations.strands import EventLogStorage

OWN_STORE = "`LocalFileStorage` (keeps only the last 40 messages, and no history)"


@tool
def lookup(step: int) -> str:
    """Fetch a page."""
    return page(step)


class ScriptedModel(Model):
    calls = 0

    def get_config(self):
        return {"model_id": "scripted"}

    def update_config(self, **config):
        pass

    def structured_output(self, *args, **kwargs):
        raise NotImplementedError

    async def stream(self, *args, **kwargs):
        step, answers = divmod(self.calls, 2)
        self.calls += 1
        yield {"messageStart": {"role": "assistant"}}
        if answers:
            yield {"contentBlockDelta": {"delta": {"text": f"Read page {step}."}}}
        else:
            yield {"contentBlockStart": {"start": {"toolUse": {"toolUseId": f"call-{step}", "name": "lookup"}}}}
            yield {"contentBlockDelta": {"delta": {"toolUse": {"input": json.dumps({"step": step})}}}}
        yield {"contentBlockStop": {}}
        yield {"messageStop": {"stopReason": "end_turn" if answers else "tool_use"}}
        total = INPUT_TOKENS + OUTPUT_TOKENS
        usage = {"inputTokens": INPUT_TOKENS, "outputTokens": OUTPUT_TOKENS, "totalTokens": total}
        yield {"metadata": {"usage": usage, "metrics": {"latencyMs": 1}}}


def build(storage, session_id="strands-reading", **options):
    session = SnapshotSessionManager(session_id, storage=storage, save_latest_on="message", **options)
    return Agent(model=ScriptedModel(), tools=[lookup], session_manager=session, callback_handler=None)


async def _run(storage, steps):
    agent = build(storage)
    for step in range(steps):
        await agent.invoke_async(f"Look up page {step}.")
    return agent.model.calls


async def run(store, steps):
    async with EventLog(store) as log:
        return await _run(EventLogStorage(log), steps)


async def run_own(folder, steps):
    await _run(LocalFileStorage(folder), steps)
