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
from tests.meter import allocator_peak, mean_square, seed
from tests.models import llama
from tests.planner.adaptive.stories import holds, update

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
    """Call it after each step. Its `counts` say how many tensors each backward had to rebuild."""
    seen, rebuild = [], hooks.rebuild
    monkeypatch.setattr(hooks, "rebuild", lambda *args: seen.append(1) or rebuild(*args))

    def note():
        note.counts.append(len(seen))
        seen.clear()

    note.counts = []
    return note


def loop(build, loss_of, batch_of, lengths, after_step=lambda: None):
    def story(within):
        model = build()
        optimizer = SGD(model.parameters(), 0.01)
        step = within(optimizer=optimizer)(lambda batch: loss_of(model, batch))
        for length in lengths:
            update(step(batch_of(length)), optimizer)
            after_step()
        return step, model

    return story


def sequences(length):
    return torch.randn(6, length, 16)


def on_all(model, x):
    return mean_square(model(x))


def test_shorter_calls_rebuild_less_with_no_plan_of_their_own(two_traces, replays):
    lengths = [LONGEST, 60, 60, 240, 200, 170, 100]
    step = holds(loop(stack, on_all, sequences, lengths, replays), 0.5)
    counts = replays.counts[-len(lengths) :]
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

    holds(loop(stack, loss_of, sequences, [250, 20, 20, 129, 150, 200]), 0.5)


def test_nothing_is_assumed_of_a_call_that_is_shorter_than_both_traces(two_traces):
    def loss_of(model, x):
        return mean_square(model(F.pad(x, (0, 0, 0, max(0, 180 - x.shape[1])))))

    holds(loop(stack, loss_of, sequences, [LONGEST, 190, 190, 60, 60]), 0.5)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"recompute": False}, {"offload_states": True}], ids=str)
def test_a_language_model_keeps_its_budget_at_each_length(two_traces, replays, tmp_path, options):
    def texts(length):
        return dict.fromkeys(("input_ids", "labels"), torch.randint(2000, (4, length)))

    def build():
        return llama(vocabulary=2000, use_cache=False).model

    lengths = [128, 30, 30, 120, 96, 80, 64, 9]
    story = loop(build, lambda model, batch: model(**batch).loss, texts, lengths, replays)
    options = options and {**options, "offload_dir": tmp_path}
    holds(story, 0.7, **options)
    counts = replays.counts[-len(lengths) :]
    assert counts[0] > counts[4] >= counts[6] == 0, counts


def test_a_step_that_needs_round_lengths_still_gets_a_closer_plan(quick_to_plan):
    def in_pairs(model, x):
        return mean_square(model(x.unflatten(1, (-1, 2)).flatten(1, 2)))

    step = holds(loop(stack, in_pairs, sequences, [LONGEST, 96, 96, 96]), 0.5)
    assert [plan.assumptions.inputs[0].endswith("6x96x16]") for plan in step.plans] == [True, False]


def test_a_trace_that_fails_is_paid_for_before_the_next(quick_to_plan, capsys):
    def in_pairs(model, x):
        print(x.shape[1])  # Planning would take an item off a list again.
        return mean_square(model(x.unflatten(1, (-1, 2)).flatten(1, 2)))

    step, seen = within("12MB", optimizer="none")(partial(in_pairs, model := stack())), []
    for length in (LONGEST, 96, 96, 96):
        step(sequences(length)).backward()
        model.zero_grad()
        seen.append((set(capsys.readouterr().out.split()), len(step.plans)))
    assert seen[2:] == [({"96", "99"}, 1), ({"96"}, 2)]


def test_a_relaxed_plan_that_goes_over_is_not_used_again(two_traces, monkeypatch):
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

    monkeypatch.setattr("planner.adaptive.plan_cache._MOST_REFINEMENTS", 3)
    now.length = None
    for length in (120, 120):
        run(length)
    assert len(step.plans) == 3
    monkeypatch.setattr("planner.adaptive.plan_cache._MOST_REFINEMENTS", 0)
    run(228)
    now.length = LONGEST
    assert allocator_peak(partial(run, 228)) <= budget, "a new plan must not bring it back"
