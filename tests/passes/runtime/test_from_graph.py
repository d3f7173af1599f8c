"""Modules that run unrecorded, and drop their saves from the autograd graph."""

import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import _get_current_dispatch_mode

from planner import Plan, PlannerError
from tests import models
from tests.meter import allocator_levels, assert_holds, assert_same, mean_square, train
from tests.rig import LAYERS, ROWS, WIDE, data, network, one_step, plan_for, run, with_actions

pytestmark = pytest.mark.filterwarnings("ignore::planner.PlanWarning")


def dropping(model, op):
    pin = {"*": "keep", f"[0-3]:{op}": "checkpoint"}
    return plan_for(model, "100%", pin=pin).apply(model)


def gated(layer, h):
    return (F.silu(h) * h).cos()


@pytest.mark.slow
@pytest.mark.parametrize(("budget", "autocast"), [("75%", None), ("80%", torch.bfloat16)])
def test_the_first_step_is_exact_and_fits(budget, autocast, adopted, tmp_path):
    job, plain = (models.llama(layers=4, padded=True, use_cache=False) for _ in range(2))
    with torch.autocast("cpu", autocast, enabled=bool(autocast)):
        job.plan(budget).save(tmp_path / "plan.yaml")
    (plan := Plan.load(tmp_path / "plan.yaml")).apply(job.model)
    assert_holds(plan, train(job, autocast=autocast), train(plain, autocast=autocast))
    assert sorted(adopted) == sorted(2 * [d.node for d in plan.decisions if d.grad_fn]) != []


OPS = {
    "bmm": lambda layer, h: (h.view(4, -1, WIDE) @ h[: 4 * WIDE].view(4, -1, WIDE)).view_as(h),
    "cos": lambda layer, h: h.cos(),
    "div": lambda layer, h: h / h[:1],
    "gelu": lambda layer, h: F.gelu(h, approximate="tanh"),
    "hardswish": lambda layer, h: F.hardswish(h),
    "leaky_relu": lambda layer, h: F.leaky_relu(h, 0.3),
    "mish": lambda layer, h: F.mish(h),
    "mm": lambda layer, h: (h.view(4, -1, WIDE) @ h[:WIDE]).view_as(h),
    "mul": lambda layer, h: h * h[:1],
    "pow": lambda layer, h: h**3,
    "softplus": lambda layer, h: F.softplus(h, 2, 1),
}


@pytest.mark.slow
@pytest.mark.parametrize("op", OPS)
def test_each_kind_of_node_gives_its_result_again(op, adopted):
    assert_same(run(dropping(network(OPS[op]), op), steps=1), run(network(OPS[op]), steps=1))
    assert adopted == [f"{layer}:{op}" for layer in range(4)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("before", [torch.sigmoid, torch.relu, partial(torch.softmax, dim=1)])
def test_an_unsaved_operand_is_the_result_that_the_node_before_has_saved(before, dtype, adopted):
    def twist(layer, h):
        return (before(h.to(dtype)) * torch.rand_like(h, dtype=dtype)).cos().float()

    plan = plan_for(network(twist), "100%", pin={"*": "keep", "[0-3]:mul": "checkpoint"})
    assert_same(run(plan.apply(network(twist)), steps=1), run(network(twist), steps=1))
    assert adopted == [d.node for d in plan.decisions if d.action == "checkpoint"] != []


class Shifted(nn.LayerNorm):
    def forward(self, x):
        return F.layer_norm(x, self.normalized_shape, self.weight, self.bias, self.eps + 1)


def normalizing(build, twist=lambda layer, h: layer.norm(h)):
    model = network(twist, lambda layer: layer.add_module("norm", build(WIDE)))
    for parameter in (p for layer in model for p in layer.norm.parameters()):
        nn.init.normal_(parameter)
    return model


def dropping_norms(model):
    return plan_for(model, "100%", pin={"*": "keep", "[0-3].norm:layer_norm": "checkpoint"})


def test_a_layer_norm_is_replayed_with_the_eps_of_its_own_call(adopted):
    def twist(layer, h):
        layer.norm.eps *= 100
        normalized = layer.norm(input=h)
        layer.norm.eps /= 10
        return normalized

    model = normalizing(nn.LayerNorm, twist)
    assert_same(run(dropping_norms(model).apply(model)), run(normalizing(nn.LayerNorm, twist)))
    assert adopted == 3 * [f"{layer}.norm:layer_norm" for layer in range(4)]
    assert not any("forward" in vars(layer.norm) for layer in model)


@pytest.mark.parametrize("build", [Shifted, partial(nn.LayerNorm, bias=False)])
def test_other_layer_norms_are_recorded(build):
    plan = dropping_norms(model := normalizing(build))
    assert [d.grad_fn for d in plan.decisions if d.action == "checkpoint"] == 4 * [None]
    assert_same(run(plan.apply(model)), run(normalizing(build)))


def test_no_mode_and_no_hook_runs_inside():
    def twist(layer, h):
        seen.append((_get_current_dispatch_mode(), *nn.modules.module._global_forward_hooks))
        return gated(layer, h)

    seen, model = [], network(twist)
    dropping(model, "silu")(data())
    assert seen == [(None,)] * LAYERS


def adding_in_place():
    def twist(layer, h):
        mixed = layer.mix(h)
        mixed += h
        seen.append(_get_current_dispatch_mode())
        return F.silu(mixed)

    seen = []
    return network(twist, lambda layer: layer.add_module("mix", nn.Linear(WIDE, WIDE))), seen


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_write_to_the_result_of_a_part_is_recorded_only_if_that_is_dropped(is_edited):
    model, seen = adding_in_place()
    plan = plan_for(model, "100%", pin={"*": "keep", "[0-3]:silu": "checkpoint"})
    (with_actions(plan, {"1.mix:addmm": "checkpoint"}) if is_edited else plan).apply(model)
    seen.clear()
    assert_same(run(model, steps=1), run(adding_in_place()[0], steps=1))
    assert [mode is not None for mode in seen[:4]] == [False, is_edited, False, False]


def other_rows(model, number):
    mean_square(model(data(number, ROWS - 7 * number))).backward()


def late_autocast(model, number):
    with torch.autocast("cpu", enabled=number > 0):
        loss = mean_square(model(data(number)))
    loss.backward()


def two_backwards(model, number):
    loss = mean_square(model(data(number)))
    loss.backward(retain_graph=True)
    loss.backward()


def penalty(model, number):
    x = data(number).requires_grad_()
    (slope,) = torch.autograd.grad(mean_square(model(x)), x, create_graph=True)
    slope.square().sum().backward()


@pytest.mark.parametrize("step", [other_rows, late_autocast, two_backwards, penalty])
def test_odd_loops(step, adopted):
    assert_same(run(dropping(network(gated), "silu"), step), run(network(gated), step))
    assert len(adopted) == 3 * 4


def convolving(convolution=nn.Conv1d, bias=False, twist=None):
    """Each layer gets a convolution, a batch norm and a ReLU, whose result only the ReLU saves."""

    def add_parts(layer):
        layer.conv = convolution(4, 4, 3, padding=2, dilation=2, groups=2, bias=bias)
        layer.norm, layer.act = nn.BatchNorm1d(4), nn.ReLU()
        nn.init.normal_(layer.norm.weight), nn.init.normal_(layer.norm.bias)

    def through_parts(layer, h):
        normalized = layer.norm(layer.conv(h.view(len(h), 4, -1)))
        result = (twist or nn.Module.__call__)(layer.act, normalized)
        return (result + 1).view_as(h).cos()

    return network(through_parts, add_parts)


PARTS = "conv:convolution", "norm:batch_norm", "act:relu"
CHAINS = [f"{layer}.{part}" for layer in range(3) for part in PARTS]


def dropping_chains(model):
    """Only a tight budget keeps a replay from starting at the norm's result."""
    pin = {"*": "keep", **dict.fromkeys(CHAINS, "checkpoint")}
    return plan_for(model, "min", pin=pin).apply(model)


@pytest.mark.parametrize(("convolution", "bias"), [(nn.Conv1d, False), (nn.ConvTranspose1d, True)])
@pytest.mark.parametrize("step", [one_step, other_rows, two_backwards, penalty])
def test_a_convolution_with_its_norm_and_relu(convolution, bias, step, adopted):
    model, plain = (convolving(convolution, bias) for _ in range(2))
    assert_same(run(dropping_chains(model), step), run(plain, step))
    assert adopted == 3 * CHAINS


def negate_the_input(module, args, output):
    args[0].detach().neg_()


CHANGES = {
    "eval": lambda layer: layer.eval(),
    "frozen biases": lambda layer: [m.bias.requires_grad_(False) for m in (layer.conv, layer.norm)],
    "in place": lambda layer: setattr(layer.act, "inplace", True),
    "a hook that scales": lambda layer: layer.act.register_forward_pre_hook(lambda _, x: 2 * x[0]),
    "a hook that writes": lambda layer: layer.act.register_forward_hook(negate_the_input),
}


@pytest.mark.parametrize("change", CHANGES)
def test_such_a_chain_stays_exact_when_it_changes(change, adopted):
    def step(model, number):
        if number == 1:
            CHANGES[change](model[1])
        return one_step(model, number)

    assert_same(run(dropping_chains(convolving(bias=True)), step), run(convolving(bias=True), step))
    assert adopted.count("0.act:relu") == 3 and adopted.count("1.conv:convolution") < 3


def test_an_unseen_write_to_the_input_of_a_relu_is_an_error():
    def twist(relu, normalized):
        if getattr(relu, "writes", False):
            normalized.data.neg_()
        return relu(normalized)

    model = dropping_chains(convolving(twist=twist))
    run(model, steps=2)
    model[1].act.writes = True
    with pytest.raises(PlannerError, match=r"1\.act:relu"):
        one_step(model, 0)


@pytest.mark.parametrize(
    "twist",
    [
        lambda layer, h: F.silu(F.silu(h)) * h,
        lambda layer, h: F.silu(h).add_(1) * h,
        lambda layer, h: torch.utils.checkpoint.checkpoint(gated, layer, h, use_reentrant=False),
    ],
    ids=["one more", "overwritten", "the user's hooks"],
)
def test_a_module_with_another_graph_goes_back_to_the_tape(twist, adopted):
    def step(model, number):
        model[1].twist = twist
        return one_step(model, number)

    assert_same(run(dropping(network(gated), "silu"), step), run(network(gated), step))
    assert "0:silu" in adopted and "1:silu" not in adopted


def test_a_second_call_does_not_take_the_choices_of_the_first(adopted, monkeypatch):
    class Twice(nn.Sequential):
        def forward(self, x):
            return super().forward(super().forward(x))

    def build():
        return Twice(*network(lambda layer, h: layer.act(h).cos(), with_a_silu))

    def with_a_silu(layer):
        layer.act = nn.SiLU()

    plan = plan_for(model := build(), "100%", pin={"*": "keep", "1.act:silu": "checkpoint"})
    monkeypatch.setattr("passes.runtime.tape.Tape.run", None)
    assert_same(run(plan.apply(model)), run(build()))
    assert adopted == 3 * ["1.act:silu"]


def test_a_graph_that_is_never_used_is_freed_without_the_collector(adopted):
    model, batch = dropping(network(gated), "silu"), data()
    assert allocator_levels(lambda: model(batch).shape)[-1] == 0 and adopted


def test_later_calls_find_their_nodes_without_a_walk(adopted, monkeypatch):
    model = dropping(network(gated), "silu")
    one_step(model, 0)
    monkeypatch.setattr("passes.runtime.from_graph.Walk", None)
    mean_square(model(data(rows=ROWS // 2))).backward()
    assert adopted == 2 * [f"{layer}:silu" for layer in range(4)]


@pytest.mark.parametrize(
    "other",
    [
        lambda h: (h * F.silu(h)).cos(),
        lambda h: F.silu(h.cos()) * h,
        lambda h: (F.gelu(h) * h).cos(),
    ],
    ids=["swapped", "reordered", "another op"],
)
def test_another_graph_with_as_many_nodes_stays_exact(other):
    def twist(layer, h):
        return other(h) if getattr(layer, "is_odd", False) else gated(layer, h)

    def step(model, number):
        for layer in model:
            layer.is_odd = number % 2
        return one_step(model, number)

    assert_same(run(dropping(network(twist), "silu"), step, 4), run(network(twist), step, 4))


def stashing(stash):
    """Its dropped tensor is freed on return, until a layer is told to stash it."""

    def twist(layer, h):
        gate = F.silu(h)
        if getattr(layer, "stashes", False):
            layer.stash = stash(gate)
        return (gate.view(-1) * h.view(-1)).view_as(h).cos()

    return network(twist)


STASHES = {"itself": lambda t: t, "an alias": torch.Tensor.detach, "its data": lambda t: t.data}


@pytest.mark.parametrize("stash", STASHES)
def test_a_tensor_that_is_suddenly_held_stays_exact(stash, adopted):
    def step(model, number):
        model[1].stashes = number in (2, 3)
        loss = mean_square(model(data(number)))
        vars(model[1]).pop("stash", None)
        loss.backward()

    model = dropping(stashing(STASHES[stash]), "silu")
    assert_same(run(model, step, 6), run(stashing(STASHES[stash]), step, 6))
    assert len(adopted) == 6 * 4


@pytest.mark.parametrize("is_then_freed", [False, True])
@pytest.mark.parametrize(
    ("stash", "error"),
    [("itself", "inplace operation"), ("an alias", "other values"), ("its data", "other values")],
)
def test_a_write_to_a_tensor_that_is_suddenly_held_is_seen(stash, error, is_then_freed):
    model = dropping(stashing(STASHES[stash]), "silu")
    run(model, steps=2)
    model[1].stashes = True
    loss = mean_square(model(data()))
    with torch.no_grad():
        model[1].stash.mul_(2)
    if is_then_freed:
        del model[1].stash
    with pytest.raises(RuntimeError, match=error):
        loss.backward()


def test_a_recorded_write_to_an_alias_that_is_suddenly_held_is_an_error():
    class Outer(nn.Sequential):
        def forward(self, x):
            x = super().forward(x)
            if hasattr(self[1], "stash"):
                self[1].stash.mul_(2)
            return x

    plain, model = (Outer(*stashing(torch.Tensor.detach)) for _ in range(2))
    for each in (plain, dropping(model, "silu")):
        run(each, steps=2)
        each[1].stashes = True
        with pytest.raises(RuntimeError, match=r"inplace operation|other values"):
            one_step(each, 0)


def test_an_unseen_write_to_an_operand_shows_in_later_steps_too():
    def twist(layer, h):
        layer.operand = h
        return gated(layer, h)

    model = dropping(network(twist), "silu")
    run(model, steps=2)
    loss = mean_square(model(data()))
    model[1].operand.data.mul_(2)
    with pytest.raises(PlannerError, match="1:silu"):
        loss.backward()


def test_the_collector_rests_only_during_the_forward():
    seen = []
    model = dropping(
        network(lambda layer, h: seen.append(gc.isenabled()) or gated(layer, h)), "silu"
    )
    seen.clear()
    with pytest.raises(RuntimeError):
        model(data()[:, :3])
    one_step(model, 0)
    assert gc.isenabled() and seen == [False] * LAYERS


@pytest.mark.parametrize("users", [None, 0, 5000])
def test_the_collector_overlooks_a_tape_and_a_graph_only_while_they_live(users):
    model, before = dropping(network(gated), "silu"), gc.get_threshold()
    one_step(model, 0)
    gc.collect()
    try:
        losses = [mean_square(model(data(number))) for number in range(2)]
        assert gc.get_threshold()[0] > before[0]
        if users is not None:
            gc.set_threshold(users)
        while losses:
            losses.pop().backward()
        assert gc.get_threshold() == (before[0] if users is None else users, *before[1:])
    finally:
        gc.set_threshold(*before)
