"""A LangGraph checkpointer that stores a run at about the size of its content."""

from eventlog.integrations._shared import needs_extra

with needs_extra("langgraph"):
    import langgraph.types  # noqa: F401

from eventlog.integrations.langgraph.saver import EventLogSaver

__all__ = ["EventLogSaver"]
