"""The errors of runs, and what an exception from user code means."""

from __future__ import annotations

import traceback
from collections.abc import Iterator

from eventlog.errors import EventLogError, LeaseLostError, OutcomeUnknownError, StoreError

_MESSAGE_CHARS = 2000
_TRACEBACK_CHARS = 16_000
_CAUSES = 10
# Each HTTP and SDK library has classes of its own for these, and none of them can be imported here.
_TIMED_OUT = ("Timeout", "TimedOut", "DeadlineExceeded")
_NO_REPLY = (*_TIMED_OUT, "Connect", "Disconnect", "BrokenPipe", "Protocol", "Network", "Transport", "IncompleteRead")


class StepFailedError(EventLogError):
    """A step, an effect or a child run failed for good. A replay raises the same, so a workflow may catch it."""

    def __init__(self, name: str, error_class: str, message: str, stop_reason: str = "error", kind: str = "step"):
        super().__init__(name, error_class, message, stop_reason, kind)
        self.name = name
        self.error_class = error_class
        self.message = message
        self.stop_reason = stop_reason
        self._kind = kind

    def __str__(self) -> str:
        return f"{self.name!r} failed with {self.error_class}: {self.message}"


class RunFailedError(EventLogError):
    """The run failed or was cancelled, so it has no result."""


class PolicyError(EventLogError):
    """Raise it where a rule forbids going on. It is not retried, and the stop reason is `policy_block`."""


class Halt(BaseException):
    """Unwinds a workflow that must stop for now. It is no `Exception`, so that `except Exception` lets it pass."""


def is_interruption(error: BaseException) -> bool:
    """Whether the log failed rather than the user's code. Such an error is never recorded as a failure."""
    return any(isinstance(cause, StoreError | OutcomeUnknownError | LeaseLostError) for cause in _causes(error))


def may_have_happened(error: BaseException) -> bool:
    """Whether a call that raised this may still have reached its service."""
    return _named(error, _NO_REPLY)


def stop_reason(error: BaseException) -> str:
    if isinstance(error, StepFailedError):
        return error.stop_reason
    if isinstance(error, PolicyError):
        return "policy_block"
    return "provider_timeout" if _named(error, _TIMED_OUT) else "error"


def root_failure(error: BaseException) -> BaseException:
    """The first error in a task group's bundle."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe(error: BaseException) -> tuple[str, str, str]:
    """Its class, message and traceback."""
    trace = "".join(traceback.format_exception(error))[-_TRACEBACK_CHARS:]
    if isinstance(error, StepFailedError):
        return error.error_class, f"{error.name}: {error.message}", trace
    try:
        message = str(error)[:_MESSAGE_CHARS]
    except Exception:
        message = "(its message cannot be shown)"
    return type(error).__name__, message, trace


def _named(error: BaseException, words: tuple[str, ...]) -> bool:
    return any(word in kind.__name__ for cause in _causes(error) for kind in type(cause).__mro__ for word in words)


def _causes(error: BaseException) -> Iterator[BaseException]:
    cause: BaseException | None = error
    for _ in range(_CAUSES):
        if cause is None:
            return
        cause = root_failure(cause)
        yield cause
        cause = cause.__cause__ or cause.__context__
