"""Forwards that run under autocast, modes, and the user's own checkpoints and hooks."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from planner import PlannerError, PlanWarning
from tests import models
from tests.meter import assert_holds, assert_same, mean_square, train
from tests.rig import WIDE, assert_exact, data, network, one_step, planned, run


class CoarseProducts(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        return result.half().float() if op is torch.ops.aten.addmm.default else result


class CoarseOperands(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.addmm.default:
            args = [operand.half().float() for operand in args]
        return op(*args, **(kwargs or {}))


class CountingCalls(TorchFunctionMode):
    calls = 0

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.calls += 1
        result = func(*args, **(kwargs or {}))
        return result + self.calls if func is F.linear else result


def lossy_hooks():
    return saved_tensors_hooks(lambda t: t.detach().half(), lambda t: t.float())


def bfloat16():
    return torch.autocast("cpu", torch.bfloat16)


def projection(layer):
    layer.projection = nn.Linear(WIDE, WIDE)


def around_forward(context):
    def step(model, number):
        with context():
            loss = mean_square(model(data(number)) + model(data(7)))
        loss.backward()
        return loss

    return step


CONTEXTS = [bfloat16, CoarseProducts, CountingCalls, lambda: torch.device("cpu")]


@pytest.mark.parametrize("context", CONTEXTS)
def test_a_context_around_the_model(context):
    assert_exact(network, around_forward(context))


@pytest.mark.slow
@pytest.mark.parametrize("context", [*CONTEXTS, torch.no_grad, lossy_hooks, save_on_cpu])
def test_a_context_inside_the_model(context):
    def twist(layer, h):
        with context():
            inside = layer.projection(layer.projection(h).cos())
        return h * inside.float().sin()

    assert_exact(lambda: network(twist, projection))


@pytest.mark.parametrize("where", ["around", "inside"])
def test_what_a_dispatch_mode_changes_is_not_rebuilt_from_its_autograd_node(where):
    def twist(layer, h):
        with CoarseOperands() if where == "inside" else nullcontext():
            return layer.projection(h)

    pin = {"*": "keep", "[0-2].projection:addmm": "checkpoint"}
    step = around_forward(CoarseOperands) if where == "around" else one_step
    plan = assert_exact(lambda: network(twist, projection), step, None, budget="150%", pin=pin)
    assert any(decision.grad_fn for decision in plan.decisions) == (where == "around")


@pytest.mark.parametrize("context", [lossy_hooks, save_on_cpu])
def test_hooks_around_the_model_win_and_it_says_so(context):
    with pytest.warns(PlanWarning, match="saves no memory") as caught:
        results = run(planned(network()), around_forward(context))
    assert len(caught) == 1
    assert_same(results, run(network(), around_forward(context)))


@pytest.mark.parametrize("reentrant", [False, True])
def test_the_users_own_checkpoint(reentrant):
    def twist(layer, h):
        return checkpoint(lambda t: F.dropout(layer.projection(t)), h, use_reentrant=reentrant)

    assert_exact(lambda: network(twist, projection))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_checkpointing_already_switched_on_in_transformers():
    def build():
        job = models.llama(use_cache=False)
        job.model.gradient_checkpointing_enable()
        return job

    job = build()
    plan = job.plan("min")
    plan.apply(job.model)
    assert_holds(plan, train(job), train(build()))


def product_slope(layer, h):
    (slope,) = torch.autograd.grad((h[:, :6] + 2).prod(1).sum(), h, create_graph=True)
    return h + slope


SENSITIVE = {
    "svdvals": lambda layer, h: h * torch.linalg.svdvals(h.detach()),
    "eigvalsh": lambda layer, h: h * torch.linalg.eigvalsh((h.T @ h).detach()).sqrt(),
    "matrix norm": lambda layer, h: h / torch.linalg.norm(h.detach(), 2),
    "broadcast matmul": lambda layer, h: (
        h.detach()[None, :8, :8] @ h.view(48, WIDE, 8).mT
    ).reshape(h.shape),
    "derivative of prod": product_slope,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SENSITIVE)
def test_calls_that_a_dispatch_mode_would_change(name):
    assert_exact(lambda: network(SENSITIVE[name]))


def test_such_a_call_on_an_untraced_path_is_refused():
    model = planned(network())
    model[1].twist = SENSITIVE["svdvals"]
    with pytest.raises(PlannerError, match=r"1 computes a matrix decomposition"):
        one_step(model, 0)


def test_a_frozen_attention_layer_keeps_its_fast_path():
    def teacher(layer):
        layer.teacher = nn.TransformerEncoderLayer(WIDE, 2, 8, batch_first=True).eval()

    def twist(layer, h):
        with torch.no_grad():
            hint = layer.teacher(h.view(48, 8, WIDE))
        return h * hint.view_as(h)

    assert_exact(lambda: network(twist, teacher))
