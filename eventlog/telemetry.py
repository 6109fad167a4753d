"""OpenTelemetry spans and counters. They hold sizes and counts, never content.

Nothing is imported here: a program that exports telemetry has loaded the SDK itself, and any other pays one lookup.
"""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

_NO_SPAN = nullcontext()


def span(name: str, **attributes: str | int) -> AbstractContextManager[Any]:
    if "opentelemetry.sdk.trace" not in sys.modules:
        return _NO_SPAN
    return _Span(name, {f"eventlog.{key}": value for key, value in attributes.items()})


def count(name: str, amount: int = 1) -> None:
    if amount and "opentelemetry.sdk.metrics" in sys.modules:
        _counter(name).add(amount)


class _Span(AbstractContextManager[None]):
    """It records an error's class alone, because the message can quote a stored value."""

    def __init__(self, name: str, attributes: dict[str, str | int]) -> None:
        self._scope = _tracer().start_as_current_span(
            f"eventlog.{name}", attributes=attributes, record_exception=False, set_status_on_exception=False
        )

    def __enter__(self) -> None:
        self._span = self._scope.__enter__()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is not None:
            self._span.set_attribute("error.type", kind.__name__)
            self._span.set_status(sys.modules["opentelemetry.trace"].StatusCode.ERROR)
        self._scope.__exit__(None, None, None)


@cache
def _tracer() -> Any:
    return sys.modules["opentelemetry.trace"].get_tracer("eventlog")


@cache
def _counter(name: str) -> Any:
    return sys.modules["opentelemetry.metrics"].get_meter("eventlog").create_counter(f"eventlog.{name}")
