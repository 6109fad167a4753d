"""Kills an example's first process midway, resumes in a new one, and checks that no work was repeated.

Each example takes one optional argument: an empty folder or `s3://` prefix to keep its log in.
"""

import asyncio
import inspect
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from pathlib import Path

_NOTES = "CRASH_TEST_NOTES"
_FIRST, _SECOND = "first process", "second process"
_KILLED = "(killed)"
_TIMEOUT_S = 240


def did(work):
    """Note a piece of work in a file outside the log."""
    print(f"{multiprocessing.current_process().name}: {work}", flush=True)
    with open(os.environ[_NOTES], "a", encoding="utf-8") as notes:
        notes.write(work + "\n")


def crash():
    """Kill the first process here, with no chance to clean up. The second process carries on."""
    if multiprocessing.current_process().name == _FIRST:
        did(_KILLED)
        os.kill(os.getpid(), getattr(signal, "SIGKILL", signal.SIGTERM))
        threading.Event().wait()


def kill_and_resume(start, resume, *, before, after):
    """Run `start(store)` until it crashes, then `resume(store)`. They must do exactly the work listed, in order."""
    with tempfile.TemporaryDirectory() as scratch:
        store = sys.argv[1] if len(sys.argv) > 1 else os.path.join(scratch, "store")
        notes = Path(scratch, "notes")
        notes.touch()
        os.environ[_NOTES] = str(notes)
        # Forking saves importing the framework again. The process that resumes is always a new interpreter.
        can_fork = sys.platform == "linux" and threading.active_count() == 1
        _run(_FIRST, "fork" if can_fork else "spawn", start, store)
        if _KILLED not in notes.read_text(encoding="utf-8").splitlines():
            sys.exit("The first process ended before it was killed.")
        if exit_code := _run(_SECOND, "spawn", resume, store):
            sys.exit(f"The second process failed with exit code {exit_code}.")
        done, expected = notes.read_text(encoding="utf-8").splitlines(), [*before, _KILLED, *after]
        if done != expected:
            sys.exit(f"Expected {expected}, but the work done was {done}.")
    print("Resumed in a new process; no finished work was repeated.")


def _run(name, method, function, store):
    process = multiprocessing.get_context(method).Process(name=name, target=_call, args=(function, store))
    process.start()
    process.join(_TIMEOUT_S)
    if process.is_alive():
        process.kill()
        sys.exit(f"The {name} did not end within {_TIMEOUT_S} s.")
    return process.exitcode


def _call(function, store):
    result = function(store)
    if inspect.iscoroutine(result):
        asyncio.run(result)
