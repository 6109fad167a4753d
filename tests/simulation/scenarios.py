"""Which story a seed tells."""

from tests.simulation import threads
from tests.simulation.world import World

SCENARIOS = {"threads": threads.scenario, "zombies": threads.zombies}


def simulate(seed, scenario=None):
    """Returns counts of what happened, and a checksum of the order in which it did."""
    world = World(seed)
    return world.run(SCENARIOS[scenario or "threads"]), world.server.trace
