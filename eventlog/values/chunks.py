"""Cuts long strings at boundaries that depend on content, so an edit changes only nearby chunks."""

from __future__ import annotations

import re

CHUNK_ABOVE_BYTES = 8192
_MIN_BYTES = 1024
_MAX_BYTES = 32768
_WINDOW_BYTES = 1 << 20

# Multiplying the data, read as one integer, by a 16-byte constant makes each output byte depend on the
# 16 input bytes before it: a rolling hash at C speed. Twelve fixed bits of it mark a boundary.
_MIXER = 0x9E3779B97F4A7C15_F39CC0605CEDC835
_BOUNDARY = re.compile(rb"\x5a[\x30-\x3f]")


def cut(data: bytes) -> list[bytes]:
    chunks: list[bytes] = []
    start = offset = 0
    mixed = b""
    while len(data) - start > 2 * _MIN_BYTES:
        if offset + len(mixed) < min(start + _MAX_BYTES, len(data)):
            offset, window = start, data[start : start + _WINDOW_BYTES]
            mixed = (int.from_bytes(window, "little") * _MIXER).to_bytes(len(window) + 16, "little")[:-16]
        found = _BOUNDARY.search(mixed, start - offset + _MIN_BYTES, start - offset + _MAX_BYTES)
        stop = offset + found.end() if found else start + _MAX_BYTES
        chunks.append(data[start:stop])
        start = stop
    if start < len(data):
        chunks.append(data[start:])
    return chunks
