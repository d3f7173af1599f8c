import gc
import os
import sys
from pathlib import Path
from unittest import mock

import pytest

from tests.exhaustive import EXHAUSTIVE
from tests.ranks import Ranks

os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# Inductor otherwise spends most of its time on probing for vector units, and on their headers.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")
os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

import torch

from passes.runtime.tape import Tape
from planner.cli import main
from planner.options import Options

torch.set_num_threads(1)


@pytest.fixture(autouse=True, scope="module")
def _short_searches(request):
    """Most tests are about what a plan does, and a longer search would only make it faster."""
    if request.node.get_closest_marker("full_search"):
        yield
        return
    with mock.patch.dict(Options.__init__.__kwdefaults__, time_limit=0.3):
        yield


@pytest.fixture(autouse=True)
def _small_heap():
    """Planning walks the collector's objects, of which imports and earlier tests leave millions."""
    gc.collect()
    gc.freeze()


MODEL = """\
from tests.meter import mean_square as loss_fn
from tests.models import mlp

job = mlp()
model, sample_input = job.model, job.batch
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command line in a scratch folder, on a model file with the given source."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, source=MODEL):
        Path("model.py").write_text(source)
        status = main(arguments)
        return status, "".join(capsys.readouterr())

    yield run
    sys.modules.pop("_planned_model", None)  # Its tensors would count in later tests' peaks.


@pytest.fixture
def fresh_accelerate():
    """It keeps its precision in the process and in the environment."""
    state = pytest.importorskip("accelerate").state
    with mock.patch.dict(os.environ):
        yield
    state.AcceleratorState._reset_state(reset_partial_state=True)
    state.GradientState._reset_state()


def pytest_addoption(parser):
    parser.addoption("--exhaustive", action="store_true", help="also run tests/exhaustive.py's")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Starting the two ranks takes long, so one worker runs all tests that need them."""
    if not config.getoption("exhaustive"):
        left_out = [item for item in items if any(name in item.nodeid for name in EXHAUSTIVE)]
        config.hook.pytest_deselected(items=left_out)
        items[:] = [item for item in items if item not in left_out]
    for item in (item for item in items if "on_two_ranks" in item.fixturenames):
        item.add_marker(pytest.mark.xdist_group("ranks"))


@pytest.fixture(scope="session")
def on_two_ranks(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("needs Linux's scheduler")
    ranks = Ranks(tmp_path_factory)
    yield ranks
    ranks.stop()


@pytest.fixture
def adopted(monkeypatch):
    """Each node that is dropped from an autograd graph. Without any, such a test shows nothing."""
    nodes, adopt, adopt_packed = [], Tape.adopt, Tape.adopt_packed

    def noting(tape, *args):
        node = adopt(tape, *args)
        nodes.extend([args[4]] * (node is not None))
        return node

    def noting_masks(tape, saved, name, choice):
        node = adopt_packed(tape, saved, name, choice)
        nodes.extend([name] * (node is not None))
        return node

    monkeypatch.setattr(Tape, "adopt", noting)
    monkeypatch.setattr(Tape, "adopt_packed", noting_masks)
    return nodes


@pytest.fixture
def quick_to_plan(monkeypatch):
    """One call that wastes any time then pays for a closer plan, where a real run takes dozens."""
    monkeypatch.setattr("planner.adaptive.costs._PER_PLANNED_OP", 1e-6)
