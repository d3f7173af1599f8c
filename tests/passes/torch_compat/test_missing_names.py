"""A torch that lacks a private name. Each case needs a process of its own."""

import subprocess
import sys

import pytest

from passes import torch_compat
from passes.torch_compat import Missing

PROGRAM = """
import pkgutil, pytest, torch, torch._dynamo
from torch import nn

{removal}

import passes, planner
for module in pkgutil.walk_packages(passes.__path__, "passes."):
    __import__(module.name)
from tests import models
from tests.meter import assert_holds, train

{use}
"""


def run(removal, use):
    program = PROGRAM.format(removal=removal, use=use)
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_this_torch_has_each_name_that_is_looked_up_at_import():
    import planner.api  # noqa: F401

    modules = [m for name, m in sys.modules.items() if name.startswith(torch_compat.__name__)]
    lacking = {v.lacks for m in modules for v in vars(m).values() if isinstance(v, Missing)}
    assert len(modules) > 8 and all("_cuda_" in name for name in lacking)


@pytest.mark.slow
def test_a_missing_name_disables_only_its_own_feature():
    removal = """
del torch._C._dynamo.eval_frame._FrameAction, torch._C._select_conv_backend
del torch.library._scoped_library
"""
    use = """
job = models.mlp(2)
plan = job.plan("70%")
plan.apply(job.model)
assert_holds(plan, train(job), train(models.mlp(2)))
with pytest.raises(planner.PlannerError, match="a convolution .* no torch._C._select_conv_backend"):
    models.convnet().plan("70%")
with pytest.raises(planner.PlannerError, match="not at hand .* no torch.library._scoped_library"):
    models.mlp().plan("auto", hardware="l4")
job = models.mlp()
job.model[0] = torch.compile(job.model[0], backend="eager")
with pytest.raises(planner.PlannerError, match="torch.compile does not work .*_FrameAction"):
    job.plan("70%")
"""
    run(removal, use)


@pytest.mark.slow
def test_without_any_private_name_everything_is_imported_and_planning_says_why_it_fails():
    removal = "pkgutil.resolve_name = lambda path: None"
    use = """
with pytest.raises(planner.PlannerError, match="private interface has changed: it has no torch"):
    models.mlp().plan("70%")
"""
    run(removal, use)
