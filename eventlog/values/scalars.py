"""The scalar types that MessagePack lacks, as extensions."""

from __future__ import annotations

from collections.abc import Callable
from datetime import date, datetime, time, timedelta, timezone, tzinfo
from decimal import Decimal
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import msgspec

from eventlog.values.types import Artifact, Remove
from eventlog.values.wire import Ext, encode, ext

_decode = msgspec.msgpack.decode
_MICROSECOND = timedelta(microseconds=1)


def _clock_fields(value: datetime | time) -> list[Any]:
    """Wall time, fold, offset in microseconds, zone key, and the name of a fixed offset."""
    zone, offset = value.tzinfo, value.utcoffset()
    named = isinstance(zone, timezone) and offset is not None and value.tzname() != timezone(offset).tzname(None)
    return [
        value.replace(tzinfo=None).isoformat(),
        value.fold,
        None if offset is None else offset // _MICROSECOND,
        zone.key if isinstance(zone, ZoneInfo) else None,
        value.tzname() if named else None,
    ]


def _zone(offset_us: int | None, key: str | None, name: str | None) -> tzinfo | None:
    if key is not None:
        try:
            return ZoneInfo(key)
        except (KeyError, ValueError, OSError):
            pass  # This machine lacks the zone; the offset still gives the right instant.
    if offset_us is None:
        return None
    offset = offset_us * _MICROSECOND
    return timezone(offset) if name is None else timezone(offset, name)


def _clock(kind: type[datetime] | type[time], payload: memoryview) -> datetime | time:
    text, fold, *zone = _decode(payload)
    return kind.fromisoformat(text).replace(fold=fold, tzinfo=_zone(*zone))


def big_int(value: int) -> bytes:
    return ext(Ext.BIGINT, value.to_bytes(value.bit_length() // 8 + 1, signed=True))


WRITERS: dict[type, Callable[[Any], bytes]] = {
    Decimal: lambda value: ext(Ext.DECIMAL, str(value).encode()),
    UUID: lambda value: ext(Ext.UUID, value.bytes),
    datetime: lambda value: ext(Ext.DATETIME, encode(_clock_fields(value))),
    time: lambda value: ext(Ext.TIME, encode(_clock_fields(value))),
    date: lambda value: ext(Ext.DATE, value.isoformat().encode()),
    timedelta: lambda value: ext(Ext.TIMEDELTA, encode([value.days, value.seconds, value.microseconds])),
    Artifact: lambda value: ext(Ext.ARTIFACT, encode([value.sha256, value.size_bytes, value.name])),
}

READERS: dict[int, Callable[[memoryview], Any]] = {
    Ext.BIGINT: lambda payload: int.from_bytes(payload, signed=True),
    Ext.DECIMAL: lambda payload: Decimal(str(payload, "ascii")),
    Ext.UUID: lambda payload: UUID(bytes=bytes(payload)),
    Ext.DATETIME: lambda payload: _clock(datetime, payload),
    Ext.TIME: lambda payload: _clock(time, payload),
    Ext.DATE: lambda payload: date.fromisoformat(str(payload, "ascii")),
    Ext.TIMEDELTA: lambda payload: timedelta(*_decode(payload)),
    Ext.ARTIFACT: lambda payload: Artifact(*_decode(payload)),
    Ext.REMOVE: lambda payload: Remove(),
}
