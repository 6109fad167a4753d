"""`python -m tests.torture [TRIAL or STORE...]` runs the trials at full size."""

import sys
import tempfile

from tests.support.environment import go_offline
from tests.torture.trials import TRIALS

if __name__ == "__main__":
    go_offline()
    for trial, store, _, size in TRIALS:
        if set(sys.argv[1:]) <= {trial.__name__, store}:
            with tempfile.TemporaryDirectory() as scratch:
                counts = trial(store, scratch, size)
            print(f"{trial.__name__}, {store}: " + ", ".join(f"{n:,} {name}" for name, n in counts.items()), flush=True)
