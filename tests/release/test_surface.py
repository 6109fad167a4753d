"""Nothing that was offered goes away, and nothing is offered by accident."""

import pytest

from tests.release.surface import AREAS, offered, promised


@pytest.mark.parametrize("area", AREAS)
def test_the_public_interface_is_the_promised_one(area):
    if area.endswith("crewai"):
        pytest.importorskip("crewai", reason="CrewAI has an environment of its own: make test-crewai")
    now, before = offered(area), promised(area)
    assert before
    # A required argument may become optional.
    relaxed = {line.replace("?", "") for line in now}
    assert sorted(before - now - relaxed) == [], "programs that use these would break"
    assert sorted(now - before) == [], "this is offered for good: add it with python -m tests.release.surface"
