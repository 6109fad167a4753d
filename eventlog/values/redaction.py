"""Which fields and which stretches of text must never be stored."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterable, Iterator

from eventlog.errors import InvalidInputError

MASK = "[REDACTED]"
REDACT_VARIABLE = "EVENTLOG_REDACT"

Rule = str | re.Pattern[str]

_MASKS = re.compile(re.escape(MASK))
_read_json = json.JSONDecoder(strict=False).raw_decode


def rules_from_environment() -> list[Rule]:
    """Names with commas between them, or a JSON list, in which a pattern stands between slashes."""
    text = os.environ.get(REDACT_VARIABLE, "").strip()
    try:
        if not text.startswith("["):
            if any(mark in text for mark in "/\"'"):
                raise ValueError("only names can be given without a list")
            return [name.strip() for name in text.split(",") if name.strip()]
        return [re.compile(rule[1:-1]) if re.fullmatch("/.+/", rule, re.DOTALL) else rule for rule in json.loads(text)]
    except (ValueError, TypeError, re.error) as error:
        raise InvalidInputError(
            f'{REDACT_VARIABLE} cannot be read ({error}). Write password,ssn or ["password", "/sk-[a-z0-9]+/"].'
        ) from None


class Redaction:
    """A string names a field, in any letter case. A compiled pattern is looked for in all text."""

    def __init__(self, rules: Rule | Iterable[Rule]) -> None:
        listed = list(rules) if isinstance(rules, Iterable) and not isinstance(rules, str | dict) else [rules]
        names = [rule for rule in listed if isinstance(rule, str) and rule]
        self._patterns = [rule for rule in listed if isinstance(rule, re.Pattern) and isinstance(rule.pattern, str)]
        if len(names) + len(self._patterns) < len(listed):
            raise InvalidInputError(
                f"redact takes a list of field names and patterns from re.compile, not {rules!r:.80}."
            )
        for name in names:
            if re.search(r"\\[dwsb]|\[.+-.+\]|\.[*+]", name):  # As a name it would match nothing, and say nothing.
                raise InvalidInputError(f"redact takes {name!r} as a field's name. For a pattern, use re.compile.")
        self._names = frozenset(name.casefold() for name in names)
        # Models send a tool's arguments as JSON inside a string.
        spellings = {re.escape(json.dumps(name, ensure_ascii=escaped)) for name in names for escaped in (False, True)}
        self._json_field = re.compile(rf"(?:{'|'.join(sorted(spellings))})\s*:\s*", re.IGNORECASE) if names else None

    def __bool__(self) -> bool:
        return bool(self._names or self._patterns)

    def hides(self, field: object) -> bool:
        """A scope before a colon, as in ADK's `user:password`, does not make it another field."""
        if not isinstance(field, str):
            return False
        name = field.casefold()
        return name in self._names or name.rpartition(":")[2] in self._names

    def text(self, text: str) -> str:
        parts, position = list[str](), 0
        for start, stop, mask in self._spans(text):
            parts += (text[position:start], mask)
            position = stop
        return "".join(parts) + text[position:] if parts else text

    def binary(self, data: bytes) -> bytes:
        """Keeps the length, because the bytes may be in a format that counts them."""
        text = data.decode("utf-8", "surrogateescape")
        parts, position = list[str](), 0
        for start, stop, mask in self._spans(text):
            size = len(text[start:stop].encode("utf-8", "surrogateescape"))
            quoted = f'"{"*" * (size - 2)}"' if size > 1 else "0"
            parts += (text[position:start], "*" * size if mask == MASK else quoted)
            position = stop
        return ("".join(parts) + text[position:]).encode("utf-8", "surrogateescape") if parts else data

    def _spans(self, text: str) -> list[tuple[int, int, str]]:
        """All rules look at the original, since one's mask could break another's match and leave its rest."""
        found = [(*match.span(), MASK) for pattern in self._patterns for match in pattern.finditer(text) if match[0]]
        found += self._json_values(text)
        if found and MASK in text:  # What was read back and is stored again stays as it is.
            masked = {index for match in _MASKS.finditer(text) for index in range(*match.span())}
            found = [span for span in found if not masked.issuperset(range(span[0], span[1]))]
        spans: list[tuple[int, int, str]] = []
        for start, stop, mask in sorted(found, key=lambda span: (span[0], -span[1])):
            if spans and start < spans[-1][1]:
                spans[-1] = (spans[-1][0], max(stop, spans[-1][1]), spans[-1][2])
            else:
                spans.append((start, stop, mask))
        return spans

    def _json_values(self, text: str) -> Iterator[tuple[int, int, str]]:
        stop = 0
        for match in self._json_field.finditer(text) if self._json_field and '"' in text else ():
            if (start := match.end()) < stop:
                continue
            try:
                value, stop = _read_json(text, start)
            except (ValueError, RecursionError):
                # A value that was cut short runs to the end. Anything else is not JSON, and loses its line.
                line_end = -1 if text[start : start + 1] in '"[{' else text.find("\n", start)
                value, stop = "", line_end if line_end >= 0 else len(text)
            if value is not None and stop > start:
                yield start, stop, f'"{MASK}"'
