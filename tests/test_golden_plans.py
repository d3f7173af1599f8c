"""The plans of some varied steps, pinned to the byte, so that a refactoring is checked in seconds.

After a change that is meant to move them, run `python -m tests.test_golden_plans`, and review
the difference.
"""

import tempfile
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch

from planner import Plan, analyze
from tests import models
from tests.passes.actions.test_module_checkpoint import raw, stack

pytestmark = pytest.mark.full_search

GOLDEN = Path(__file__).with_name("golden")
ON_DISK = {"offload_dir": tempfile.gettempdir()}


def on_meta(job):
    """No kernel is run to measure it then, so the plan is the same on every processor."""
    job.model.to("meta")
    return job


def llama(dtype=torch.float32, **sizes):
    job = models.llama(**{"layers": 2, "use_cache": False} | sizes)
    job.model.to(dtype)
    return on_meta(job)


STEPS = {
    "masks-as-bits": (lambda: on_meta(models.mlp()), "50%", {}),
    "least-peak": (lambda: on_meta(models.flat()), "min", {}),
    "offload-to-disk": (lambda: on_meta(models.flat()), "50%", {"recompute": False, **ON_DISK}),
    "pinned": (
        lambda: on_meta(models.mlp()),
        "70%",
        {"pin": {"0": "keep", "1": "offload", "2.1": "checkpoint"}, **ON_DISK},
    ),
    "in-place-convnet": (lambda: on_meta(models.convnet()), "60%", {"optimizer": "sgd"}),
    "autocast-on-a-gpu": (
        lambda: on_meta(models.encoder()),
        "97%",
        {"hardware": "l4", "time_limit": 1},
    ),
    "reads-values": (models.routed, "50%", {}),
    "sliced-loss": (lambda: llama(vocabulary=4096), "60%", {}),
    "offloaded-logits": (
        lambda: llama(torch.bfloat16, vocabulary=8192),
        "min",
        {"time_limit": 1, **ON_DISK},
    ),
    "overlapped-copies": (
        lambda: on_meta(models.mlp(rows=1 << 20)),
        "60%",
        {"hardware": "rtx4090", "recompute": False, "time_limit": 3},
    ),
    "small-host-budget": (
        lambda: on_meta(models.mlp(rows=1 << 20)),
        "min",
        {"hardware": "h100", "host_budget": "600MB", "time_limit": 3},
    ),
    "offloaded-states": (
        lambda: on_meta(models.wide()),
        "35%",
        {"offload_states": True, **ON_DISK},
    ),
    "states-on-a-gpu": (
        lambda: llama(vocabulary=1 << 16),
        "min",
        {"offload_states": True, "hardware": "a10g", "grad_accumulation": True, "time_limit": 1},
    ),
    "whole-modules": (lambda: on_meta(models.mlp()), "60%", {"regions": "modules"}),
    "opaque-kernels": (lambda: stack(raw), "65%", {}),
    "fsdp": (lambda: on_meta(models.wide()), "60%", {"fsdp": 4}),
    "ddp": (lambda: on_meta(models.wide()), "80%", {"ddp": True, "grad_accumulation": True}),
}


def planned(name):
    build, budget, options = STEPS[name]
    job = build()
    with torch.autocast("cpu", torch.bfloat16) if "autocast" in name else nullcontext():
        analysis = analyze(job.model, job.batch, loss_fn=job.loss_fn, **options)
        return analysis, analysis.plan(budget)


@pytest.mark.skipif(not torch.__version__.startswith("2.13"), reason="they are torch 2.13's ops")
@pytest.mark.parametrize("name", STEPS)
def test_the_plan_is_as_it_was_and_is_priced_the_same_when_loaded(name):
    analysis, plan = planned(name)
    golden = Plan.load(GOLDEN / f"{name}.yaml")
    assert sorted(map(repr, plan.decisions)) == sorted(map(repr, golden.decisions))
    assert plan.model_dump(exclude={"decisions"}) == golden.model_dump(exclude={"decisions"})
    assert analysis.repriced(golden).predicted_peak_bytes == plan.predicted_peak_bytes


if __name__ == "__main__":
    torch.set_num_threads(1)
    for name in STEPS:
        planned(name)[1].save(GOLDEN / f"{name}.yaml")
