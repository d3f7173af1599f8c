"""How often a run plans. The plans are made up, so that long runs take no time."""

import random
from types import SimpleNamespace

import pytest

from planner.adaptive.costs import Cost
from planner.adaptive.plan_cache import CachedPlan, PlanCache
from planner.adaptive.relaxed import RelaxedPlans
from planner.adaptive.signature import Signature, volume

DRAWS = {
    "uniform": lambda draw, step: ((8, draw.randint(1, 4096)),),
    "ascending": lambda draw, step: ((8, 1 + step // 3),),
    "source and target": lambda draw, step: tuple((8, draw.randint(5, 900)) for _ in "st"),
    "tokens in all": lambda draw, step: ((8192 // (n := draw.randint(16, 1024)), n),),
    "boxes in each image": lambda draw, step: tuple((draw.randint(1, 60), 4) for _ in range(4)),
}


@pytest.fixture(autouse=True)
def without_traces(monkeypatch):
    monkeypatch.setattr(RelaxedPlans, "of", lambda entry, other: None)


def fits(entry):
    return True


BUDGET, PLANNING_SECONDS = 1000, 2.0


def plan_for(target):
    """Each element takes a byte, and a millisecond if that is over the budget."""
    size = volume(target.sizes)
    cost = Cost(max(0, size - BUDGET) / 1e3, 0.0, PLANNING_SECONDS, 0, size)
    plan = SimpleNamespace(predicted_overhead=cost.seconds, baseline_peak_bytes=size)
    plan.budget_bytes = BUDGET
    unused = dict.fromkeys(("needs", "around", "levels", "space", "size", "solution", "own_space"))
    return CachedPlan(call=target, plan=plan, cost=cost, **unused)


def run(shapes):
    """The cache, and for each call its size, that of its plan, and whether a closer was made."""
    calls = [Signature(None, sizes) for sizes in shapes]
    cache, used = PlanCache(calls[0]), []
    for call in calls:
        closer = None
        if not (entry := cache.fastest(call, fits)):
            cache.add(plan_for(next(cache.targets(call, BUDGET), call)))
        elif closer := cache.closer_target(call, entry, fits, True):
            cache.add(plan_for(closer))
        cache.note(call, entry := cache.fastest(call, fits), fits)
        used.append((volume(call.sizes), volume(entry.call.sizes), bool(closer)))
    return cache, used


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWS)
def test_ten_thousand_batches_cause_a_few_dozen_plannings(name):
    draw = random.Random(0)
    cache, used = run([DRAWS[name](draw, step) for step in range(10_000)])
    own, planned = (sum(max(BUDGET, each[at]) for each in used) for at in (0, 1))
    assert cache.plannings <= 48 and planned <= 2 * own, (cache.plannings, planned / own)


def test_closer_plans_never_cost_more_than_has_been_wasted():
    draw, wasted, spent = random.Random(0), 0.0, 0.0
    _, used = run([((8, 512),)] + [((8, draw.randint(1, 512)),) for _ in range(3000)])
    for own, planned, is_closer in used:
        spent += PLANNING_SECONDS * is_closer
        assert spent <= wasted
        wasted += own * (max(0, 1 - BUDGET / planned) - max(0, 1 - BUDGET / own)) / 1e3
    assert all(planned <= max(BUDGET, 1.25 * own) for own, planned, _ in used[-200:])


def test_a_frequent_shape_gets_a_plan_of_its_own():
    _, used = run([((5, 100),)] + [((33, 100),)] * 80)
    assert used[1][1] == 4000 and used[-1][1] == 3300


def test_a_larger_call_is_planned_with_room_to_grow():
    cache, _ = run([((8, length),) for length in range(130, 256)])
    assert max(entry.call.sizes for entry in cache.entries[:2]) == ((8, 256),)
