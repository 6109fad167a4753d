"""Working on several threads at once, which hides the store's latency."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from eventlog.log.tenant import Tenant

T = TypeVar("T")
R = TypeVar("R")

_AT_ONCE_REMOTE = 16
_AT_ONCE_LOCAL = 3


def each(tenant: Tenant, call: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """Like `map`, a few at a time. The runtime's own pool will not do: these calls use it themselves."""
    at_once = _AT_ONCE_REMOTE if tenant.objects.store.remote else _AT_ONCE_LOCAL
    running: deque[Future[R]] = deque()
    with ThreadPoolExecutor(at_once, "eventlog-each") as pool:
        for item in items:
            running.append(pool.submit(call, item))
            if len(running) > at_once:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
