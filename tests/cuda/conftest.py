import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def empty_card():
    gc.collect()
    torch.cuda.empty_cache()
    torch.manual_seed(0)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def pytest_collection_modifyitems(items):
    """The GPU check takes as long as all the rest, so it starts first."""
    items.sort(key=lambda item: item.name != "test_the_gpu_check_runs_to_its_end")


@pytest.fixture(autouse=True)
def _small_heap():
    """Not here: a peak on the card would count what a frozen object still holds."""
