"""Mixed precision, gradient scaling, clipping and optimizers, against the allocator."""

import functools
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from tests import models
from tests.meter import Job, Run, allocator_peak, assert_holds, seed, state_of, train


def autocast(dtype):
    return torch.autocast("cpu", dtype) if dtype else nullcontext()


def train_scaled_and_clipped(job, dtype, make_optimizer):
    """The scale starts too high, so in float16 the first updates are skipped."""
    scales = []

    def loop():
        seed(1)
        optimizer = make_optimizer(job.model.parameters())
        scaler = torch.amp.GradScaler("cpu", 2.0**34, backoff_factor=2.0**-12)
        for _ in range(4):
            with autocast(dtype):
                output = job.forward()
                loss = job.loss_fn(output)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(job.model.parameters(), 0.01)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())

    peak = job.resident_bytes() + allocator_peak(loop)
    return Run(peak, {"scales": scales, **state_of(job.model)})


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [None, torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_a_scaler_and_clipping(dtype):
    job = models.mlp()
    with autocast(dtype):
        plan = job.plan("min")
    plan.apply(job.model)
    run, plain = (
        train_scaled_and_clipped(j, dtype, torch.optim.AdamW) for j in (job, models.mlp())
    )
    assert_holds(plan, run, plain)
    scales = run.results["scales"]
    assert scales[-1] == scales[-2] and (scales[0] < 2**34) == (dtype is torch.float16)


def heavy(dtype=torch.float32, rows=8):
    """Its weights, and so their copies and their optimizer, set the peak."""
    seed(0)
    layers = (
        nn.Linear(40, 700),
        nn.GELU(),
        nn.Linear(700, 300),
        nn.LayerNorm(300),
        nn.Linear(300, 200),
    )
    return Job(nn.Sequential(*layers).to(dtype), torch.randn(rows, 40, dtype=dtype))


def test_autocasts_copies_of_the_weights_count():
    job, weights = heavy(rows=400), heavy().resident_bytes()
    with autocast(torch.bfloat16):
        plan = job.plan("min", optimizer="sgd")
        with_copies = allocator_peak(heavy().forward)
    plan.apply(job.model)
    runs = (train(j, torch.optim.SGD, autocast=torch.bfloat16) for j in (job, heavy(rows=400)))
    assert_holds(plan, *runs)
    assert with_copies > 0.45 * weights


def test_pure_bfloat16():
    def build():
        job = models.llama()
        job.model.bfloat16()
        return job

    job = build()
    plan = job.plan("60%")
    plan.apply(job.model)
    assert_holds(plan, train(job), train(build()))


OPTIMIZERS = {
    "adafactor": torch.optim.Adafactor,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd_momentum": functools.partial(torch.optim.SGD, momentum=0.9),
    "sgd": torch.optim.SGD,
}


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("by_name", [True, False], ids=["name", "instance"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_with_clipping(name, by_name, dtype):
    def clipping(parameters):
        optimizer = OPTIMIZERS[name](parameters)
        optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(parameters, 0.1) and None
        )
        return optimizer

    job = heavy(dtype)
    plan = job.plan("min", optimizer=name if by_name else OPTIMIZERS[name](job.model.parameters()))
    plan.apply(job.model)
    assert_holds(plan, train(job, clipping), train(heavy(dtype), clipping))
