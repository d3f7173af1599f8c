"""Random models under random budgets and random legal plans.

Seeded and short by default. For a long run: PLANNER_EXAMPLES=1000 pytest -k properties
"""

import os
import random
import tempfile
import threading
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from passes.ir.actions import Choice
from passes.simulate import evaluate
from planner import BudgetError, analyze
from tests.meter import Job, assert_same, seed, train

ROWS, WIDTH = 256, 48
SETTINGS = settings(
    max_examples=int(os.environ.get("PLANNER_EXAMPLES", "20")),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def moving_average(part, x, other):
    out = x - part.average
    part.average.lerp_(x.detach(), 0.25)
    return out


def overwritten(part, x, other):
    scratch = x + other
    early = scratch * 2
    scratch[:, :5].zero_()
    return early * scratch.mul_(0.5)


def scaled_without_grad(part, x, other):
    with torch.no_grad():
        scale = other.abs().mean(0) + 1
    return x / scale


def in_bfloat16(part, x, other):
    with torch.autocast("cpu", torch.bfloat16):
        return part.linear(part.linear(x).relu()).float()


def attention(part, x, other):
    q, k = x.view(2, 4, -1, WIDTH), other.contiguous().view(2, 4, -1, WIDTH)
    return F.scaled_dot_product_attention(q, k, k).reshape(x.shape)


def dead_branch(part, x, other):
    part.linear(other).tanh()
    return x + 1


def stashed(part, x, other):
    part.stash = x.sin()
    return x * 0.5


INGREDIENTS = {
    "linear": lambda part, x, other: part.linear(x),
    "gelu": lambda part, x, other: F.gelu(x),
    "tanh": lambda part, x, other: x.tanh(),
    "relu in place": lambda part, x, other: part.linear(x).relu_(),
    "skip sum": lambda part, x, other: x + other,
    "skip product": lambda part, x, other: x * other.sigmoid(),
    "halves": lambda part, x, other: torch.cat([x[:, :24].sin(), other[:, 24:].cos()], 1),
    "transposed": lambda part, x, other: (x.T * x.T[:1]).T.contiguous(),
    "batch norm": lambda part, x, other: part.batch_norm(x),
    "convolution": lambda part, x, other: part.convolution(x.view(ROWS, 4, -1)).view_as(x),
    "norm and relu": lambda part, x, other: part.relu(part.batch_norm(part.linear(x))),
    "layer norm": lambda part, x, other: part.layer_norm(x),
    "dropout": lambda part, x, other: F.dropout(x, 0.2),
    "rrelu": lambda part, x, other: F.rrelu(x, training=True),
    "private noise": lambda part, x, other: x * torch.rand(x.shape, generator=part.generator),
    "where": lambda part, x, other: torch.where(x > other, x, 0.5 * other),
    "sorted": lambda part, x, other: x.sort(1).values,
    "item": lambda part, x, other: x * (2 + 0 * x[0, 0].item()),
    "checkpoint": lambda part, x, other: checkpoint(torch.sin, x.cos(), use_reentrant=False),
    "moving average": moving_average,
    "overwritten": overwritten,
    "no grad": scaled_without_grad,
    "autocast": in_bfloat16,
    "attention": attention,
    "dead branch": dead_branch,
    "stashed": stashed,
}


class Part(nn.Module):
    def __init__(self, ingredient):
        super().__init__()
        self.ingredient = ingredient
        if ingredient == "private noise":
            self.generator = torch.Generator().manual_seed(5)
        self.linear = nn.Linear(WIDTH, WIDTH)
        self.batch_norm, self.layer_norm = nn.BatchNorm1d(WIDTH), nn.LayerNorm(WIDTH)
        if ingredient == "convolution":
            self.convolution = nn.Conv1d(4, 4, 3, padding=1)
        self.relu = nn.ReLU()
        if ingredient == "moving average":
            self.register_buffer("average", torch.zeros(ROWS, WIDTH))

    def forward(self, x, other):
        return INGREDIENTS[self.ingredient](self, x, other)


class Assembled(nn.Module):
    """Each part takes the last result and an earlier one. A repeated ingredient shares its part."""

    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.first = recipe, nn.Linear(WIDTH, WIDTH)
        self.parts = nn.ModuleDict({name: Part(name) for name, _ in recipe})

    def forward(self, x):
        recent = [self.first(x)]
        for name, back in self.recipe:
            recent.append(self.parts[name](recent[-1], recent[max(-back, -len(recent))]))
            del recent[:-3]
        return recent[-1]


OFFLOADS_A_DEAD_BRANCH = "linear", "linear", "skip product", "linear", "dead branch", "batch norm"
recipes = st.lists(
    st.tuples(st.sampled_from(list(INGREDIENTS)), st.integers(1, 3)), min_size=3, max_size=14
)


def build(recipe, blocks=1):
    seed(0)
    model = nn.Sequential(*(Assembled(recipe) for _ in range(blocks)))
    return Job(model if blocks > 1 else model[0], torch.randn(ROWS, WIDTH))


def assert_exact_and_within(plan, recipe, blocks=1, steps=2):
    job = build(recipe, blocks)
    plan.apply(job.model)
    run = train(job, steps=steps)
    assert_same(run.results, train(build(recipe, blocks), steps=steps).results)
    assert run.peak <= plan.predicted_peak_bytes <= plan.budget_bytes


@pytest.mark.slow
@SETTINGS
@given(recipes, st.integers(40, 100), st.booleans())
def test_random_budgets(recipe, percent, offload):
    with tempfile.TemporaryDirectory() as folder:
        options = {"offload": offload, "offload_dir": folder}
        try:
            plan = build(recipe).plan(f"{percent}%", **options)
        except BudgetError as error:
            plan = build(recipe).plan(error.min_budget_bytes, **options)
        assert_exact_and_within(plan, recipe)


@pytest.mark.slow
@SETTINGS
@given(recipes, st.randoms(use_true_random=True))
@example([(name, 1) for name in OFFLOADS_A_DEAD_BRANCH], random.Random(2474))
def test_random_legal_plans(recipe, rng):
    job = build(recipe)
    with tempfile.TemporaryDirectory() as folder:
        analysis = analyze(job.model, job.batch, loss_fn=job.loss_fn, offload_dir=folder)
        lowered = replace(
            analysis.search.space.lowered({}), window=rng.choice([0, 60_000, 200_000])
        )
        problem = lowered.problem
        actions = (rng.choice(node.allowed) for node in problem.nodes)
        choices = tuple(Choice(action, rng.randrange(3) * action.replays) for action in actions)
        solution = evaluate(lowered, choices)
        assert_exact_and_within(analysis.plan_of(solution, solution.peak), recipe)


@pytest.mark.slow
@SETTINGS
@given(recipes.map(lambda recipe: recipe[:6]), st.randoms(use_true_random=True))
def test_random_plans_of_several_blocks(recipe, rng):
    job = build(recipe, blocks=3)
    analysis = analyze(job.model, job.batch, loss_fn=job.loss_fn)
    lowered = analysis.search.space.lowered({})
    actions = (rng.choice(node.allowed) for node in lowered.problem.nodes)
    choices = tuple(Choice(action, rng.randrange(3) * action.replays) for action in actions)
    solution = evaluate(lowered, choices)
    assert_exact_and_within(analysis.plan_of(solution, solution.peak), recipe, blocks=3)


def test_the_peak_of_a_replayed_random_op_holds_beside_another_thread():
    recipe, done = [("linear", 1)] * 4 + [("rrelu", 1)], threading.Event()
    threading.Thread(target=done.wait).start()
    try:
        test_random_plans_of_several_blocks.hypothesis.inner_test(recipe, random.Random(0))
    finally:
        done.set()
