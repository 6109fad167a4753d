"""`python -m tests.simulation --seeds 10000`, or `--first N --seeds 1` to replay a failure."""

import argparse
import gc
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from tests.simulation.scenarios import SCENARIOS, simulate


def attempt(seed, scenario=None):
    try:
        return simulate(seed, scenario)[0], None
    except Exception:
        return Counter(), f"Seed {seed} failed:\n{traceback.format_exc(limit=-6)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--scenario", choices=SCENARIOS, help="by default each seed picks one")
    parser.add_argument("--jobs", type=int, help="processes; by default one a core")
    args = parser.parse_args()
    seeds, total, failures = range(args.first, args.first + args.seeds), Counter(), 0
    gc.freeze()  # The libraries that are loaded by now would be walked again and again.
    with ProcessPoolExecutor(args.jobs) as pool:
        for counts, failure in pool.map(attempt, seeds, [args.scenario] * len(seeds), chunksize=10):
            total += counts
            if failure:
                failures += 1
                print(failure, flush=True)
    print(", ".join(f"{count:,} {name}" for name, count in sorted(total.items())))
    print(f"{len(seeds) - failures} passed, {failures} failed")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
