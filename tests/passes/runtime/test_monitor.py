"""A fixed plan warns if, and only if, the allocator shows a step over its budget."""

import gc
import re
import warnings
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from passes.runtime.monitor.step import Step
from planner import PlanWarning, optimize
from tests.meter import Job, allocator_peak, assert_holds, mean_square, seed, train


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(8000, 16).requires_grad_(False)
        self.blocks = nn.ModuleList(self.block(64) for _ in range(4))

    @staticmethod
    def block(width):
        return nn.Sequential(nn.Linear(16, width), nn.GELU(), nn.Linear(width, 16))

    def forward(self, batch):
        x = batch["x"] + self.table(torch.arange(len(batch["x"])))
        for block in self.blocks:
            x = x + block(x)
        return x


def batch(rows=800):
    return {"x": torch.randn(rows, 16)}


def ordinary(model, kept):
    mean_square(model(batch())).backward()


def two_forwards(model, kept):
    (mean_square(model(batch())) + mean_square(model(batch()))).backward()


def two_short_forwards(model, kept):
    (mean_square(model(batch(300))) + mean_square(model(batch(300)))).backward()


def gradient_penalty(model, kept):
    x = torch.randn(800, 16, requires_grad=True)
    output = model({"x": x})
    (slope,) = torch.autograd.grad(output.sum(), x, create_graph=True)
    (mean_square(output) + mean_square(slope)).backward()


def unfrozen_later(model, kept):
    model.table.requires_grad_(bool(kept))
    kept.append(ordinary(model, kept))


def replaced_later(model, kept):
    if len(kept) == 1:
        model.table.weight = nn.Parameter(torch.zeros(30_000, 16), requires_grad=False)
    kept.append(ordinary(model, kept))


def a_wider_block_later(model, kept):
    if len(kept) == 1:
        model.blocks[1] = model.block(300)
    kept.append(ordinary(model, kept))


def a_buffer_later(model, kept):
    model.register_buffer("queue", torch.zeros(150_000 * len(kept)))
    kept.append(ordinary(model, kept))


def keeps_the_loss(model, kept):
    kept.append(mean_square(model(batch())))
    kept[-1].backward()


def keeps_outputs(model, kept):
    kept.append(model(batch()).cpu())


def retains_graphs(model, kept):
    kept.append(mean_square(model(batch())))
    kept[-1].backward(retain_graph=True)


def outcome(build, sample, step, budget):
    """The share of the budget that four steps take, and the warnings."""
    seed(0)
    plan, kept = optimize(build(), (sample,), budget, loss_fn=mean_square), []

    def loop():
        model = plan.apply(build())
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(4):
            step(model, kept)
            optimizer.step()
            optimizer.zero_grad()

    with warnings.catch_warnings(record=True, action="always", category=PlanWarning) as caught:
        used = allocator_peak(loop) / plan.budget_bytes
    return used, [str(warning.message) for warning in caught]


@pytest.mark.parametrize(
    ("step", "cause"),
    [
        (ordinary, None),
        (two_short_forwards, None),
        (keeps_the_loss, None),
        (two_forwards, "an earlier forward"),
        (gradient_penalty, "create_graph"),
        (unfrozen_later, "546.+ kB are trained"),
        (replaced_later, "1.95 MB of weights"),
        (a_wider_block_later, "Its forward makes"),
        (a_buffer_later, "of buffers"),
        (keeps_outputs, "delete that forward's output"),
        (retains_graphs, "graph"),
    ],
)
@pytest.mark.parametrize("budget", ["80%", "500%"])
def test_a_loop_warns_once_just_if_it_is_over(step, cause, budget):
    used, warned = outcome(Net, batch(), step, budget)
    assert (used > 1) == (len(warned) == 1) == bool(cause and budget == "80%"), (used, warned)
    for message in warned:
        assert re.search(f"takes at least .*B, .*B over its budget.*{cause}.*within", message)


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(16, 32)

    def forward(self, x):
        state = None
        for item in x:
            state = self.cell(item, state)
        return state


@pytest.mark.parametrize("shape", [(24, 32), (48, 48), (200, 16), (16, 300)])
def test_a_longer_recurrence_on_fewer_rows(shape):
    def step(model, kept):
        mean_square(model(torch.randn(*shape, 16))).backward()

    used, warned = outcome(Recurrence, torch.randn(12, 128, 16), step, "60%")
    assert (used > 1) == bool(warned), (used, warned)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.value = nn.Linear(16, 256), nn.Linear(16, 256)
        self.gated_rows = None

    def forward(self, x):
        return (self.gate(x[: self.gated_rows]).sigmoid().tanh() * self.value(x)).sum()


def test_a_step_that_broadcasts_does_not_vouch_for_one_that_does_not():
    model, x = Gated(), torch.randn(800, 16)
    model.register_buffer("table", None)
    plan = optimize(model, x, "110%", optimizer="none")

    def step(gated_rows=None):
        model.gated_rows = gated_rows
        model(x).backward()
        model.zero_grad()

    def with_a_table():
        model.table = torch.zeros(plan.budget_bytes // 16)
        step(gated_rows=1)
        assert not caught
        step()

    plan.apply(model)
    with warnings.catch_warnings(record=True, action="always", category=PlanWarning) as caught:
        step(), step()
        assert allocator_peak(with_a_table) > plan.budget_bytes
    assert ["over its budget" in str(warning.message) for warning in caught] == [True]


def test_a_step_that_recurs_now_and_then_is_measured_once(monkeypatch):
    model, x, measured, measure = Gated(), torch.randn(800, 16), [], Step._measure
    model.register_buffer("table", None)
    optimize(model, x, "200%", optimizer="none").apply(model)
    monkeypatch.setattr(Step, "_measure", lambda *args: (measured.append(number), measure(*args)))
    for number in range(1, 13):
        model.table = None if number % 4 else torch.zeros(20_000)
        model(x).backward()
        model.zero_grad()
    assert measured == [1, 2, 4]


class WritesIntoItsBatch(Net):
    def forward(self, batch):
        batch["embedded"] = super().forward(batch)
        batch["copy"] = batch["embedded"].detach().clone()
        return batch["embedded"]


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gates = nn.ModuleList(nn.Linear(16, 6) for _ in range(3))
        self.experts = nn.ModuleList(Net.block(64) for _ in range(18))

    def forward(self, batch):
        x = batch["x"]
        for layer, gate in enumerate(self.gates):
            weights, chosen = F.softmax(gate(x), -1).topk(2)
            mixed = torch.zeros_like(x)
            for expert in chosen.unique().tolist():
                tokens, rank = torch.where(chosen == expert)
                result = self.experts[6 * layer + expert](x[tokens]) * weights[tokens, rank, None]
                mixed = mixed.index_add(0, tokens, result)
            x = x + mixed
        return x


@pytest.mark.parametrize("build", [WritesIntoItsBatch, Experts])
def test_steps_that_only_look_different_stay_quiet(build):
    used, warned = outcome(build, batch(), lambda m, _: m(batch(760)).mean().backward(), "85%")
    assert 0.85 < used <= 1 and not warned, (used, warned)


def test_resident_gradients_are_named():
    def build():
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(6)))

    def accumulates(model, kept):
        for _ in range(2):
            mean_square(model(torch.ones(1000, 256))).backward()

    used, (message,) = outcome(build, torch.ones(1000, 256), accumulates, "100%")
    assert used > 1 and "grad_accumulation=True" in message


def test_watching_keeps_neither_the_model_nor_its_optimizer_alive():
    model = optimize(Net(), (batch(),), "80%", loss_fn=mean_square).apply(Net())
    optimizer = torch.optim.AdamW(model.parameters())
    ordinary(model, [])
    optimizer.step()
    references = list(map(weakref.ref, (model, optimizer, model.blocks[0][0].weight)))
    gc.disable()
    try:
        del model, optimizer
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize("detaches", [False, True])
def test_only_a_loop_that_piles_up_graphs_is_told_to_detach(detaches):
    model, kept = Net(), []
    optimize(model, (batch(),), "80%", loss_fn=mean_square, optimizer="none").apply(model)
    with pytest.warns(PlanWarning) as caught:
        for _ in range(12):
            output = model(batch())
            kept.append(output.detach() if detaches else output)
    assert "over its budget" in str(caught[0].message)
    told = [str(each.message) for each in caught if "detach()" in str(each.message)]
    assert len(caught) - 1 == len(told) == (0 if detaches else 1)
    assert all("graphs of 8 earlier forwards" in message for message in told)


class RowByRow(nn.Module):
    """Each row's gradient is as large as the whole table, so the peak is where two are summed."""

    def __init__(self):
        super().__init__()
        self.widen = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 1024))

    def forward(self, x):
        table = self.widen(x)
        return sum(table[row].tanh() for row in range(4))


@pytest.mark.parametrize("budget", ["100%", "min"])
def test_a_measured_step_still_sums_gradients_in_place(budget):
    def build():
        seed(0)
        return Job(RowByRow(), torch.randn(2000, 16))

    plan = (job := build()).plan(budget)
    plan.apply(job.model)
    assert_holds(plan, train(job), train(build()))
