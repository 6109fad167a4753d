"""The same small agent in each framework, one module each.

At every step the scripted model calls the tool `lookup` once, which returns `page(step)`. Each reply of the model
reports `INPUT_TOKENS` and `OUTPUT_TOKENS`. A module has:

    OWN_STORE                what `run_own` keeps its state in, or None if the framework has no store
    run(store, steps)        runs the agent on eventlog, and returns how many times the model was called
    run_own(folder, steps)   runs it on the framework's own store, in an empty folder
"""

import asyncio
import importlib
import importlib.metadata
import inspect
import json
import os
import random
import subprocess
import sys
from pathlib import Path

PROJECT = Path(__file__).parents[2]
DISTRIBUTIONS = {
    "adk": "google-adk",
    "agent_framework": "agent-framework-core",
    "crewai": "crewai",
    "langgraph": "langgraph",
    "openai_agents": "openai-agents",
    "pydantic_ai": "pydantic-ai-slim",
    "strands": "strands-agents",
    "temporal": "temporalio",
}
INPUT_TOKENS, OUTPUT_TOKENS = 100, 20
PAGE_BYTES = 1000


def page(step):
    """Text that is new at each step, and compresses to about half."""
    return f"page {step}: {random.Random(step).randbytes(PAGE_BYTES).hex()}"[:PAGE_BYTES]


def interpreter(framework):
    """The Python that has this framework, or None. CrewAI's pins need an environment of their own."""
    try:
        importlib.metadata.version(DISTRIBUTIONS[framework])
    except importlib.metadata.PackageNotFoundError:
        python = os.environ.get("EVENTLOG_TEST_CREWAI_PYTHON") or PROJECT / ".venv-crewai/bin/python"
        return os.path.abspath(python) if framework == "crewai" and os.path.exists(python) else None
    return sys.executable


def call(framework, *calls):
    """The results of `(name, *arguments)` on a framework's module, in whichever environment has the framework."""
    python = interpreter(framework)
    if python != sys.executable:
        command = [python, "-m", __name__, framework, json.dumps(calls)]
        output = subprocess.run(command, cwd=PROJECT, check=True, stdout=subprocess.PIPE, text=True).stdout
        return json.loads(output.splitlines()[-1])
    module = importlib.import_module(f"{__name__}.{framework}")
    results = []
    for name, *arguments in calls:
        found = getattr(module, name)
        result = found(*arguments) if callable(found) else found
        results.append(asyncio.run(result) if inspect.iscoroutine(result) else result)
    return results
