"""Real processes, killed and starved on real stores. `make torture` runs them at full size."""
