"""Each module measures some targets against a peer in the same run: `python -m benchmarks.NAME`."""
