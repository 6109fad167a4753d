"""The outside of every stored object: format version, a checksum bound to its name, and zstd."""

from __future__ import annotations

import threading
from zlib import crc32

import zstandard

from eventlog import limits
from eventlog.errors import CorruptionError, FormatError
from eventlog.log.format import VERSION

FAST, TIGHT = 3, 12

_MAGIC = b"EVL"
_PLAIN = 0
_HEADER_BYTES = 9


class _Contexts(threading.local):
    """zstd contexts are costly to make and not thread-safe."""

    def __init__(self) -> None:
        self.fast = zstandard.ZstdCompressor(FAST)
        self.decompressor = zstandard.ZstdDecompressor()


_contexts = _Contexts()


def compress(payload: bytes, level: int) -> bytes:
    return (_contexts.fast if level == FAST else zstandard.ZstdCompressor(level)).compress(payload)


def decompress(place: str, frame: bytes | memoryview) -> bytes:
    try:
        if not 0 <= zstandard.frame_content_size(frame) <= limits.OBJECT_BYTES:
            raise CorruptionError(f"{place} is damaged: it would expand past {limits.OBJECT_BYTES // limits.MIB} MiB.")
        return _contexts.decompressor.decompress(frame, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise CorruptionError(f"{place} is damaged: {error}.") from None


class Envelope:
    """`name` is the object's key inside its tenant, so an object that was moved no longer opens."""

    def wrap(self, name: str, payload: bytes, level: int = FAST) -> bytes:
        head, frame = _MAGIC + bytes((VERSION, _PLAIN)), compress(payload, level)
        return b"".join((head, _checksum(name, head, frame), frame))

    def unwrap(self, name: str, place: str, data: bytes) -> bytes:
        head, frame = data[:5], memoryview(data)[_HEADER_BYTES:]
        if len(data) < _HEADER_BYTES or not data.startswith(_MAGIC):
            raise CorruptionError(f"{place} is damaged: it is not an eventlog object.")
        if data[5:_HEADER_BYTES] != _checksum(name, head, frame):
            # Every version keeps this checksum, so a flipped version byte is told from a newer format.
            newer = f" (or it is in the newer format {head[3]})" if head[3] > VERSION else ""
            raise CorruptionError(f"{place} is damaged or was moved: its checksum is wrong{newer}.")
        if head[3:] != bytes((VERSION, _PLAIN)):
            raise FormatError(
                f"{place} is in a newer format ({head[3]}.{head[4]}) than this release reads; upgrade eventlog."
            )
        return decompress(place, frame)


def _checksum(name: str, head: bytes, body: bytes | memoryview) -> bytes:
    return crc32(body, crc32(name.encode() + head)).to_bytes(4)
