"""JSON that a framework hands over as bytes, stored as values and given back byte for byte."""

from __future__ import annotations

import json
from typing import Any

from eventlog import limits

BYTES = "bytes"
"""The style of data that is kept as it came."""

_STYLES: dict[str, dict[str, Any]] = {
    "spaced": {"ensure_ascii": False},
    "compact-ascii": {"separators": (",", ":")},
    "compact": {"separators": (",", ":"), "ensure_ascii": False},
    "spaced-ascii": {},
}
_DEEPEST = limits.NESTING_LEVELS - 8  # Adapters wrap the value a little.


def parse(data: bytes) -> tuple[Any, str]:
    """A value, and the style in which `render` turns it into `data` again."""
    try:
        value = json.loads(data)
        if _fits(value, _DEEPEST):
            for style in _STYLES:
                if render(value, style) == data:
                    return value, style
    except (ValueError, RecursionError):
        pass
    return bytes(data), BYTES


def render(value: Any, style: str) -> bytes:
    if style == BYTES:
        return bytes(value)
    return json.dumps(value, **_STYLES[style]).encode("utf-8", "surrogatepass")


def _fits(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return True
    return levels > 0 and all(_fits(item, levels - 1) for item in (value.values() if type(value) is dict else value))
