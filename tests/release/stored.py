"""What the committed stores hold, and the programs that wrote them."""

import base64
import operator
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from typing import Annotated, TypedDict
from uuid import UUID
from zoneinfo import ZoneInfo

from eventlog import workflow

KEYS = [base64.b64encode(bytes([n]) * 32).decode() for n in (1, 2)]
CONFIG = {"configurable": {"thread_id": "graph"}}
LONG_TEXT = "".join(f"line {n}\n" for n in range(2000))
VALUES = [
    [None, True, 1, 1.0, -0.0, float("inf"), 2**80, "\0\ud800é", b"\xff", bytes(9000)],
    [(1,), {2}, frozenset({3}), {(4, "k"): 5}, Decimal("1.10"), UUID(int=6), timedelta(days=1, microseconds=2)],
    [
        date(2026, 1, 2),
        time(3, 4),
        datetime(2026, 1, 1, tzinfo=UTC),
        datetime(2026, 7, 1, tzinfo=ZoneInfo("Asia/Tokyo")),
    ],
]


def message(n):
    return {"role": ("user", "assistant")[n % 2], "content": f"Message {n}. " * 8}


def _add_all(notes, writes):
    return [*notes, *(note for write in writes for note in write)]


def build_graph(log):
    """It stops at an interrupt inside a subgraph."""
    from langchain_core.messages import AIMessage
    from langgraph.channels.delta import DeltaChannel
    from langgraph.graph import START, StateGraph, add_messages
    from langgraph.types import interrupt

    from eventlog.integrations.langgraph import EventLogSaver

    class State(TypedDict):
        messages: Annotated[list, add_messages]
        notes: Annotated[list, DeltaChannel(_add_all)]
        answers: Annotated[list, operator.add]

    class Review(TypedDict):
        answers: Annotated[list, operator.add]

    def model(state):
        call = {"name": "pay", "args": {"amount": 900}, "id": "call-1"}
        return {"messages": [AIMessage("Asking.", tool_calls=[call], id="reply")], "notes": ["asked"]}

    review = StateGraph(Review).add_node("ask", lambda _: {"answers": [interrupt("Pay?")]}).add_edge(START, "ask")
    builder = StateGraph(State).add_node(model).add_node("review", review.compile())
    return builder.add_edge(START, "model").add_edge("model", "review").compile(checkpointer=EventLogSaver(log))


class Payments:
    """A workflow that makes one effect, and waits for an approval before the next."""

    def __init__(self):
        self.calls = []

        @workflow(name="payout", version="1")
        def payout(run, amount):
            score = run.step("credit", self.call, "credit")
            run.effect("reserve", self.call, {"reserve": amount})
            decision = run.approval("pay", {"pay": amount})
            return [score, run.effect("pay", self.call, decision.params, approval=decision)]

        self.workflow = payout

    def call(self, what, idempotency_key=None):
        self.calls.append((what, idempotency_key))
        return what
