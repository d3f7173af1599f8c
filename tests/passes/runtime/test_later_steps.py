"""Steps that differ from the sample: over the budget warns, and within it stays quiet."""

import os
import random
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from passes.devices.cpu_shortcuts import TAKING_OUT
from planner import PlanWarning
from tests.meter import Job, allocator_peak, assert_same, mean_square, seed, train
from tests.models import mlp
from tests.passes.actions.test_states import logits_job
from tests.passes.trace.test_real_steps import Scan, custom_write, forward_mode
from tests.rig import data, network, plan_for, run


def outcome(build, budget, change, **options):
    """The share of the budget that the changed step takes, and what it warned of."""
    seed(0)
    plain = train(change(build()))
    seed(0)
    plan = (job := build()).plan(budget, **options)
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always", PlanWarning)
        plan.apply(job.model)
        run = train(change(job))
    assert_same(run.results, plain.results)
    return run.peak / plan.budget_bytes, [str(w.message) for w in seen if w.category is PlanWarning]


def on(*shape):
    return lambda job: replace(job, batch=torch.ones(shape))


def attention():
    layers = (nn.TransformerEncoderLayer(16, 4, 32, batch_first=True) for _ in range(2))
    return Job(nn.Sequential(*layers), torch.randn(8, 48, 16))


def volumes():
    levels = (nn.Sequential(nn.Conv3d(4, 4, 3, padding=1), nn.ReLU()) for _ in range(3))
    return Job(nn.Sequential(*levels), torch.randn(2, 4, 20, 20, 20))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "budget", "shape", "fits"),
    [
        (attention, "70%", (1, 240, 16), False),
        (attention, "70%", (1, 60, 16), True),
        (attention, "300%", (12, 48, 16), True),
        (attention, "120%", (12, 48, 16), False),
        (volumes, "100%", (1, 4, 20, 20, 20), False),
    ],
)
def test_other_shapes_warn_just_if_they_do_not_fit(build, budget, shape, fits):
    used, warned = outcome(build, budget, on(*shape))
    assert (used <= 1, not warned) == (fits, fits)


class Recycling(nn.Module):
    passes = 2

    def __init__(self):
        super().__init__()
        self.trunk = mlp().model

    def forward(self, x):
        state = torch.zeros_like(x)
        for left in reversed(range(self.passes)):
            with torch.set_grad_enabled(not left):
                state = self.trunk((x + state).sin())
        return state


@pytest.mark.parametrize("passes", [1, 4])
def test_passes_under_no_grad_keep_the_plan(passes):
    def change(job):
        job.model.passes = passes
        return job

    used, warned = outcome(lambda: Job(Recycling(), torch.randn(1024, 24)), "50%", change)
    assert used <= 1 and not warned


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_evaluation_gets_the_sliced_loss(context):
    class Evaluating(Job):
        def forward(self):
            with context():
                losses.append(super().forward()["loss"].item())
            return super().forward()

    losses = []
    used, warned = outcome(logits_job, "min", lambda job: Evaluating(**vars(job)))
    assert used <= 1 and not warned and losses[:2] == losses[2:]


def test_apply_warns_of_another_device_than_was_assumed():
    plan = (job := mlp()).plan("100%", hardware="h100")
    with pytest.warns(PlanWarning, match="for cuda, and this model has cpu"):
        plan.apply(job.model)


@pytest.mark.parametrize("planned_steps", [0, 1])
def test_training_past_the_forward_warns(planned_steps):
    (job := mlp()).plan("70%").apply(job.model)
    train(job, steps=planned_steps)
    job.forward = lambda: job.model[3](job.model[0](job.batch))
    with pytest.warns(PlanWarning, match="without a call of its forward"):
        train(job)


class Mixed(nn.Module):
    """A few blocks, each with one ingredient."""

    INGREDIENTS = (
        lambda self, block, x: block(x),
        lambda self, block, x: checkpoint(block, x, use_reentrant=True),
        lambda self, block, x: checkpoint(block, x, use_reentrant=False),
        lambda self, block, x: F.dropout(block(x), 0.2) + torch.randn_like(x),
        lambda self, block, x: block(x + self.recycled(block, x)),
        lambda self, block, x: custom_write(block(x)),
        lambda self, block, x: forward_mode(block(x)),
        lambda self, block, x: block((x @ x.mT).softmax(-1) @ x),
        lambda self, block, x: F.scaled_dot_product_attention(x, x, block(x), dropout_p=0.1),
        lambda self, block, x: block(self.conv(x.mT).mT),
        lambda self, block, x: block(x) if x.shape[1] % 2 else block(block(x).tanh()),
        lambda self, block, x: block(x) * next(self.schedule),
    )

    def __init__(self, rng):
        super().__init__()
        self.kinds = [rng.randrange(len(self.INGREDIENTS)) for _ in range(rng.randint(2, 4))]
        self.first, self.conv = nn.Linear(16, 16), nn.Conv1d(16, 16, 5, padding=2)
        parts = (nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16)) for _ in self.kinds)
        self.blocks, self.passes, self.schedule = nn.ModuleList(parts), 1, iter(range(1, 99))
        self.head = nn.Linear(16, 200) if rng.random() < 0.4 else None

    @torch.no_grad()
    def recycled(self, block, x):
        for _ in range(self.passes):
            x = block(x)
        return x

    def forward(self, x):
        x = self.first(x)
        for kind, block in zip(self.kinds, self.blocks, strict=True):
            x = x + self.INGREDIENTS[kind](self, block, x).tanh()
        if self.head is None:
            return x
        logits = self.head(x).flatten(0, 1)
        return F.cross_entropy(logits, torch.arange(len(logits)) % 200)


@pytest.mark.slow
@pytest.mark.parametrize("number", range(int(os.environ.get("PROPERTY_CASES", "8"))))
def test_any_mix_on_any_later_batch_is_exact_and_fits_or_warns(number):
    rng = random.Random(number)
    kind = Scan if rng.random() < 0.15 else torch.Tensor
    sample, later = ((rng.randint(1, 8), rng.randint(24, 140), 16) for _ in range(2))
    later, passes = rng.choice([sample, later, later]), rng.randint(0, 3)

    def build():
        return Job(Mixed(random.Random(number)), torch.randn(sample).as_subclass(kind))

    def change(job):
        job.model.passes = passes
        return replace(job, batch=torch.ones(later).cumsum(1).sin().as_subclass(kind))

    used, warned = outcome(build, rng.choice(["min", "min", "100%", "150%"]), change)
    assert used <= 1 or warned, (used, sample, later, build().model.kinds)
    assert used > 0.97 or not warned, (used, sample, later, build().model.kinds, warned)


def test_sizing_up_a_forward_takes_no_memory():
    def build():
        seed(0)
        return Job(nn.Sequential(nn.Conv1d(64, 1, 1), nn.Tanh()), torch.randn(2, 64, 8192))

    job = build()
    job.plan("100%").apply(job.model)
    assert allocator_peak(job.forward) <= allocator_peak(build().forward) + 64


CHAINS = {
    "a chain": lambda layer, h: ((2 * h + 1).neg() / 3 - h).exp(),
    "read twice": lambda layer, h: ((g := h + 1) * 2 + g).exp(),
    "with itself": lambda layer, h: ((g := h + 1) + g[:1]).exp(),
    "reshaped": lambda layer, h: ((h + 1).view(-1, 8) * 2).relu().view_as(h),
    "a part": lambda layer, h: (torch.cat([h, h])[: len(h)] + 1).neg().exp(),
    "attention": lambda layer, h: F.scaled_dot_product_attention(h, h, h, is_causal=True),
    "saved too": lambda layer, h: ((g := h + 1).sin() + (g + 2)).exp(),
}


@pytest.mark.parametrize("retains_graph", [False, True])
@pytest.mark.parametrize("name", CHAINS)
def test_a_replay_writes_only_over_what_nothing_reads_again(name, retains_graph, monkeypatch):
    def step(model, number):
        loss = mean_square(model(data(number)))
        if retains_graph:
            loss.backward(retain_graph=True)
        loss.backward()
        return loss

    in_place = {op: mock.Mock(wraps=function) for op, function in TAKING_OUT.items()}
    monkeypatch.setattr("passes.runtime.replay.TAKING_OUT", in_place)
    model = network(CHAINS[name])
    plan = plan_for(model, "min", offload=False)
    # Only what is rebuilt just once can be overwritten, so no replay is left nested.
    once = tuple(decision.model_copy(update={"stage": 0}) for decision in plan.decisions)
    plan.model_copy(update={"decisions": once, "budget_bytes": 10**9}).apply(model)
    assert_same(run(model, step, 2), run(network(CHAINS[name]), step, 2))
    assert any(function.called for function in in_place.values())
