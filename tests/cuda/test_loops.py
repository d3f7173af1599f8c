"""Loops that change, under the allocator's own count."""

import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from planner import PlanWarning, optimize, within
from planner.adaptive import costs, plan_cache
from tests.cuda.rig import in_a_fresh_process, stand_in_only
from tests.cuda.test_auto import fill_the_card
from tests.meter import mean_square

ROWS = 20_000


def blocks(depth=8):
    with torch.device("cuda"):
        parts = (
            nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512))
            for _ in range(depth)
        )
        return nn.Sequential(*parts)


def rows(count=ROWS):
    return torch.randn(count, 512, device="cuda")


def peaks_of(step, model, optimizer, steps=4):
    peaks = []
    for number in range(steps):
        torch.cuda.reset_peak_memory_stats()
        step(number)
        optimizer.step()
        optimizer.zero_grad()
        peaks.append(torch.cuda.max_memory_allocated())
    return peaks


def on_a_small_card(kind):
    """Unplanned, one call takes 3 GB. The card has 9 GB left, of which "auto" leaves 4."""
    filler = fill_the_card(left=9 * 10**9)
    model, now, averages = blocks(), SimpleNamespace(rollout=1), []
    optimizer = torch.optim.AdamW(model.parameters())

    @within("auto", optimizer=optimizer, offload=False)
    def loss_of(x):
        for _ in range(now.rollout):
            x = model(x)
        return mean_square(x)

    def step(number):
        now.rollout = 6 if kind == "rollout" and number else 1
        if kind == "resident" and number == 2:
            averages.append(torch.empty(3 * 10**9, dtype=torch.uint8, device="cuda"))
        calls = 4 if kind == "calls" else 1
        sum(loss_of(rows()) for _ in range(calls)).backward()

    with warnings.catch_warnings(action="ignore", category=PlanWarning):
        peaks = peaks_of(step, model, optimizer)
    return [peak - filler.nbytes for peak in peaks], loss_of.plan.budget_bytes


@pytest.mark.parametrize("kind", ["rollout", "calls", "resident"])
def test_a_step_that_outgrows_its_plan_does_not_run_out_of_memory(kind):
    peaks, budget = in_a_fresh_process(on_a_small_card, kind)
    assert max(peaks[2:]) <= budget, (peaks, budget)


@stand_in_only
def test_forwards_inside_backward_are_planned_on_its_thread():
    model = blocks()
    optimizer = torch.optim.AdamW(model.parameters())

    @within("1500MB", optimizer=optimizer)
    def loss_of(x):
        def second_pass(gradient):
            with torch.enable_grad():
                model(x).backward(gradient)

        with torch.no_grad():
            codes = model(x)
        codes.requires_grad_().register_hook(second_pass)
        return mean_square(codes)

    before = torch.cuda.memory_allocated() - sum(p.nbytes for p in model.parameters())
    peaks = peaks_of(lambda _: loss_of(rows()).backward(), model, optimizer, 2)
    assert max(peaks) - before <= 1.5e9 < loss_of.plan.baseline_peak_bytes / 1.5


@pytest.mark.parametrize("has_an_earlier_peak", [False, True])
@pytest.mark.parametrize("forwards", [1, 2])
def test_a_fixed_plan_warns_just_if_it_is_over(forwards, has_an_earlier_peak):
    model, other = blocks(), torch.empty(10**9, dtype=torch.uint8, device="cuda")
    optimize(model, rows(), "60%", loss_fn=mean_square).apply(model)
    optimizer = torch.optim.AdamW(model.parameters())
    torch.cuda.reset_peak_memory_stats()
    torch.empty(has_an_earlier_peak * 8 * other.numel(), dtype=torch.uint8, device="cuda")
    earlier = torch.cuda.max_memory_allocated()
    with warnings.catch_warnings(record=True, action="always", category=PlanWarning) as caught:
        for _ in range(3):
            sum(mean_square(model(rows())) for _ in range(forwards)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert len(caught) == forwards - 1, [str(each.message) for each in caught]
    assert torch.cuda.max_memory_allocated() >= earlier, "the user's statistics stay"


def on_shorter_calls():
    costs._PER_PLANNED_OP, plan_cache._MOST_REFINEMENTS = 1e-6, 2  # Just one more trace, at once.
    model, counts = blocks(), [ROWS, 1000, 1000, 18_000, 15_000, 12_000, 10_000]
    optimizer = torch.optim.AdamW(model.parameters())
    loss_of = within("55%", optimizer=optimizer)(lambda x: mean_square(model(x)))
    peaks = peaks_of(lambda n: loss_of(rows(counts[n])).backward(), model, optimizer, len(counts))
    return peaks, loss_of.plan.budget_bytes, len(loss_of.plans)


def test_shorter_calls_use_the_room_that_they_have_and_no_more():
    peaks, budget, plans = in_a_fresh_process(on_shorter_calls)
    assert plans == 2 and 0.85 * budget < min(peaks[3:]) <= max(peaks) <= budget, (peaks, budget)
