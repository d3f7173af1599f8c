"""Training loops that do more than forward, backward and step."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from passes.torch_compat.autograd import active_pack_hook
from planner import PlannerError, PlanWarning
from tests import models
from tests.meter import allocator_levels, assert_same, mean_square, train
from tests.rig import (
    ROWS,
    WIDE,
    assert_exact,
    data,
    network,
    one_step,
    plan_for,
    planned,
    run,
    with_actions,
)


def noisy():
    def setup(layer):
        layer.gains, layer.chosen = nn.Parameter(torch.rand(2, WIDE)), 0
        layer.register_buffer("shift", torch.zeros(WIDE))

    def twist(layer, h):
        return F.dropout(h * layer.gains[layer.chosen], 0.2, layer.training) + layer.shift

    return network(twist, setup)


def changing(change):
    def step(model, number):
        loss = mean_square(model.train()(data(number)))
        for layer in model:
            change(layer)
        loss.backward()
        return loss

    return step


def two_forwards(model, number):
    (model(data(number)) * model(data(8))).mean().backward()


def accumulation(model, number):
    return [one_step(model, number + part).detach() for part in range(3)]


def retained_graph(model, number):
    output = model(data(number))
    output.mean().backward(retain_graph=True)
    output.std().backward(retain_graph=True)
    mean_square(output).backward()


def partial_gradients(model, number):
    x = data(number).requires_grad_()
    return list(torch.autograd.grad(mean_square(model(x)), [x, model[2].gains]))


def failure_and_retry(model, number):
    def fail(*_):
        raise KeyboardInterrupt

    for hooked in (model[3].expand.register_forward_hook, model[2].gains.register_hook):
        with hooked(fail), pytest.raises(KeyboardInterrupt):
            one_step(model, number)
        assert active_pack_hook() is None and not torch._C._len_torch_dispatch_stack()
    model.zero_grad()
    return one_step(model, number)


LOOPS = {
    "eval before backward": changing(lambda layer: layer.eval()),
    "adapter switched": changing(lambda layer: setattr(layer, "chosen", 1 - layer.chosen)),
    "hook added": changing(lambda m: m.expand.register_forward_hook(lambda _, a, out: out * 0.9)),
    "small buffer changed": changing(lambda layer: layer.shift.add_(0.1)),
    "two forwards": two_forwards,
    "accumulation": accumulation,
    "retained graph": retained_graph,
    "autograd.grad": partial_gradients,
    "failure and retry": failure_and_retry,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_loop(name):
    assert_exact(noisy, LOOPS[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", LOOPS)
def test_loop_when_offloaded(name, tmp_path):
    assert_exact(noisy, LOOPS[name], recompute=False, offload_dir=tmp_path)


def test_an_untraced_edit_of_one_element_in_a_module_that_is_not_recorded():
    def patch(module, args):
        args[0][5, 7] = 3.0

    def build():
        return network(
            lambda m, h: m.tap(h * 2), lambda m: m.add_module("tap", nn.Linear(WIDE, WIDE))
        )

    def step(model, number):
        with model[0].tap.register_forward_pre_hook(patch):
            return one_step(model, number)

    plan = with_actions(plan_for(build(), "100%"), {"0:mul": "checkpoint"})
    assert_same(run(plan.apply(build()), step), run(build(), step))


def test_double_backward():
    def step(model, number):
        x = data(number).requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        mean_square(slope).backward()

    assert_exact(noisy, step, saves=None)


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
def test_torch_func_inside_the_model(transform):
    class Field(nn.Module):
        def forward(self, h):
            return transform(lambda t: t.cos().sum())(h[:, :4]).mean()

    assert_exact(
        lambda: network(lambda m, h: h * m.field(h), lambda m: m.add_module("field", Field()))
    )


def test_torch_func_around_the_model():
    def per_sample_gradients(model):
        def loss(weights, x):
            return torch.func.functional_call(model, weights, x).sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(model.state_dict(), data(rows=4))

    with pytest.warns(PlanWarning, match="torch.func"):
        gradients = per_sample_gradients(planned(network()))
    assert_same(gradients, per_sample_gradients(network()))


def test_torch_func_on_an_untraced_path_is_refused():
    model = planned(network())
    model[1].twist = lambda layer, h: torch.func.grad(torch.sum)(h)
    with pytest.raises(PlannerError, match=r"^1 uses torch\.func"):
        one_step(model, 0)


@pytest.mark.parametrize("offloaded", [False, True])
def test_a_graph_dropped_without_backward_frees_everything(offloaded, tmp_path):
    model = planned(noisy(), **({"recompute": False, "offload_dir": tmp_path} if offloaded else {}))
    x = data()
    levels = allocator_levels(lambda: model(x).shape)
    assert max(levels) > 0 == levels[-1]


@pytest.mark.parametrize("action", ["keep", "checkpoint", "offload"])
def test_autograds_error_for_a_saved_tensor_changed_in_place(action, tmp_path):
    model, seen = network(), []
    options = {"recompute": False, "offload_dir": tmp_path} if action == "offload" else {}
    plan = plan_for(model, "80%" if action == "keep" else "min", **options)
    layer = next(d.module for d in plan.decisions if d.action == action and "tanh" in d.node)
    plan.apply(model)[int(layer)].shrink.register_forward_pre_hook(lambda _, a: seen.append(a[0]))
    loss = model(data()).sum()
    seen[0].detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation") as caught:
        loss.backward()
    assert type(caught.value) is RuntimeError


@pytest.mark.parametrize(
    ("alias", "saying"),
    [(torch.detach, "modified by an inplace"), (lambda p: p.data, "other values")],
)
def test_a_weight_that_a_replay_needs_may_not_change_before_backward(alias, saying):
    model = planned(network())
    loss = model(data()).sum()
    alias(model[1].expand.bias).add_(1)
    with pytest.raises(PlannerError, match=rf"[12][.:].*{saying}"):
        loss.backward()


@pytest.mark.parametrize("rows", [1, 77, ROWS + 50])
def test_other_batch_sizes_stay_exact(rows):
    assert_exact(noisy, lambda model, n: model(data(n, rows)).sum().backward(), saves=None)


@pytest.mark.parametrize("budget", ["min", "100%"])
def test_a_step_that_holds_more_than_planned_warns_once(budget):
    model = planned(noisy(), budget=budget)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rows in (ROWS, ROWS // 2, 2 * ROWS, 3 * ROWS):
            model(data(rows=rows))
            assert bool(caught) == (rows > ROWS)
    assert [(w.category, w.filename) for w in caught] == [(PlanWarning, __file__)]


def test_a_heavier_branch_warns_even_where_nothing_is_recomputed():
    model = planned(network(), budget="100%")
    model[2].twist = lambda layer, h: h.exp().sigmoid()
    with pytest.warns(PlanWarning, match="in 26 ops, where the planned one makes .* in 24"):
        model(data())


def test_a_padded_batch_after_an_unpadded_sample_stays_exact():
    job = models.llama(padded=True)
    models.llama().plan("70%").apply(job.model)
    with warnings.catch_warnings(action="ignore", category=PlanWarning):
        run, plain = train(job), train(models.llama(padded=True))
    assert_same(run.results, plain.results)
    assert run.peak < 0.75 * plain.peak
