"""Forwards with side effects, and with randomness."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.meter import assert_same
from tests.rig import (
    LAYERS,
    WIDE,
    assert_exact,
    data,
    network,
    one_step,
    plan_for,
    run,
    with_actions,
)


def inner(make):
    return lambda layer, h: layer.inner(h), lambda layer: setattr(layer, "inner", make())


def buffer(*shape):
    return lambda layer: layer.register_buffer("memory", torch.ones(shape))


def observed(make):
    return lambda layer: setattr(layer, "observed", make())


def read_then_update(layer, h):
    out = h - layer.memory
    layer.memory.lerp_(h.detach(), 0.3)
    return out


def update_then_read(layer, h):
    layer.memory.data.mul_(0.9).add_(h.detach(), alpha=0.1)
    return h - layer.memory


def count_calls(layer, h):
    layer.observed += 1
    return h * layer.observed


def grow_a_cache(layer, h):
    layer.observed.append(h[:2].detach().clone())
    return h + torch.cat(layer.observed).mean(0)


def overwrite_after_reading(layer, h):
    scratch = h * 2
    out = scratch + h
    scratch[:, ::2] = 0
    return out * scratch.add_(1)


def private_noise(layer, h):
    return h * torch.rand(h.shape, generator=layer.generator)


def reuse_a_numpy_array(layer, h):
    layer.array[:] = np.random.rand(WIDE)
    out = h + torch.from_numpy(layer.array)
    layer.array[:] = 0
    return out


INGREDIENTS = {
    "batch norm": inner(lambda: nn.BatchNorm1d(WIDE, momentum=None)),
    "spectral norm": inner(lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDE, WIDE))),
    "spectral norm by hook": inner(lambda: nn.utils.spectral_norm(nn.Linear(WIDE, WIDE))),
    "buffer read, then updated": (read_then_update, buffer(384, WIDE)),
    "buffer updated, then read": (update_then_read, buffer(384, WIDE)),
    "counter": (count_calls, observed(int)),
    "growing cache": (grow_a_cache, observed(list)),
    "overwritten after reading": (overwrite_after_reading, None),
    "reshaped in place": (lambda layer, h: (h * 2).unsqueeze_(0).squeeze_(0), None),
    "dropout": (lambda layer, h: F.dropout(h, 0.3), None),
    "rrelu fills a saved tensor": (lambda layer, h: F.rrelu(h, training=True), None),
    "private generator": (private_noise, lambda m: setattr(m, "generator", torch.Generator())),
    "python random": (lambda layer, h: h * random.random(), None),
    "numpy random": (reuse_a_numpy_array, lambda m: setattr(m, "array", np.zeros(WIDE, "f"))),
    "reseeding": (lambda layer, h: h * torch.rand(h.shape, generator=torch.manual_seed(3)), None),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INGREDIENTS)
def test_ingredient(name):
    assert_exact(lambda: network(*INGREDIENTS[name]))


@pytest.mark.slow
@pytest.mark.parametrize("name", INGREDIENTS)
def test_ingredient_when_offloaded(name, tmp_path):
    assert_exact(lambda: network(*INGREDIENTS[name]), recompute=False, offload_dir=tmp_path)


def test_a_second_forward_may_overwrite_what_the_first_one_read():
    def step(model, number):
        loss = (model(data(number)) * model(data(9))).mean()
        loss.backward()
        return loss

    assert_exact(lambda: network(update_then_read, buffer(384, WIDE)), step)


def test_an_input_changed_in_place():
    def build():
        model = network()
        for layer in model:
            layer.register_forward_pre_hook(lambda _, args: (args[0].mul_(0.5),))
        return model

    assert_exact(build)


def test_a_loss_stashed_on_the_module():
    def stash(layer, h):
        layer.penalty = h.cos().mean()
        return h

    def step(model, number):
        loss = model(data(number)).mean() + sum(layer.penalty for layer in model)
        loss.backward()
        return loss

    assert_exact(lambda: network(stash), step)


def test_hooks_fire_once():
    def step(model, number):
        fired, module = [], model[1].expand
        with (
            module.register_forward_pre_hook(lambda *_: fired.append("before")),
            module.register_forward_hook(lambda *_: fired.append("after")),
            module.register_full_backward_hook(lambda *_: fired.append("backward")),
            module.weight.register_hook(lambda _: fired.append("gradient")),
        ):
            one_step(model, number)
        assert len(fired) == 4
        return fired

    assert_exact(network, step)


def test_keeping_one_random_op_does_not_shift_the_next():
    def twist(layer, h):
        return h * torch.rand_like(h) * torch.randn_like(h)

    actions = {f"{layer}:randn_like": "checkpoint" for layer in range(LAYERS)}
    edited = with_actions(plan_for(network(twist), "100%"), actions)
    assert_same(run(edited.apply(network(twist))), run(network(twist)))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(384, WIDE), (6, WIDE, 64), (8, WIDE, 3, 16), (384, WIDE, 1, 1)])
@pytest.mark.parametrize("transposed", [False, True])
def test_batch_norm_replayed_from_its_statistics(shape, transposed):
    def setup(layer):
        layer.norm = (nn.BatchNorm2d if len(shape) == 4 else nn.BatchNorm1d)(WIDE)
        nn.init.normal_(layer.norm.weight), nn.init.normal_(layer.norm.bias)

    def twist(layer, h):
        x = h.view(shape)
        return layer.norm(x.mT.contiguous().mT if transposed else x).reshape(h.shape)

    plan = plan_for(network(twist, setup), "min")
    assert {d.node: d.action for d in plan.decisions}["1.norm:batch_norm"] == "checkpoint"
    assert_same(run(plan.apply(network(twist, setup))), run(network(twist, setup)))


@pytest.mark.slow
@pytest.mark.parametrize("masked_rows", [0, 3])
def test_attention_with_rows_that_are_all_masked(masked_rows):
    def twist(layer, h):
        heads, mask = h.view(2, 2, -1, WIDE), torch.ones(96, 96, dtype=torch.bool).tril()
        mask[:masked_rows] = False
        return F.scaled_dot_product_attention(heads, heads, heads, mask, 0.1).view_as(h)

    plan = assert_exact(lambda: network(twist))
    assert {d.node: d.action for d in plan.decisions}["1:safe_softmax"] == "checkpoint"
