import pytest

from tests.runs.support import Bank, World


@pytest.fixture
def world():
    return World()


@pytest.fixture
def bank():
    return Bank()
