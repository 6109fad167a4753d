"""Steps: calls whose result is recorded, with one commit an attempt."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from eventlog.errors import InvalidInputError
from eventlog.runs.definition import Duration, seconds
from eventlog.runs.failures import PolicyError, StepFailedError
from eventlog.runs.identity import Namer, Slot
from eventlog.runs.lifecycle import RETRY
from eventlog.runs.records import EFFECT, STEP, Operation
from eventlog.runs.scripts import Call, Script
from eventlog.runs.session import Failure, Session
from eventlog.values.freeze import Encoded

_LONGEST_BACKOFF_S = 60.0


@dataclass(frozen=True)
class Retries:
    count: int
    backoff_s: float

    @classmethod
    def checked(cls, retries: int, backoff: Duration) -> Retries:
        if type(retries) is not int or retries < 0:
            raise InvalidInputError(f"retries must be a whole number, 0 or more, not {retries!r:.60}.")
        return cls(retries, seconds(backoff, "backoff"))

    def due_us(self, session: Session, failures: int) -> int:
        """The wait doubles each time. Jitter keeps runs that failed together from coming back together."""
        wait_s = min(self.backoff_s * 2.0 ** min(failures - 1, 60), max(self.backoff_s, _LONGEST_BACKOFF_S))
        return session.now_us + int(wait_s * 1e6 * (1 + session.runtime.random_bytes(1)[0] / 1024))


def step(session: Session, namer: Namer, slot: Slot, work: Call, retries: Retries) -> Script[Any]:
    operation = session.load(STEP, slot.id)
    cause: Exception | None = None
    while operation is None or operation.state == "retrying":
        session.admit()
        if operation is None:
            require_same_kind(session, namer, slot, STEP, EFFECT)
            operation = Operation(STEP, slot.id, slot.name)
        session.wait_until(RETRY, operation)
        session.make_sure()
        session.admit()
        operation.attempts += 1
        began, returned = session.runtime.stamp(), False
        try:
            result = yield work
            returned = True
            value = Encoded(session.handle.journal.freezer.freeze(result, "result"))
            done = replace(operation, state="done", value=value, due_us=None)
            data = {"attempt": operation.attempts, "result": value, "duration_s": session.runtime.age_s(began)}
            return session.save(done, "completed", data).value
        except Exception as error:
            if returned and not isinstance(error, InvalidInputError):
                raise
            cause = error
        operation.failures += 1
        final = returned or isinstance(cause, PolicyError) or operation.failures > retries.count
        operation.state = "failed" if final else "retrying"
        operation.due_us = None if final else retries.due_us(session, operation.failures)
        data = record_failure(operation, session.failure(cause)) | {"duration_s": session.runtime.age_s(began)}
        operation = session.save(operation, "failed", data | {"final": final})
    if operation.state == "failed":
        raise failed(operation) from cause
    return operation.value


def record_failure(operation: Operation, failure: Failure) -> dict[str, Any]:
    """Returns the event's data."""
    operation.error_class, operation.error = failure.error_class, failure.error
    operation.stop_reason = failure.stop_reason
    return {"attempt": operation.attempts, **vars(failure)}


def failed(operation: Operation) -> StepFailedError:
    details = (operation.error_class or "Error", operation.error or "", operation.stop_reason or "error")
    return StepFailedError(operation.id, *details, operation.kind)


def require_same_kind(session: Session, namer: Namer, slot: Slot, kind: str, other: str) -> None:
    """A payment that was a step and is now an effect, or the reverse, would be made again."""
    if not namer.in_parallel and session.has(other, slot.id) and not namer.claimed(other, slot.id):
        changed(session, f"{slot.id!r} was recorded as {other}, and is now called as {kind}")


def changed(session: Session, what: str) -> None:
    session.stop_for_attention(
        "workflow_changed",
        "WorkflowChanged",
        f"{what}. The code changed without a new version, or depends on something outside its steps.",
    )
