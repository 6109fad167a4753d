"""The event loop that a worker's async workflows share."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Awaitable
from typing import Any


class EventLoop:
    """The caller's loop, or one of its own that starts on first use. Async clients tend to belong to one loop."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self._loop = loop
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()
        self._closing = asyncio.Event()

    def finish(self, awaitable: Awaitable[Any]) -> Any:
        """From another thread than the loop's."""

        async def caught() -> tuple[Any, BaseException | None]:
            try:
                return await awaitable, None
            except BaseException as error:  # A SystemExit would stop the loop under the other runs.
                return None, error

        result, error = asyncio.run_coroutine_threadsafe(caught(), self._started()).result()
        if error is not None:
            raise error
        return result

    def _started(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = self._loop = asyncio.new_event_loop()

                def serve() -> None:
                    with asyncio.Runner(loop_factory=lambda: loop) as runner:
                        runner.run(self._closing.wait())

                self._thread = threading.Thread(target=serve, name="eventlog-loop", daemon=True)
                self._thread.start()
            return self._loop

    def close(self) -> None:
        if self._thread is not None and self._loop is not None:
            self._loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()
