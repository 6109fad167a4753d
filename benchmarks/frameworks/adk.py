"""Google ADK: one user turn a step."""

from pathlib import Path

from google.adk.agents import LlmAgent
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.sessions.sqlite_session_service import SqliteSessionService
from google.genai import types

from benchmarks.frameworks import INPUT_TOKENS, OUTPUT_TOKENS, page
from eventlog.integrations.adk import EventLogSessionService

OWN_STORE = "`SqliteSessionService`"


class Scripted(BaseLlm):
    model: str = "scripted"
    calls: int = 0

    async def generate_content_async(self, llm_request, stream=False):
        step, answering = divmod(self.calls, 2)
        self.calls += 1
        call = types.Part.from_function_call(name="lookup", args={"step": step})
        yield LlmResponse(
            content=types.ModelContent(f"answer {step}" if answering else call),
            model_version=self.model,
            usage_metadata={"prompt_token_count": INPUT_TOKENS, "candidates_token_count": OUTPUT_TOKENS},
        )


def lookup(step: int) -> str:
    """Read a page."""
    return page(step)


async def _converse(service, steps):
    model = Scripted()
    runner = Runner(app_name="desk", agent=LlmAgent(name="clerk", model=model, tools=[lookup]), session_service=service)
    session = await service.create_session(app_name="desk", user_id="customer")
    for step in range(steps):
        question = types.UserContent(f"question {step}")
        async for _ in runner.run_async(user_id="customer", session_id=session.id, new_message=question):
            pass
    await service.close()
    return model.calls


async def run(store, steps):
    return await _converse(EventLogSessionService(store), steps)


async def run_own(folder, steps):
    await _converse(SqliteSessionService(str(Path(folder, "sessions.db"))), steps)
