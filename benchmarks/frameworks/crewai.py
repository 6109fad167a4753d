"""A crew with one task and one agent a step. As by default, each task's prompt holds every earlier answer."""

import json

from crewai import Agent, BaseLLM, CheckpointConfig, Crew, Task
from crewai.events.event_bus import crewai_event_bus
from crewai.events.types.llm_events import LLMCallType
from crewai.hooks.dispatch import InterceptionPoint, scoped_hooks
from crewai.llms.base_llm import llm_call_context
from crewai.tools import BaseTool

from benchmarks.frameworks import INPUT_TOKENS, OUTPUT_TOKENS, page
from eventlog import EventLog
from eventlog.integrations.crewai import EventLogProvider

OWN_STORE = "`JsonProvider`"


class Lookup(BaseTool):
    name: str = "lookup"
    description: str = "Fetch a page."

    def _run(self, step: int) -> str:
        return page(step)


class ScriptedModel(BaseLLM):
    model: str = "scripted"
    context_window_size: int = 1_000_000
    _calls: int = 0

    def call(self, messages, *args, from_task=None, from_agent=None, **kwargs):
        self._calls += 1
        step = int(from_task.name)
        if any(message["role"] == "assistant" for message in messages):
            reply = f"Final Answer: Read page {step}."
        else:
            reply = f"Thought: I need the page.\nAction: lookup\nAction Input: {json.dumps({'step': step})}"
        usage = {"prompt_tokens": INPUT_TOKENS, "completion_tokens": OUTPUT_TOKENS}
        with llm_call_context():
            self._emit_call_started_event(messages=messages, from_task=from_task, from_agent=from_agent)
            self._emit_call_completed_event(reply, LLMCallType.LLM_CALL, from_task, from_agent, messages, usage)
        return reply


def build(config, steps, model, agents=None, **task_options):
    team = [
        Agent(role=f"reader {index}", goal="Read", backstory="Careful.", llm=model, tools=[Lookup()])
        for index in range(agents or steps)
    ]
    tasks = [
        Task(
            name=str(step),
            description=f"Look up page {step}.",
            expected_output="A line.",
            agent=team[step % len(team)],
            **task_options,
        )
        for step in range(steps)
    ]
    return Crew(agents=team, tasks=tasks, checkpoint=config)


def run(store, steps):
    with EventLog(store) as log:
        provider, model = EventLogProvider(log), ScriptedModel(model="scripted")
        with provider.strict():
            build(CheckpointConfig(provider=provider, location="crewai-reading"), steps, model).kickoff()
    return model._calls


def run_own(folder, steps):
    crew = build(CheckpointConfig(location=folder), steps, ScriptedModel(model="scripted"))
    # Left to race with the next task, a save can fail or catch a later state.
    with scoped_hooks({InterceptionPoint.PRE_STEP: [_wait_for_saves]}):
        crew.kickoff()
    crewai_event_bus.flush(timeout=None)


def _wait_for_saves(_):
    crewai_event_bus.flush(timeout=None)
