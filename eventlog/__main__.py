"""`python -m eventlog` is the `eventlog` command."""

import sys

from eventlog.cli import main

if __name__ == "__main__":
    sys.exit(main())
