"""The trials at a small size."""

import pytest

from tests.support.services import require_service
from tests.torture.trials import TRIALS


@pytest.mark.parametrize(("trial", "store", "size"), [row[:3] for row in TRIALS if row[2]])
def test_nothing_acknowledged_is_lost_or_repeated(trial, store, size, tmp_path):
    if store == "minio":
        require_service("minio")
    try:
        assert trial(store, tmp_path, size)["acknowledged"] > 0
    except PermissionError as error:
        if "mount" not in str(error):
            raise
        pytest.skip(str(error))
