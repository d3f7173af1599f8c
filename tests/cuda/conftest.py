import gc

import pytest
import torch

from tests.cuda.rig import IS_STAND_IN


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


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Some tests fill the card. Each process has its own stand-in, but all share a real one."""
    return 2 if IS_STAND_IN else 0


def pytest_collection_modifyitems(items):
    """The GPU check takes as long as all the rest, so it starts first."""
    items.sort(key=lambda item: item.name != "test_the_gpu_check_runs_to_its_end")


@pytest.fixture(autouse=True)
def _small_heap():
    """Not here: a peak on the card would count what a frozen object still holds."""
