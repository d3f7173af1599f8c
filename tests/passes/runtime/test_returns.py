"""Modules that leave their drops to the last call of their run."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from planner import Plan, PlanWarning
from tests.meter import allocator_levels, allocator_peak, assert_same, mean_square, seed
from tests.rig import ROWS, WIDE, Layer, data, one_step, plan_for, run

DEPTH = 10


class Stack(nn.ModuleList):
    """`between(stack, number, x)` runs before each layer. None skips that layer."""

    def __init__(self, twist=lambda layer, h: (F.silu(h) * h).cos(), between=None):
        seed(0)
        super().__init__(Layer(twist, None) for _ in range(DEPTH))
        self.between = between

    def forward(self, x):
        for number, layer in enumerate(self):
            given = self.between(self, number, x) if self.between else x
            x = x if given is None else layer(given)
        return x


def dropping(model, op="silu"):
    return plan_for(model, "100%", pin={"*": "keep", f"[0-9]:{op}": "checkpoint"})


def alone(plan):
    return plan.model_copy(update={"layout": plan.layout.model_copy(update={"drop_together": ()})})


def dropped_before_each_layer(plan, adopted, rows=ROWS):
    counts = []
    model = plan.apply(Stack(between=lambda _, number, x: (counts.append(len(adopted)), x)[1]))
    model(data(rows=rows))
    return counts


def test_they_wait_for_the_last_of_their_run(adopted, tmp_path):
    dropping(Stack()).save(tmp_path / "plan.yaml")
    plan = Plan.load(tmp_path / "plan.yaml")
    first = [int(call) for call in plan.layout.drop_together[0]]
    assert first[0] == 1 and len(first) > 3
    counts = dropped_before_each_layer(plan, adopted)
    assert counts[: first[-1] + 2] == [0, *[1] * len(first), 1 + len(first)]
    assert_same(run(plan.apply(Stack())), run(Stack()))


class Talkative(nn.Module):
    """Its caller lets go of its second output."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x), x.detach().repeat(1, 20)


class Deaf(nn.ModuleList):
    def forward(self, x):
        for layer in self:
            x = layer(x)[0]
        return x


@pytest.mark.parametrize(
    ("build", "node"),
    [(Stack, "[0-9]:silu"), (lambda: Deaf(map(Talkative, Stack())), "[0-9].layer:silu")],
    ids=["plain", "unused outputs"],
)
def test_the_peak_of_the_forward_stays_as_it_is(build, node):
    plan = plan_for(build(), "100%", pin={"*": "keep", node: "checkpoint"})
    assert plan.layout.drop_together
    models, batch = [each.apply(build()) for each in (plan, alone(plan))], data()
    together, one_by_one = (allocator_peak(lambda m=m: m(batch)) for m in models)
    assert together <= one_by_one


@pytest.mark.filterwarnings("ignore::planner.PlanWarning")
def test_none_waits_in_a_larger_step(adopted):
    counts = dropped_before_each_layer(dropping(Stack()), adopted, rows=ROWS + 1)
    assert counts == list(range(DEPTH))


def test_none_waits_in_an_edited_plan(adopted, tmp_path):
    dropping(Stack()).save(path := tmp_path / "plan.yaml")
    path.write_text(path.read_text().replace("budget_bytes: ", "budget_bytes: 1", 1))
    assert dropped_before_each_layer(Plan.load(path), adopted) == list(range(DEPTH))


def test_the_monitor_hears_of_one_that_has_waited_with_more():
    def twist(layer, h):
        return F.silu(h.expand(getattr(layer, "copies", 1), -1, -1)).cos().mean(0)

    model = dropping(Stack(twist)).apply(Stack(twist))
    model[1].copies = 20
    with pytest.warns(PlanWarning, match="1 makes more than on the sample"):
        one_step(model, 0)


def skipping(last):
    return lambda _, number, x: None if number == last else x


def scaling(last):
    return lambda _, number, x: x * 2 if number == last else x


def writing_to_a_bias(last):
    def between(stack, number, x):
        if number == last:
            with torch.no_grad():
                stack[last - 1].expand.bias.add_(1)
        return x

    return between


@pytest.mark.filterwarnings("ignore::planner.PlanWarning")
@pytest.mark.parametrize("change", [skipping, scaling, writing_to_a_bias])
def test_they_drop_at_once_if_something_else_comes_next(change, adopted):
    def twist(layer, h):
        counts.append(len(adopted))
        return (F.silu(h) * h).cos()

    counts, pin = [], {"*": "keep", "[0-9]:silu": "checkpoint", "[0-9].expand:*": "checkpoint"}
    plan = plan_for(Stack(), "100%", pin=pin)
    first, *_, last = map(int, plan.layout.drop_together[0])
    model = plan.apply(Stack(twist, change(last)))
    assert_same(run(model, steps=1), run(Stack(between=change(last)), steps=1))
    # The first layer is recorded, since its product's node does not save the weight.
    assert counts[last - 1] == counts[first] and counts[last] == 2 * (last - 1)


def test_numpy_may_change_a_constant_between_two_calls(adopted):
    def build(slope):
        scale = torch.from_numpy(array := np.ones(WIDE, np.float32))

        def between(stack, number, x):
            array[:] = 1 + slope * number
            return x

        return Stack(lambda layer, h: (h.sigmoid() * scale).cos(), between)

    assert_same(run(dropping(build(0), "mul").apply(build(1)), steps=1), run(build(1), steps=1))
    assert "2:mul" in adopted


def test_a_forward_that_fails_meanwhile_holds_nothing():
    def between(stack, number, x):
        return x if number < 3 else {}[number]

    model, batch = dropping(Stack()).apply(Stack(between=between)), data()

    def fail():
        try:
            mean_square(model(batch))
        except KeyError:
            return
        raise AssertionError

    assert allocator_levels(fail)[-1] == 0


def test_a_frozen_operand_may_be_freed_between_two_calls_and_refilled(adopted):
    def build(frees):
        def between(stack, number, x):
            if frees and number:
                stack[number - 1].scale.untyped_storage().resize_(0)
            return x

        stack = Stack(lambda layer, h: (h.sigmoid() * layer.scale).cos(), between)
        for layer in stack:
            layer.scale = torch.full((ROWS, WIDE), 3.0)
        return stack

    def step(model, number):
        loss = mean_square(model(data()))
        for layer in model:
            layer.scale.untyped_storage().resize_(4 * ROWS * WIDE)
            layer.scale.data.fill_(3.0)
        loss.backward()

    plan = dropping(build(frees=False), "mul")
    assert "2" in plan.layout.drop_together[0][:-1]
    assert_same(run(plan.apply(build(True)), step, steps=1), run(build(True), step, steps=1))
    assert "2:mul" in adopted
