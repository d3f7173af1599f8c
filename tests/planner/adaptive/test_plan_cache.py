"""How often a run plans. The plans are made up, so that long runs take no time."""

import random
from types import SimpleNamespace

import pytest

from planner.adaptive.plan_cache import CachedPlan, PlanCache
from planner.adaptive.signature import Signature, volume

DRAWS = {
    "uniform": lambda draw, step: ((8, draw.randint(1, 4096)),),
    "ascending": lambda draw, step: ((8, 1 + step // 3),),
    "source and target": lambda draw, step: tuple((8, draw.randint(5, 900)) for _ in "st"),
    "tokens in all": lambda draw, step: ((8192 // (n := draw.randint(16, 1024)), n),),
    "boxes in each image": lambda draw, step: tuple((draw.randint(1, 60), 4) for _ in range(4)),
}


def fits(entry):
    return True


def run(shapes):
    """The cache, and for each call its size and that of its plan."""
    calls = [Signature(None, sizes) for sizes in shapes]
    cache, used = PlanCache(calls[0]), []
    for call in calls:
        if not cache.fastest(call, fits) or cache.deserves_a_closer_plan(call, fits):
            target = next(cache.targets(call, fits), call)
            size = volume(target.sizes)
            plan = SimpleNamespace(
                predicted_overhead=size, baseline_peak_bytes=size, budget_bytes=1
            )
            cache.add(CachedPlan(target, plan, None, None, None, None))
        cache.note(call)
        used.append((volume(call.sizes), volume(cache.fastest(call, fits).call.sizes)))
    return cache, used


@pytest.mark.slow
@pytest.mark.parametrize("name", DRAWS)
def test_ten_thousand_batches_cause_a_few_dozen_plannings(name):
    draw = random.Random(0)
    cache, used = run([DRAWS[name](draw, step) for step in range(10_000)])
    own, planned = map(sum, zip(*used, strict=True))
    assert cache.plannings <= 48 and planned <= 2 * own, (cache.plannings, planned / own)


def test_a_frequent_shape_gets_a_plan_of_its_own():
    _, used = run([((5, 10),)] + [((33, 10),)] * 40)
    assert used[1] == (330, 400) and used[-1] == (330, 330)
