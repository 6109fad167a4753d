"""Scripted LangGraph agents, and what one run of one costs on one checkpointer.

A saver is NAME or NAME+delta, which keeps the messages and files in a `DeltaChannel`. The text is the standard
library's source, never repeated, so it compresses as real tool output does. The floor is that text, once, under zstd.
"""

import operator
import sqlite3
import statistics
import sysconfig
import tempfile
import time
import uuid
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated, TypedDict

import zstandard
from langchain_core.language_models.fake_chat_models import GenericFakeChatModel
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, StateGraph, add_messages

from eventlog import EventLog
from eventlog.integrations.langgraph import EventLogSaver
from eventlog.store import open_store

# Characters a turn: the prompt, a file that the agent writes, a tool's output, the answer.
SIZES = {"chat": (200, 0, 600, 400), "coding": (300, 8_000, 16_000, 600), "subagent": (200, 0, 2_000, 400)}
THREAD = {"configurable": {"thread_id": "bench"}}


class Text:
    def __init__(self):
        paths = sorted(Path(sysconfig.get_path("stdlib")).rglob("*.py"))
        self._files = (path for path in paths if "site-packages" not in path.parts)
        self._buffer = ""
        self._taken = []

    def take(self, size):
        while len(self._buffer) < size:
            self._buffer += next(self._files).read_text("utf-8", "ignore").replace("\0", "")
        text, self._buffer = self._buffer[:size], self._buffer[size:]
        self._taken.append(text)
        return text

    def floor(self):
        return len(zstandard.compress("".join(self._taken).encode(), 3))


def new_id():
    return str(uuid.uuid4())


def _merge_all(old, writes):
    return old | {key: value for write in writes for key, value in write.items()}


def _add_all(old, writes):
    return add_messages(old, [message for write in writes for message in write])


class ToolLoop:
    """Each turn, a model calls one tool and then answers. As `subagent`, it is a subgraph of a supervisor."""

    def __init__(self, workload, delta, text):
        self._text = text
        self._prompt_size, file_size, output_size, answer_size = SIZES[workload]
        reducers = (DeltaChannel(_add_all), DeltaChannel(_merge_all)) if delta else (add_messages, operator.or_)
        state = TypedDict("State", {"messages": Annotated[list, reducers[0]], "files": Annotated[dict, reducers[1]]})  # noqa: UP013

        def model(now):
            if isinstance(now["messages"][-1], ToolMessage):
                return {"messages": [AIMessage(text.take(answer_size), id=new_id())]}
            call = {"name": "shell", "args": {"turn": len(now["messages"])}, "id": new_id()}
            return {"messages": [AIMessage("", tool_calls=[call], id=new_id())]}

        def tools(now):
            (call,) = now["messages"][-1].tool_calls
            update = {"messages": [ToolMessage(text.take(output_size), tool_call_id=call["id"], id=new_id())]}
            return update | ({"files": {f"src/{call['id']}.py": text.take(file_size)}} if file_size else {})

        self._builder = agent = StateGraph(state).add_node(model).add_node(tools)
        agent.add_edge(START, "model").add_edge("tools", "model")
        agent.add_conditional_edges("model", lambda now: "tools" if now["messages"][-1].tool_calls else END)
        if workload == "subagent":
            self._builder = StateGraph(state).add_node("agent", agent.compile()).add_edge(START, "agent")

    def compile(self, saver):
        return self._builder.compile(checkpointer=saver)

    def prompt(self, turn):
        return HumanMessage(self._text.take(self._prompt_size), id=new_id())


class _ScriptedModel(GenericFakeChatModel):
    def bind_tools(self, tools, **_):
        return self


class DeepAgent:
    """An unmodified Deep Agent. Each turn writes two 8 kB files and reads 5 kB; every fifth also fetches 100 kB."""

    def __init__(self, text, turns):
        self._text, self._results = text, {}
        # So wide a context keeps summarization, which would call the model, out of the script.
        self._model = _ScriptedModel(messages=self._script(turns), profile={"max_input_tokens": 10**9})

    def _script(self, turns):
        for turn in range(turns):
            calls = [
                ("write_file", {"file_path": f"/src/{turn}_{n}.py", "content": self._text.take(8_000)}) for n in (0, 1)
            ]
            calls += [(name, {"query": f"turn {turn}"}) for name in self._results]
            yield AIMessage("", tool_calls=[{"name": name, "args": args, "id": new_id()} for name, args in calls])
            yield AIMessage(self._text.take(800))

    def compile(self, saver):
        from deepagents import create_deep_agent

        def search(query: str) -> str:
            """Search the code base."""
            return self._results.pop("search")

        def fetch(query: str) -> str:
            """Fetch a large document."""
            return self._results.pop("fetch")

        return create_deep_agent(self._model, [search, fetch], checkpointer=saver)

    def prompt(self, turn):
        prompt = HumanMessage(self._text.take(200), id=new_id())
        self._results["search"] = self._text.take(5_000)  # Taken here, because tools run in threads.
        if turn % 5 == 4:
            self._results["fetch"] = self._text.take(100_000)
        return prompt


def _bytes_at(url, prefix=""):
    return sum(entry.size_bytes for entry in open_store(url).scan(prefix, details=True))


def _backend(name, place, stack):
    """Functions that open a new saver and count its bytes. `place` is a folder, or an S3 or PostgreSQL URL."""
    if name == "eventlog":
        return lambda: EventLogSaver(place), lambda: _bytes_at(place)
    if name == "objectstorage":
        from langgraph_checkpoint_objectstorage import ObjectStorageSaver

        return lambda: ObjectStorageSaver.from_conn_string(place), lambda: _bytes_at(place)
    if name == "sqlite":
        from langgraph.checkpoint.sqlite import SqliteSaver

        def connect():
            return stack.enter_context(closing(sqlite3.connect(f"{place}/db", check_same_thread=False)))

        def size():
            connect().execute("pragma wal_checkpoint(truncate)")
            return sum(path.stat().st_size for path in Path(place).iterdir())

        return lambda: SqliteSaver(connect()), size
    import psycopg
    from langgraph.checkpoint.postgres import PostgresSaver

    def session():
        return stack.enter_context(psycopg.connect(place, autocommit=True))

    PostgresSaver(session()).setup()
    total = "select sum(pg_total_relation_size(relid)) from pg_stat_user_tables"
    return lambda: PostgresSaver(session()), lambda: int(session().execute(total).fetchone()[0])


def measure(saver, workload, turns, place=None, *, resumes=7, every=0, after_run=dict):
    """Sizes in bytes, `run_s` with every commit synced, and a new saver's `resume_ms`. States read back are checked.

    `growth` has (turn, bytes, floor) after `every` turns. `after_run` may add figures before anything is read.
    """
    name, _, channel = saver.partition("+")
    text = Text()
    agent = DeepAgent(text, turns) if workload == "deep" else ToolLoop(workload, channel == "delta", text)
    row = {"saver": saver, "workload": workload, "turns": turns, "run_s": 0.0, "growth": []}
    with ExitStack() as stack:
        place = place or stack.enter_context(tempfile.TemporaryDirectory())
        new_saver, size = _backend(name, place, stack)
        graph = agent.compile(new_saver())
        for turn in range(turns):
            prompt = agent.prompt(turn)
            start = time.perf_counter()
            state = graph.invoke({"messages": [prompt]}, THREAD, durability="sync")
            row["run_s"] += time.perf_counter() - start
            if turn == turns // 2:
                past, past_config = state, graph.get_state(THREAD).config
            if every and (turn + 1) % every == 0:
                row["growth"].append((turn + 1, size(), text.floor()))
        if name == "eventlog":
            graph.checkpointer.close()  # Packs that are still being written count too.
        row |= after_run() | {"stored": size(), "floor": text.floor()}

        def resume_ms():
            fresh = agent.compile(new_saver())
            start = time.perf_counter()
            values = fresh.get_state(THREAD).values
            elapsed_s = time.perf_counter() - start
            assert all(values[key] == state[key] for key in state), f"{saver}: the latest state differs from the run's"
            return 1000 * elapsed_s

        row["resume_ms"] = statistics.median(resume_ms() for _ in range(resumes))
        if name == "eventlog" and "://" not in place:
            EventLog(place).compact()
            row["audit"] = sum(path.stat().st_size for path in Path(place).glob("*/audit/**/*") if path.is_file())
            row["compacted"] = (
                sum(path.stat().st_size for path in Path(place).rglob("*") if path.is_file()) - row["audit"]
            )
            resume_ms()
        values = agent.compile(new_saver()).get_state(past_config).values
        assert all(values[key] == past[key] for key in past), f"{saver}: a past state differs from the run's"
    return row
