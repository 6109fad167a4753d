"""The operating system's part in a folder store: flushing, locking and its error codes."""

from __future__ import annotations

import errno
import os
import sys
import threading

from eventlog.errors import StoreError

BINARY = getattr(os, "O_BINARY", 0)
CAN_LOCK = sys.platform != "win32"
_UNSUPPORTED = (errno.EINVAL, errno.ENOTSUP, errno.ENOTTY)

if sys.platform != "win32":
    import fcntl


def sync(fd: int) -> None:
    """Flush to the medium. On macOS a plain fsync stops at the drive's cache."""
    if sys.platform == "darwin":
        try:
            fcntl.fcntl(fd, fcntl.F_FULLFSYNC)
            return
        except OSError as error:
            if error.errno not in _UNSUPPORTED:
                raise
    os.fsync(fd)


def sync_directory(path: str) -> None:
    """Make the names in a directory durable, where the system has a way to."""
    if sys.platform == "win32":
        return
    fd = os.open(path, os.O_RDONLY)
    try:
        sync(fd)
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
    finally:
        os.close(fd)


# A flock belongs to the open file, which a forked child shares. The child closes its copies, or it would
# keep the lock of a parent that dies. `_opening` keeps a fork from falling between an open and its entry here.
_lock_fds: set[int] = set()
_opening = threading.RLock()


def _drop_inherited_locks() -> None:
    global _opening
    _opening = threading.RLock()
    while _lock_fds:
        os.close(_lock_fds.pop())


if sys.platform != "win32":
    os.register_at_fork(
        before=lambda: _opening.acquire(),
        after_in_parent=lambda: _opening.release(),
        after_in_child=_drop_inherited_locks,
    )


class DirectoryLock:
    """A flock on the directory itself, so it needs no write permission and leaves no file.

    Each use opens the directory anew, which makes threads exclude each other as processes do.
    """

    __slots__ = ("_exclusive", "_fd", "_path")

    def __init__(self, path: str, *, exclusive: bool) -> None:
        self._path, self._exclusive = path, exclusive

    def __enter__(self) -> None:
        if sys.platform == "win32":
            return
        with _opening:
            self._fd = os.open(self._path, os.O_RDONLY | os.O_DIRECTORY)
            _lock_fds.add(self._fd)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX if self._exclusive else fcntl.LOCK_SH)
        except BaseException:
            self._close()
            raise

    def __exit__(self, *_: object) -> None:
        if sys.platform == "win32":
            return
        try:
            # Closing is not enough while a child that is about to exec still has a copy.
            fcntl.flock(self._fd, fcntl.LOCK_UN)
        finally:
            self._close()

    def _close(self) -> None:
        _lock_fds.discard(self._fd)
        os.close(self._fd)


def refusal(error: OSError, action: str, root: str) -> StoreError:
    """Say in plain words why `action` (such as "write a/b") failed."""
    if error.errno == errno.ENOSPC:
        cause = "the disk is full"
    elif error.errno == errno.EDQUOT:
        cause = "the disk quota is used up"
    elif error.errno == errno.EROFS:
        cause = "the file system is read-only"
    elif error.errno in (errno.EACCES, errno.EPERM):
        cause = "permission denied"
    elif error.errno in (errno.ENOTDIR, errno.EEXIST):
        path = str(error.filename or root)
        while not os.path.lexists(path) and path != os.path.dirname(path):
            path = os.path.dirname(path)
        cause = f"{path} is a file, not a folder"
    else:
        cause = error.strerror or str(error)
    return StoreError(f"Cannot {action} in {root}: {cause}.")
