"""Clocks, sleeping and threads, in one place so that a simulation can replace them."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import ParamSpec, TypeVar

T = TypeVar("T")
P = ParamSpec("P")

Stamp = tuple[float, float]

_POOL_SIZES = {"requests": 96, "upkeep": 4, "threads": 16, "async": 128}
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

    def fan_out(self, calls: Sequence[Callable[[], T]]) -> list[T]:
        """For calls that each read a thread, and so use `parallel` themselves."""
        return [future.result() for future in [_submit("threads", call) for call in calls]]

    def wait(self, event: threading.Event, seconds: float) -> bool:
        """Sleep until `event` is set, at most that long."""
        return event.wait(seconds)

    def spawn(self, call: Callable[[], None], name: str) -> None:
        """Run a call of any length on a thread of its own, which does not keep the process alive."""
        threading.Thread(target=call, name=f"eventlog-{name}", daemon=True).start()

    def every(self, seconds: float, tick: Callable[[], bool]) -> Callable[[], None]:
        """Call `tick` in the background until it returns False, or the returned function is called."""
        stopped = threading.Event()

        def repeat() -> None:
            while not self.wait(stopped, seconds) and tick():
                pass

        self.spawn(repeat, "timer")
        return stopped.set

    def background(self, call: Callable[[], None]) -> Future[None]:
        return _submit("upkeep", call)
