"""A real PostgreSQL on loopback."""

import os
import shutil
import signal
import subprocess
import tempfile
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

from tests.support.services import START_TIMEOUT_S, find_service, free_port

_NOBODY = 65534


@contextmanager
def run_postgres():
    """Yields the server's URL. It keeps PostgreSQL's defaults, so every commit is synced."""
    import psycopg

    initdb = find_service("initdb")
    if initdb is None:
        raise FileNotFoundError("PostgreSQL is not installed; `make services` installs it")
    programs, port = Path(initdb).resolve().parent, free_port()
    url = f"postgresql://tester@127.0.0.1:{port}/postgres"
    with tempfile.TemporaryDirectory(prefix="eventlog-postgres-") as folder, tempfile.TemporaryFile() as output:
        settings = {"cwd": folder, "stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        if os.geteuid() == 0:  # PostgreSQL refuses to run as root.
            os.chown(folder, _NOBODY, _NOBODY)
            settings |= {"user": _NOBODY, "group": _NOBODY, "extra_groups": []}
            programs = _reachable_by_all(programs, Path(folder))
        create = [programs / "initdb", "-D", "data", "-U", "tester", "-A", "trust", "-E", "UTF8", "--no-locale", "-N"]
        subprocess.run(create, check=False, **settings)
        serve = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", ""]
        server = subprocess.Popen(serve, **settings)
        try:
            deadline = time.monotonic() + START_TIMEOUT_S
            while True:
                try:
                    psycopg.connect(url).close()
                    break
                except psycopg.OperationalError:
                    if server.poll() is not None or time.monotonic() > deadline:
                        output.seek(0)
                        raise RuntimeError(f"PostgreSQL did not start:\n{output.read().decode()[-2000:]}") from None
                    time.sleep(0.05)
            yield url
        finally:
            server.send_signal(signal.SIGQUIT)
            server.wait()


def _reachable_by_all(programs, folder):
    """An installation under a private directory, such as root's home, is copied out of it."""
    if all(path.stat().st_mode & 0o001 for path in (programs, *programs.parents)):
        return programs
    prefix, copy = programs.parent, folder / "installed"
    shutil.copytree(prefix / "lib", copy / "lib", symlinks=True, ignore=shutil.ignore_patterns("*.a"))
    shutil.copytree(prefix / "share", copy / "share", ignore_dangling_symlinks=True)
    (copy / "bin").mkdir()
    for name in ("initdb", "postgres"):
        shutil.copy(programs / name, copy / "bin")
    return copy / "bin"


def new_database(url):
    """Create an empty database and return its URL."""
    import psycopg

    name = f"test_{uuid.uuid4().hex}"
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute(f"CREATE DATABASE {name}")
    return f"{url.rpartition('/')[0]}/{name}"
