"""LangGraph: one user turn a step."""

from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from benchmarks.frameworks import INPUT_TOKENS, OUTPUT_TOKENS, page
from eventlog import EventLog
from eventlog.integrations.langgraph import EventLogSaver

OWN_STORE = None  # It has benchmarks of its own, against several stores.
USAGE = {"input_tokens": INPUT_TOKENS, "output_tokens": OUTPUT_TOKENS, "total_tokens": INPUT_TOKENS + OUTPUT_TOKENS}


def lookup(step: int) -> str:
    """Read a page."""
    return page(step)


def model(state):
    step, answering = divmod(sum(message.type == "ai" for message in state["messages"]), 2)
    calls = [] if answering else [{"name": "lookup", "args": {"step": step}, "id": f"call-{step}"}]
    return {"messages": [AIMessage(f"answer {step}" if answering else "", tool_calls=calls, usage_metadata=USAGE)]}


def run(store, steps):
    builder = StateGraph(MessagesState).add_node(model).add_node("tools", ToolNode([lookup]))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    with EventLog(store) as log:
        graph = builder.compile(checkpointer=EventLogSaver(log))
        for step in range(steps):
            question = {"role": "user", "content": f"question {step}"}
            state = graph.invoke({"messages": [question]}, {"configurable": {"thread_id": "langgraph"}})
    return sum(message.type == "ai" for message in state["messages"])
