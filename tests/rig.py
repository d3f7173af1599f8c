"""Put one awkward ingredient into a small network, and train it with and without a plan."""

import warnings

import torch
from torch import nn

from planner import PlanWarning, optimize
from tests.meter import allocator_peak, assert_same, mean_square, seed, state_of

LAYERS, ROWS, NARROW, WIDE = 4, 384, 16, 80
_PLANS = {}
"""Tests that put one network through different loops share its plan."""


class Layer(nn.Module):
    """`twist(layer, hidden)` runs among the widest activations. `setup(layer)` adds its state."""

    def __init__(self, twist, setup):
        super().__init__()
        self.expand, self.shrink = nn.Linear(NARROW, WIDE), nn.Linear(WIDE, NARROW)
        self.twist = twist
        if setup:
            setup(self)

    def forward(self, x):
        return x + self.shrink(self.twist(self, self.expand(x).sin()).square().tanh())


def network(twist=lambda layer, h: h, setup=None):
    seed(0)
    return nn.Sequential(*(Layer(twist, setup) for _ in range(LAYERS)))


def data(number=0, rows=ROWS):
    return torch.randn(rows, NARROW, generator=torch.Generator().manual_seed(number))


def one_step(model, number):
    loss = mean_square(model(data(number)))
    loss.backward()
    return loss


def run(model, step=one_step, steps=3):
    seed(1)
    optimizer, returned = torch.optim.SGD(model.parameters(), lr=0.1), []
    for number in range(steps):
        optimizer.zero_grad()
        result = step(model, number)
        returned.append(result.detach() if isinstance(result, torch.Tensor) else result)
        optimizer.step()
    extras = [getattr(module, "observed", None) for module in model.modules()]
    return {"returned": returned, "observed": extras, **state_of(model)}


def plan_for(model, budget="min", **options):
    return optimize(model, data(), budget, loss_fn=mean_square, optimizer="none", **options)


def planned(model, **options):
    return plan_for(model, **options).apply(model)


def with_actions(plan, actions):
    """The plan as a reviewer might edit it. Its budget is raised, so that no edit goes over."""
    assert actions.keys() <= {decision.node for decision in plan.decisions}
    edits = (d.model_copy(update={"action": actions.get(d.node, d.action)}) for d in plan.decisions)
    return plan.model_copy(update={"decisions": tuple(edits), "budget_bytes": 10**9})


def assert_exact(build, step=one_step, saves=0.25, **options):
    """Also that the plan took `saves` off the peak: doing nothing would be exact too."""
    plain, model, results = build(), build(), []
    folder = options.get("offload_dir")
    key = build, repr(options | {"offload_dir": bool(folder)})
    if key not in _PLANS:
        _PLANS[key] = plan_for(model, **options)
    plan = _PLANS[key]
    plan.apply(model, offload_dir=folder)
    with warnings.catch_warnings(action="ignore", category=PlanWarning):
        before, after = (
            allocator_peak(lambda each=each: results.append(run(each, step)))
            for each in (plain, model)
        )
    assert_same(results[1], results[0])
    assert saves is None or after <= (1 - saves) * before
    return plan
