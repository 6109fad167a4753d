"""The other end of `call`, for a framework that lives in another environment."""

import json
import sys

from benchmarks.frameworks import call

print("\n" + json.dumps(call(sys.argv[1], *json.loads(sys.argv[2]))))
