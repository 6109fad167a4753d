"""Durable runs: workflows whose steps, effects and approvals are events in a thread."""

from eventlog.runs.definition import Saved, Workflow, workflow
from eventlog.runs.failures import PolicyError, RunFailedError, StepFailedError
from eventlog.runs.handle import RunHandle
from eventlog.runs.info import Approval, RunInfo, UnknownEffect
from eventlog.runs.run import Run
from eventlog.runs.waits import Decision

__all__ = [
    "Approval",
    "Decision",
    "PolicyError",
    "Run",
    "RunFailedError",
    "RunHandle",
    "RunInfo",
    "Saved",
    "StepFailedError",
    "UnknownEffect",
    "Workflow",
    "workflow",
]
