"""A resumable ADK invocation is killed after its first tool. A new process finishes it without that tool."""

from crash_test import crash, did, kill_and_resume
from google.adk.agents import LlmAgent
from google.adk.apps import App, ResumabilityConfig
from google.adk.models import BaseLlm, LlmResponse
from google.adk.runners import Runner
from google.adk.tools import ToolContext
from google.genai import types

from eventlog.integrations.adk import EventLogSessionService

IDS = {"user_id": "customer", "session_id": "loan-123"}


class ScriptedModel(BaseLlm):
    """Stands in for a real model: it calls each tool, and then answers."""

    async def generate_content_async(self, llm_request, stream=False):
        results = sum(bool(part.function_response) for content in llm_request.contents for part in content.parts)
        if results == 1:
            crash()
        did(f"model call {results + 1}")
        script = [
            types.Part.from_function_call(name="pull_credit", args={}),
            types.Part.from_function_call(name="pay", args={"amount": 900}),
            "The loan is paid out.",
        ]
        yield LlmResponse(content=types.ModelContent(script[results]))


def pull_credit(tool_context: ToolContext) -> int:
    """Get the customer's credit score."""
    did("pull credit")
    tool_context.state["user:score"] = 712
    return 712


def pay(amount: int, tool_context: ToolContext) -> str:
    """Pay out the loan."""
    did(f"pay {amount} on a score of {tool_context.state['user:score']}")
    return "paid"


def make_runner(store):
    agent = LlmAgent(name="underwriter", model=ScriptedModel(model="scripted"), tools=[pull_credit, pay])
    app = App(name="loans", root_agent=agent, resumability_config=ResumabilityConfig(is_resumable=True))
    return Runner(app=app, session_service=EventLogSessionService(store))


async def start(store):
    runner = make_runner(store)
    await runner.session_service.create_session(app_name="loans", **IDS)
    async for _ in runner.run_async(**IDS, new_message=types.UserContent("I would like to borrow 900.")):
        pass


async def resume(store):
    runner = make_runner(store)
    session = await runner.session_service.get_session(app_name="loans", **IDS)
    async for event in runner.run_async(**IDS, invocation_id=session.events[-1].invocation_id):
        if event.content and event.is_final_response():
            did(event.content.parts[0].text)


if __name__ == "__main__":
    kill_and_resume(
        start,
        resume,
        before=["model call 1", "pull credit"],
        after=["model call 2", "pay 900 on a score of 712", "model call 3", "The loan is paid out."],
    )
