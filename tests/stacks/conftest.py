import sys

import pytest

from .ranks import Ranks


@pytest.fixture(scope="session")
def on_two_ranks(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs Linux's scheduler")
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()
