"""Each operation is written once, as a generator that yields the calls into user code. Here they are performed."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Generator
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from eventlog.errors import InvalidInputError
from eventlog.log.runtime import off_loop
from eventlog.runs.identity import Namer
from eventlog.runs.session import Blocked, Session

T = TypeVar("T")

_QUIET_S = 0.01
_QUIET_ROUNDS = 3


class Call(NamedTuple):
    """A call into user code on behalf of the operation `id`. The script gets its result, or its `Exception`."""

    id: str
    function: Callable[[], Any]
    is_async: bool = False


Script = Generator[Call, Any, T]

inside: ContextVar[tuple[Session, Namer] | None] = ContextVar("eventlog_inside", default=None)
"""The operation whose user code is running, which names the operations that it makes in turn."""


def call(id: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Call:
    return Call(id, lambda: function(*args, **kwargs), inspect.iscoroutinefunction(function))


async def awaited(awaitable: Awaitable[T]) -> T:
    return await awaitable


def _advance(script: Script[T], result: Any, error: Exception | None) -> tuple[Call | None, Any]:
    try:
        return script.send(result) if error is None else script.throw(error), None
    except StopIteration as stop:
        return None, stop.value


def _call_now(pending: Call, finish: Callable[[Awaitable[Any]], Any] | None) -> Any:
    result = pending.function()
    if not inspect.isawaitable(result):
        return result
    if asyncio._get_running_loop() is not None:
        getattr(result, "close", bool)()
        raise InvalidInputError(f"{pending.id!r} calls an async function: use `await run.astep` or `run.aeffect`.")
    return asyncio.run(awaited(result)) if finish is None else finish(result)


def run_script(session: Session, script: Script[T], finish: Callable[[Awaitable[Any]], Any] | None = None) -> T:
    """`finish` runs an awaitable to its end. Raises `Blocked`."""
    result: Any = None
    error: Exception | None = None
    while True:
        pending, value = _advance(script, result, error)
        if pending is None:
            return value  # type: ignore[no-any-return]
        token = inside.set((session, Namer(f"{pending.id}/")))
        try:
            result, error = _call_now(pending, finish), None
        except Exception as raised:
            result, error = None, raised
        finally:
            inside.reset(token)
        if session.halted and _halted_inside(session, pending):
            raise Blocked


def _halted_inside(session: Session, pending: Call) -> bool:
    """A step that swallowed the halt of a call inside it has no true result."""
    return any(prefix.startswith(f"{pending.id}/") for prefix in list(session.halted_under))


def perform(session: Session, namer: Namer, script: Script[T]) -> T:
    session.count(1)
    try:
        return run_script(session, script)
    except Blocked as blocked:
        _register(session, blocked)
    finally:
        session.count(-1)
    if _others_may_go_on(session, namer) and asyncio._get_running_loop() is None:
        quiet = 0
        while quiet < _QUIET_ROUNDS and not session.halted:
            session.runtime.sleep(_QUIET_S)
            quiet = 0 if session.active else quiet + 1
    raise session.halt(namer.prefix)


async def aperform(session: Session, namer: Namer, script: Script[T], *, to_the_end: bool = False) -> T:
    """With `to_the_end`, cancelling the caller does not stop the operation, so its outcome is still recorded."""
    session.count(1)
    try:
        if not to_the_end:
            return await _arun_script(session, script)
        task = asyncio.ensure_future(_arun_script(session, script))
        session.count(1)
        session.tasks.add(task)
        task.add_done_callback(lambda done: _forget(session, done))
        return await asyncio.shield(task)
    except Blocked as raised:
        blocked = raised
        _register(session, blocked)
    finally:
        session.count(-1)
    # Raising at once would make a task group cancel its other branches, so they first get as far as they can.
    try:
        quiet = 0
        while inside.get() is None and quiet < _QUIET_ROUNDS and not session.halted:
            await asyncio.sleep(_QUIET_S if session.active or namer.in_parallel else 0)
            quiet = 0 if session.active else quiet + 1
    except asyncio.CancelledError:
        if not session.halted and blocked.wait:
            with suppress(ValueError):
                session.waits.remove(blocked.wait)
        raise
    raise session.halt(namer.prefix)


def _forget(session: Session, task: asyncio.Future[Any]) -> None:
    session.tasks.discard(task)
    session.count(-1)
    if not task.cancelled():
        task.exception()


async def _arun_script(session: Session, script: Script[T]) -> T:
    result: Any = None
    error: Exception | None = None
    while True:
        pending, value = await off_loop(_advance, script, result, error)
        if pending is None:
            return value  # type: ignore[no-any-return]
        token = inside.set((session, Namer(f"{pending.id}/")))
        try:
            result, error = pending.function() if pending.is_async else await off_loop(pending.function), None
            if inspect.isawaitable(result):
                result = await result
        except Exception as raised:
            result, error = None, raised
        finally:
            inside.reset(token)
        if session.halted and _halted_inside(session, pending):
            raise Blocked


def _register(session: Session, blocked: Blocked) -> None:
    if blocked.wait is not None:
        session.waits.append(blocked.wait)
    elif session.halted and session.wrote:
        session.cut_short = True  # A branch that came too late. A replay brings it here sooner.


def _others_may_go_on(session: Session, namer: Namer) -> bool:
    return inside.get() is None and (namer.in_parallel or session.active > 0)
