"""Recognises a value that was serialized before. A fingerprint stays in memory: stored, it could reveal the value."""

from __future__ import annotations

import dataclasses
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from hashlib import sha256
from typing import Any
from uuid import UUID

import ormsgpack
from langgraph.types import Send
from pydantic import BaseModel

from eventlog.integrations.langgraph.messages import EXACT

_TOLD_BY_REPR = (int, date, datetime, time, timedelta, Decimal, UUID)
_OPTIONS = EXACT | ormsgpack.OPT_NON_STR_KEYS


def fingerprint(value: Any) -> bytes | None:
    """Equal only for values that are equal with types included. None if it holds an object that cannot be seen into."""
    try:
        return sha256(_pack(value)).digest()
    except (TypeError, RecursionError):
        return None


def _pack(value: Any) -> bytes:
    return ormsgpack.packb(value, default=_describe, option=_OPTIONS)


def _describe(value: Any) -> ormsgpack.Ext:
    kind = type(value)
    content: list[Any]
    if isinstance(value, BaseModel):
        content = [value.__dict__, value.__pydantic_extra__, value.__pydantic_private__]
    elif kind in (tuple, set, frozenset):
        content = list(value)
    elif kind in _TOLD_BY_REPR or isinstance(value, Enum):
        content = [repr(value)]
    elif kind is Send:
        content = [getattr(value, name) for name in Send.__slots__]
    elif dataclasses.is_dataclass(value):
        content = [getattr(value, "__dict__", None), *(getattr(value, f.name) for f in dataclasses.fields(value))]
    else:
        raise TypeError(kind.__qualname__)
    return ormsgpack.Ext(0, _pack([kind.__module__, kind.__qualname__, content]))
