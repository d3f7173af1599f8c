"""Control flow and sizes that depend on the data."""

import numpy as np
import pytest
import torch
from torch import nn

from tests.meter import Job, allocator_peak, assert_same, train
from tests.rig import (
    ROWS,
    WIDE,
    Layer,
    assert_exact,
    data,
    network,
    one_step,
    plan_for,
    run,
    with_actions,
)


def experts(layer, h):
    mixed, route = torch.zeros_like(h), h[:, :2].argmax(1)
    for number, expert in enumerate(layer.experts):
        rows = (route == number).nonzero()[:, 0]
        mixed = mixed.index_add(0, rows, expert(h[rows]).cos())
    return mixed


def two_experts(layer):
    layer.experts = nn.ModuleList(nn.Linear(WIDE, WIDE) for _ in range(2))


def recurrent(kind):
    def twist(layer, h):
        return layer.rnn(h.view(4, -1, WIDE))[0].view_as(h)

    return twist, lambda layer: layer.add_module("rnn", kind(WIDE, WIDE))


BRANCHES = {
    "experts": (experts, two_experts),
    "item": (lambda layer, h: h.exp() if h[3, 3].item() > 0 else h * h.cos(), None),
    "tolist": (lambda layer, h: h * h[0, :2].tolist()[1], None),
    "mask": (lambda layer, h: h * h[h > 0.5].cos().mean(), None),
    "lstm": recurrent(nn.LSTM),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", BRANCHES)
def test_is_planned_on_real_tensors(name):
    plan = assert_exact(lambda: network(*BRANCHES[name]))
    assert "Traced on real tensors" in str(plan)


def test_layer_drop():
    class Skipping(nn.Sequential):
        def forward(self, x):
            for layer in self:
                x = x if torch.rand(()) < 0.3 else layer(x)
            return x

    plan = assert_exact(lambda: Skipping(*network(), *network()))
    assert "another branch" in str(plan).replace("\n" + " " * 16, " ")


def test_the_real_trace_does_not_need_the_unplanned_peak():
    model = nn.Sequential(*(Layer(*BRANCHES["item"]) for _ in range(12)))
    assert allocator_peak(lambda: plan_for(model)) < 0.2 * allocator_peak(lambda: run(model))


def test_the_plan_bounds_sizes_that_depend_on_the_data():
    plan = plan_for(network(experts, two_experts), "100%")
    decisions = {decision.node: decision for decision in plan.decisions}
    routed = decisions["0.experts.1:addmm"]
    assert routed.size_bytes < routed.max_size_bytes == ROWS * WIDE * 4
    assert decisions["0:tanh"].max_size_bytes is None
    assert any("depend on the data" in note for note in plan.notes)


SHARES = {"skewed": (torch.arange(ROWS) % 16 - 12).clamp(0), "idle": torch.arange(ROWS) % 2}


@pytest.mark.parametrize("shares", SHARES)
@pytest.mark.parametrize("kind", ["modules", "functions", "offloaded"])
def test_the_budget_holds_when_other_experts_get_busy(shares, kind, tmp_path):
    def twist(layer, h):
        mixed, route = torch.zeros_like(h), (SHARES[shares] + next(layer.shifts)) % 4
        for number, expert in enumerate(layer.experts):
            rows = (route == number).nonzero()[:, 0]
            own = h[rows].cos().sigmoid().sin() if kind == "functions" else expert(h[rows])
            mixed = mixed.index_add(0, rows, own)
        return mixed

    def setup(layer):
        # Dropout runs no op on an empty input, so an idle expert would take an untraced branch.
        parts = nn.GELU, nn.Tanh if shares == "idle" else nn.Dropout, nn.Sigmoid, nn.SiLU
        layer.experts = nn.ModuleList(nn.Sequential(*(p() for p in parts)) for _ in range(4))
        layer.shifts = iter([0, 2, 2])

    job, plain = (Job(network(twist, setup), data()) for _ in range(2))
    options = {"recompute": False, "offload_dir": tmp_path} if kind == "offloaded" else {}
    (plan := job.plan("70%", **options)).apply(job.model)
    moved = train(job, steps=3)
    assert_same(moved.results, train(plain, steps=3).results)
    assert moved.peak <= plan.budget_bytes


def sliced(h, counts):
    ends = counts.cumsum(0)
    return (h[end - count : end] for end, count in zip(ends, counts, strict=True))


def listed(h, counts):
    route = np.repeat(range(4), counts.numpy())
    return (h[torch.from_numpy(np.flatnonzero(route == number))] for number in range(4))


CUTS = {
    "split": lambda h, counts: h.split(counts.tolist()),
    "tensor_split": lambda h, counts: h.tensor_split(counts.cumsum(0)[:-1]),
    "sliced": sliced,
    "listed": listed,
}


@pytest.mark.parametrize("cut", CUTS)
def test_the_budget_holds_when_python_cuts_the_rows_otherwise(cut):
    def twist(layer, h):
        counts = torch.tensor([ROWS - 48, 32, 16, 0]).roll(next(layer.shifts))
        return torch.cat([piece.cos().sigmoid().sin().exp() for piece in CUTS[cut](h, counts)])

    def setup(layer):
        layer.shifts = iter([0, 2, 3])

    job, plain = (Job(network(twist, setup), data()) for _ in range(2))
    (plan := job.plan("55%")).apply(job.model)
    moved = train(job, steps=3)
    assert_same(moved.results, train(plain, steps=3).results)
    assert moved.peak <= plan.budget_bytes


@pytest.mark.parametrize(
    "cut",
    [lambda h: h.split([ROWS - 48, 32, 16]), lambda h: h.split(torch.tensor(ROWS // 3 - 1).item())],
    ids=["nothing is read", "chunks"],
)
def test_fixed_pieces_do_not_depend_on_the_data(cut):
    plan = plan_for(network(lambda layer, h: torch.cat([p.cos().sin() for p in cut(h)])), "100%")
    assert {decision.max_size_bytes for decision in plan.decisions} == {None}


def test_an_untraced_branch_that_overwrites_the_input_of_a_replay():
    class Gate(nn.Module):
        opens = 0

        def forward(self, tensor):
            if tensor.new_tensor(self.opens).add(0).item():
                tensor.mul_(0.5)

    def twist(layer, h):
        scratch = h * 2
        early = scratch + 1
        layer.gate(scratch)
        return early * scratch.sin()

    def build():
        return network(twist, lambda layer: layer.add_module("gate", Gate()))

    def step(model, number):
        model[1].gate.opens = number
        return one_step(model, number)

    plan = with_actions(plan_for(build(), "100%"), {"1:add": "checkpoint"})
    assert_same(run(plan.apply(build()), step), run(build(), step))
