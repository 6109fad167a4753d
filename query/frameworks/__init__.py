"""What SQL knows about each framework's stored data. Every module here is found by itself, and imports no framework.

A module defines any of these:

    decode(tag, value)      a `Tagged` value as other data, or NotImplemented
    KEYS, messages(value)   the messages in a plain dict that has one of these keys, or None if it is no message
    reading(event)          a `Reading` for one of its own events, or None
    state(past, seq)        a thread's state as users should see it, or None for another framework's thread
    ORDER                   lower is asked first; 0 by default
"""

from __future__ import annotations

import importlib
import logging
import pkgutil
from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from eventlog.query.shapes import Message, Reading, Recorded

_logger = logging.getLogger("eventlog.query")
_ODD_SHAPE = (LookupError, TypeError, ValueError, AttributeError)


@cache
def _modules() -> list[ModuleType]:
    names = sorted(found.name for found in pkgutil.iter_modules(__path__) if not found.name.startswith("_"))
    return sorted((importlib.import_module(f"{__name__}.{name}") for name in names), key=_order)


def _order(module: ModuleType) -> int:
    return int(getattr(module, "ORDER", 0))


@cache
def hooks(name: str) -> list[Callable[..., Any]]:
    return [getattr(module, name) for module in _modules() if hasattr(module, name)]


@cache
def _recognisers() -> list[tuple[frozenset[str], Callable[..., Any]]]:
    return [(frozenset(module.KEYS), module.messages) for module in _modules() if hasattr(module, "messages")]


@cache
def message_keys() -> frozenset[str]:
    return frozenset().union(*(keys for keys, _ in _recognisers()))


def _ask(hook: Callable[..., Any], otherwise: Any, *args: Any) -> Any:
    """Anyone can store data that half resembles a framework's, and it must not keep a thread out of the table."""
    try:
        return hook(*args)
    except _ODD_SHAPE:
        _logger.debug("%s passed over a value of an odd shape", hook.__module__, exc_info=True)
        return otherwise


def decode(tag: str, value: Any) -> Any:
    for hook in hooks("decode"):
        if (decoded := _ask(hook, NotImplemented, tag, value)) is not NotImplemented:
            return decoded
    return {"$type": tag, "value": value}


def messages(value: dict[str, Any]) -> list[Message] | None:
    for keys, hook in _recognisers():
        if not keys.isdisjoint(value) and (found := _ask(hook, None, value)) is not None:
            return list(found)
    return None


def reading(event: Recorded) -> Reading | None:
    for hook in hooks("reading"):
        found: Reading | None = _ask(hook, None, event)
        if found is not None:
            return found
    return None
