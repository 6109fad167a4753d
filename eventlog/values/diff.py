"""What differs between two values. Shared parts are skipped without being read."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from eventlog.values.freeze import Freezer
from eventlog.values.frozen import flatten
from eventlog.values.reader import Reader
from eventlog.values.types import Extend, Merge, Remove, Tagged
from eventlog.values.wire import Piece

Path = tuple[Any, ...]


class Edit(NamedTuple):
    """`before` is None for an addition, `after` for a removal. A removed item's index is its old one."""

    path: Path
    before: Piece | None
    after: Piece | None


def edits(reader: Reader, before: Piece, after: Piece, *, levels: int = -1, path: Path = ()) -> Iterator[Edit]:
    """The differences, looking inside lists and maps for `levels` levels, or all the way down."""
    if before == after:
        return
    pairs = _pair_up(reader, before, after) if levels else None
    if pairs is None:
        # Different pieces can still hold equal values, when a writer did not know the earlier one.
        if not same(*reader.thaw_all((before, after))):
            yield Edit(path, before, after)
        return
    for step, old, new in pairs:
        if old is None or new is None:
            yield Edit((*path, step), old, new)
        else:
            yield from edits(reader, old, new, levels=levels - 1, path=(*path, step))


def _pair_up(reader: Reader, before: Piece, after: Piece) -> list[tuple[Any, Piece | None, Piece | None]] | None:
    old_items, new_items = reader.items(before), reader.items(after)
    if old_items is not None and new_items is not None:
        return list(_align(old_items, new_items))
    old, new = reader.entries(before), reader.entries(after)
    if old is None or new is None:
        return None
    return [(reader.thaw(key), old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)]


def _align(old: list[Piece], new: list[Piece]) -> Iterator[tuple[int, Piece | None, Piece | None]]:
    if new[: len(old)] == old:
        yield from ((index, None, new[index]) for index in range(len(old), len(new)))
        return
    shortest = min(len(old), len(new))
    head = next((i for i in range(shortest) if old[i] != new[i]), shortest)
    tail = next((i for i in range(shortest - head) if old[-1 - i] != new[-1 - i]), shortest - head)
    old, new = old[head : len(old) - tail], new[head : len(new) - tail]
    for tag, old_start, old_stop, new_start, new_stop in SequenceMatcher(None, old, new).get_opcodes():
        if tag != "equal":
            paired = min(old_stop - old_start, new_stop - new_start)
            yield from ((head + new_start + i, old[old_start + i], new[new_start + i]) for i in range(paired))
            yield from ((head + i, old[i], None) for i in range(old_start + paired, old_stop))
            yield from ((head + i, None, new[i]) for i in range(new_start + paired, new_stop))


def same(left: Any, right: Any) -> bool:
    """Whether two thawed values are equal with types included. NaN equals NaN; a dict's order does not count."""
    kind = type(left)
    if kind is not type(right):
        return False
    if kind is str or kind is bytes or kind is int or kind is Remove:
        return bool(left == right)
    if kind is list or kind is tuple:
        return len(left) == len(right) and all(map(same, left, right))
    if kind is dict:
        if len(left) != len(right):
            return False
        by_key = {_spelling(key): value for key, value in right.items()}
        return all(same(value, by_key.get(_spelling(key), Ellipsis)) for key, value in left.items())
    if kind is Extend:
        return same(left.items, right.items)
    if kind is Merge:
        return same(left.entries, right.entries)
    if kind is Tagged:
        return left.tag == right.tag and same(left.value, right.value)
    return _spelling(left) == _spelling(right)


def _spelling(value: Any) -> str | bytes:
    return value if type(value) is str else flatten(Freezer().freeze(value))
