"""A crew is killed in its second task, and a new process finishes it without repeating the first."""

import os

os.environ.update(CREWAI_DISABLE_TELEMETRY="true", CREWAI_DISABLE_VERSION_CHECK="true", CREWAI_TRACING_ENABLED="false")

from crash_test import crash, did, kill_and_resume
from crewai import Agent, BaseLLM, CheckpointConfig, Crew, Task

from eventlog.integrations.crewai import EventLogProvider


class ScriptedModel(BaseLLM):
    def call(self, messages, *args, from_task=None, **kwargs):
        if from_task.name == "assess":
            crash()
            assert "The score is 712." in messages[-1]["content"]
        did(from_task.description)
        return "Final Answer: " + {"credit": "The score is 712.", "assess": "Lend 900.", "pay": "Paid."}[from_task.name]


def build(provider):
    model = ScriptedModel(model="scripted", api_key="a-key-that-is-never-stored", context_window_size=100_000)
    agent = Agent(role="underwriter", goal="Decide on loans", backstory="Careful.", llm=model)
    work = {"credit": "pull credit for {loan}", "assess": "assess {loan}", "pay": "pay {loan}"}
    tasks = [Task(name=name, description=text, expected_output="A line.", agent=agent) for name, text in work.items()]
    return Crew(agents=[agent], tasks=tasks, checkpoint=CheckpointConfig(provider=provider, location="loan-123"))


def run(store):
    provider = EventLogProvider(store)
    crew = build(provider)
    provider.restore(crew)  # Does nothing the first time.
    with provider.strict():
        result = crew.kickoff(inputs={"loan": "loan 123"})
    assert [output.raw for output in result.tasks_output] == ["The score is 712.", "Lend 900.", "Paid."]


if __name__ == "__main__":
    kill_and_resume(run, run, before=["pull credit for loan 123"], after=["assess loan 123", "pay loan 123"])
