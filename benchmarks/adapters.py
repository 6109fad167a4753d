"""Bytes stored at N and 4N steps by each adapter, after compaction, beside the framework's own store.

python -m benchmarks.adapters [--steps N] [FRAMEWORK ...]
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.frameworks import DISTRIBUTIONS, call, interpreter
from eventlog import EventLog
from tests.support.environment import go_offline

ADAPTERS = [framework for framework in DISTRIBUTIONS if framework != "langgraph"]
GROWTH_TARGET = 5
STEPS = dict.fromkeys(DISTRIBUTIONS, 25) | {"crewai": 8}  # CrewAI's own store would take gigabytes at 100.


def folder_bytes(folder):
    return sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())


def measure(framework, steps, scratch, function="run"):
    """Bytes at `steps` and at four times as many. Ours are the whole store: the log and its audit table."""
    folders = {count: Path(scratch, f"{framework}-{function}-{count}") for count in (steps, 4 * steps)}
    for folder in folders.values():
        folder.mkdir()
    call(framework, *[(function, str(folder), count) for count, folder in folders.items()])
    if function == "run":
        for folder in folders.values():
            with EventLog(folder) as log:
                log.compact()
    return [folder_bytes(folder) for folder in folders.values()]


def _cells(small_bytes, large_bytes):
    return f"{small_bytes / 1000:,.0f} kB | {large_bytes / 1000:,.0f} kB | {large_bytes / small_bytes:.1f}x"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("frameworks", nargs="*", default=ADAPTERS)
    parser.add_argument("--steps", type=int)
    arguments = parser.parse_args()
    go_offline()
    missed, sizes = False, "N steps | 4N steps | Growth"
    print(f"| Adapter | N | {sizes} (target: {GROWTH_TARGET}x or less) | Its own store | {sizes} |\n{'|---' * 9}|")
    for framework in arguments.frameworks:
        if framework not in DISTRIBUTIONS:
            parser.error(f"choose from {', '.join(ADAPTERS)}")
        if interpreter(framework) is None:
            print(f"| `{framework}` | not installed |")
            continue
        steps = arguments.steps or STEPS[framework]
        with tempfile.TemporaryDirectory() as scratch:
            ours = measure(framework, steps, scratch)
            (own_store,) = call(framework, ("OWN_STORE",))
            own = _cells(*measure(framework, steps, scratch, "run_own")) if own_store else "| |"
        print(f"| `{framework}` | {steps} | {_cells(*ours)} | {own_store or 'none'} | {own} |", flush=True)
        missed |= ours[1] > GROWTH_TARGET * ours[0]
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
