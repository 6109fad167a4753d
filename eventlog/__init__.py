"""An event-sourced checkpoint log for AI agents that needs only an S3 bucket or a folder."""

from eventlog.errors import (
    ConflictError,
    CorruptionError,
    EncryptionKeyError,
    EventLogError,
    LegalHoldError,
    OutcomeUnknownError,
    PrunedError,
    ReadOnlyError,
    StoreError,
)
from eventlog.front import EventLog
from eventlog.log.events import Event
from eventlog.thread import Thread
from eventlog.values.types import Artifact, Extend, Merge, Remove

__all__ = [
    "Artifact",
    "ConflictError",
    "CorruptionError",
    "EncryptionKeyError",
    "Event",
    "EventLog",
    "EventLogError",
    "Extend",
    "LegalHoldError",
    "Merge",
    "OutcomeUnknownError",
    "PrunedError",
    "ReadOnlyError",
    "Remove",
    "StoreError",
    "Thread",
]
