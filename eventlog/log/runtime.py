"""Clocks, sleeping and threads, in one place so that a simulation can replace them."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

Stamp = tuple[float, float]

_POOL_SIZES = {"requests": 96, "upkeep": 4, "async": 128}
_pools: dict[str, ThreadPoolExecutor] = {}
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)


def _pool(name: str) -> ThreadPoolExecutor:
    return _pools.get(name) or _pools.setdefault(name, ThreadPoolExecutor(_POOL_SIZES[name], f"eventlog-{name}"))


def _submit(pool: str, call: Callable[[], T]) -> Future[T]:
    try:
        return _pool(pool).submit(call)
    except RuntimeError:  # The interpreter is exiting and starts no more threads.
        future: Future[T] = Future()
        future.set_result(call())
        return future


async def off_loop(call: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Run a blocking call without blocking the event loop, or using up its default executor."""
    import asyncio
    import contextvars

    bound = partial(contextvars.copy_context().run, partial(call, *args, **kwargs))
    return await asyncio.get_running_loop().run_in_executor(_pool("async"), bound)


class Runtime:
    def stamp(self) -> Stamp:
        return time.monotonic(), time.time()

    def age_s(self, stamp: Stamp) -> float:
        """The longer of two clocks: the monotonic one stops while a machine sleeps, and the other can be set back."""
        return max(time.monotonic() - stamp[0], time.time() - stamp[1])

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def random_bytes(self, count: int) -> bytes:
        return os.urandom(count)

    def parallel(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """The calls must not use `parallel` themselves: they would wait for their own pool."""
        futures = [_submit("requests", call) for call in calls[1:]]
        return [call() for call in calls[:1]] + [future.result() for future in futures]

    def background(self, call: Callable[[], None]) -> Future[None]:
        return _submit("upkeep", call)
