"""Short calls under a plan for a longer one, against the same loop without it."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD

from passes.runtime import hooks
from planner import within
from tests.meter import allocator_peak, assert_same, mean_square, seed, state_of
from tests.models import llama

LONGEST = 256


class Block(nn.Module):
    """Its sizes are linear, quadratic and affine in the length."""

    def __init__(self):
        super().__init__()
        self.up, self.down, self.query = nn.Linear(16, 128), nn.Linear(128, 16), nn.Linear(16, 16)

    def forward(self, x):
        scores = F.dropout((self.query(x) @ x.mT / 16).softmax(-1), 0.1)
        return x + scores @ x + F.pad(self.down(F.gelu(self.up(x[:, 1:]))), (0, 0, 1, 0))


def stack():
    return nn.Sequential(*(Block() for _ in range(4)))


@pytest.fixture
def two_traces(quick_to_plan, monkeypatch):
    """Only the first closer plan is made, so that other lengths get none of their own."""
    monkeypatch.setattr("planner.adaptive.plan_cache._MOST_REFINEMENTS", 2)


@pytest.fixture
def replays(monkeypatch):
    """One entry for each tensor that backward has had to rebuild."""
    seen, rebuild = [], hooks.rebuild
    monkeypatch.setattr(hooks, "rebuild", lambda *args: seen.append(1) or rebuild(*args))
    return seen


def train(decorator, build, loss_of, batch_of, lengths, after_step=lambda: None):
    seed(0)
    model = build()
    optimizer = SGD(model.parameters(), 0.01)
    step = decorator(optimizer=optimizer)(lambda batch: loss_of(model, batch))
    for length in lengths:
        step(batch_of(length)).backward()
        optimizer.step()
        optimizer.zero_grad()
        after_step()
    return step, state_of(model)


def holds(share, *story, after_step=lambda: None, **options):
    results = []
    plain = allocator_peak(lambda: results.append(train(lambda **_: lambda f: f, *story)))
    decorator = partial(within, int(share * plain), **options)
    peak = allocator_peak(lambda: results.append(train(decorator, *story, after_step)))
    assert_same(results[1][1], results[0][1])
    assert peak <= share * plain, peak / (share * plain)
    return results[1][0]


def sequences(length):
    return torch.randn(6, length, 16)


def on_all(model, x):
    return mean_square(model(x))


def test_shorter_calls_rebuild_less_with_no_plan_of_their_own(two_traces, replays):
    lengths, counts = [LONGEST, 60, 60, 240, 200, 170, 100], []
    story = stack, on_all, sequences, lengths
    step = holds(0.5, *story, after_step=lambda: counts.append(len(replays)) or replays.clear())
    assert len(step.plans) == 2
    assert counts[0] > counts[4] > counts[5] > counts[6] == 0, counts


RESHAPES = {
    "padded": lambda x: F.pad(x, (0, 0, 0, 128 - (x.shape[1] + 1) % 128)),
    "capped": lambda x: x[:, :150],
    "strided": lambda x: x[:, ::2].repeat(2, 1, 1),
}


@pytest.mark.parametrize("name", RESHAPES)
def test_sizes_that_are_no_polynomials_are_not_shrunk(two_traces, name):
    def loss_of(model, x):
        return mean_square(model(RESHAPES[name](x)))

    holds(0.5, stack, loss_of, sequences, [250, 20, 20, 129, 150, 200])


def test_nothing_is_assumed_of_a_call_that_is_shorter_than_both_traces(two_traces):
    def loss_of(model, x):
        return mean_square(model(F.pad(x, (0, 0, 0, max(0, 180 - x.shape[1])))))

    holds(0.5, stack, loss_of, sequences, [LONGEST, 190, 190, 60, 60])


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"recompute": False}, {"offload_states": True}], ids=str)
def test_a_language_model_keeps_its_budget_at_each_length(two_traces, replays, tmp_path, options):
    def texts(length):
        return dict.fromkeys(("input_ids", "labels"), torch.randint(2000, (4, length)))

    def build():
        return llama(vocabulary=2000, use_cache=False).model

    lengths, counts = [128, 30, 30, 120, 96, 80, 64, 9], []
    story = build, lambda model, batch: model(**batch).loss, texts, lengths
    options = options and {**options, "offload_dir": tmp_path}
    holds(0.7, *story, after_step=lambda: counts.append(len(replays)) or replays.clear(), **options)
    assert counts[0] > counts[4] >= counts[6] == 0, counts


def test_a_step_that_needs_round_lengths_still_gets_a_closer_plan(quick_to_plan):
    def in_pairs(model, x):
        return mean_square(model(x.unflatten(1, (-1, 2)).flatten(1, 2)))

    step = holds(0.5, stack, in_pairs, sequences, [LONGEST, 96, 96])
    assert [plan.assumptions.inputs[0].endswith("6x96x16]") for plan in step.plans] == [True, False]


def test_a_relaxed_plan_that_goes_over_is_not_used_again(two_traces):
    """The step is longer than its argument says, and yet no longer than the planned one."""
    seed(0)
    model, now = stack(), SimpleNamespace(length=None)
    budget = allocator_peak(lambda: on_all(stack(), sequences(LONGEST)).backward()) // 2
    step = within(budget, optimizer="none")(
        lambda x: on_all(model, F.pad(x, (0, 0, 0, (now.length or x.shape[1]) - x.shape[1])))
    )

    def run(length):
        step(sequences(length)).backward()
        model.zero_grad()

    for length in (LONGEST, 60, 60, 120):
        run(length)
    now.length = 240
    peaks = [allocator_peak(partial(run, 120)) for _ in range(3)]
    assert peaks[0] > budget >= max(peaks[1:]), (peaks, budget)
