"""Run a training loop with `within` and without. A story returns its function and its models."""

from functools import partial

from planner import within
from tests.meter import allocator_peak, assert_same, seed, state_of


def update(loss, *optimizers):
    loss.backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def unplanned(**options):
    return lambda function: function


def trained(story, decorator):
    """The models are built under the meter, and planning counts."""
    told = []
    seed(0)
    peak = allocator_peak(lambda: told.extend(story(decorator)))
    return peak, [state_of(model) for model in told[1:]], told[0]


def holds(story, share=0.6, **options):
    plain, expected, _ = trained(story, unplanned)
    budget = int(share * plain)
    peak, results, function = trained(story, partial(within, budget, **options))
    assert_same(results, expected)
    assert peak <= budget, peak / budget
    return function
