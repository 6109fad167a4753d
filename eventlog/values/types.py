"""The values that mean something to the log itself."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Extend:
    """Adds `items` to the end of a list channel. A missing channel starts as an empty list."""

    items: Sequence[Any]


@dataclass(frozen=True, slots=True)
class Merge:
    """Sets these keys of a dict channel, one level deep. `Remove()` as a value drops its key."""

    entries: Mapping[Any, Any]


@dataclass(frozen=True, slots=True)
class Remove:
    """Drops a channel, or a key inside `Merge`."""


@dataclass(frozen=True, slots=True)
class Artifact:
    """A small reference to a large file that is stored with a thread."""

    sha256: str
    size_bytes: int
    name: str | None = None


@dataclass(frozen=True, slots=True)
class Tagged:
    """A framework's object as plain data. The tag says how to read it, and is never imported."""

    tag: str
    value: Any


@dataclass(frozen=True, slots=True)
class Verbatim:
    """Bookkeeping that redaction must leave alone. It is stored, and read back, as `value`."""

    value: Any
