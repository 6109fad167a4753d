"""A server's clock, as far as the `Date` headers of its replies show it."""

from __future__ import annotations

import time
from email.utils import mktime_tz, parsedate_tz
from functools import lru_cache

_SLACK_S = 0.25  # Servers cache the header for a moment.


@lru_cache(maxsize=8)
def parse_date(header: str) -> float | None:
    parts = parsedate_tz(header.partition("GMT,")[0])  # A proxy may have added a second date.
    return None if parts is None else float(mktime_tz((*parts[:9], parts[9] or 0)))


class ServerClock:
    """The local clock, which is finer than a `Date`, shifted only when a reply proves it wrong."""

    def __init__(self) -> None:
        self._offset_s = 0.0

    def now(self) -> float:
        return time.time() + self._offset_s

    def observe(self, date_s: float, sent_s: float, received_s: float) -> None:
        # The server wrote the date between the two local times, and rounded it down to a second.
        lowest_s, highest_s = date_s - received_s, date_s + 1 - sent_s
        if lowest_s <= self._offset_s <= highest_s:
            return
        local_is_right = lowest_s - _SLACK_S <= 0 <= highest_s + _SLACK_S
        self._offset_s = 0.0 if local_is_right else lowest_s + 0.5
