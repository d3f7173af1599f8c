"""Module regions, and custom ops on the tape."""

import random
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from passes.actions.module_checkpoint.nodes import regions_in
from passes.torch_compat.autograd import active_pack_hook
from planner import BudgetError, Plan, PlannerError
from tests import models
from tests.meter import Job, assert_holds, assert_same, seed, train
from tests.rig import data, network, plan_for


class RawSquare(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = torch.empty_like(x)
        np.square(x.detach().numpy(), out=result.numpy())
        ctx.save_for_backward(x)
        return result

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0]


class RawEarly(RawSquare):
    """Under `checkpoint` its backward frees the saved tensor early, which no estimate shows."""

    @staticmethod
    def backward(ctx, gradient):
        return gradient / (1 + ctx.saved_tensors[0].abs()).square()


class Block(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.up, self.down, self.inner = nn.Linear(16, 96), nn.Linear(96, 16), inner
        self.drop, self.scale = nn.Dropout(0.1), 0.1

    def forward(self, x):
        return x + self.drop(self.down(self.inner(self, self.scale * self.up(x))))


def raw(block, x):
    return RawSquare.apply(x)


def raw_early(block, x):
    return RawEarly.apply(x)


def force(block, x):
    return torch.autograd.grad(x.tanh().square().sum(), x, create_graph=True)[0]


def smooth(block, x):
    return x.tanh().sigmoid()


def stack(inner, depth=6):
    seed(0)
    return Job(nn.Sequential(*(Block(inner) for _ in range(depth))), torch.randn(1024, 16))


def every_block(job):
    for block in getattr(job.model, "layers", job.model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    return job


@pytest.mark.slow
@pytest.mark.parametrize("inner", [raw, raw_early, force])
def test_where_a_tape_cannot_go_the_least_is_that_of_checkpointing(inner):
    job = stack(inner)
    plan = job.plan("min")
    plan.apply(job.model)
    run = train(job)
    assert_same(run.results, train(stack(inner)).results)
    assert run.peak <= plan.budget_bytes and run.peak <= train(every_block(stack(inner))).peak


def test_no_more_modules_are_checkpointed_than_the_budget_asks_for():
    job = stack(raw)
    plan = job.plan("65%")
    plan.apply(job.model)
    assert_holds(plan, train(job), train(stack(raw)))
    assert 0 < len(regions_in(plan)) < 5 and not regions_in(stack(smooth).plan("65%"))


def test_the_comparison_is_near_what_checkpointing_measures():
    plan = models.encoder().plan("100%")
    assert plan.checkpointing_peak_bytes == pytest.approx(
        train(every_block(models.encoder())).peak, rel=0.1
    )
    assert "Checkpointing every block" in str(plan) and "<td>Budget" in plan._repr_html_()


CALLS, PRIVATE = [], torch.Generator()
EFFECTS = {
    "an attribute": lambda block, x: setattr(block, "calls", getattr(block, "calls", 0) + 1),
    "a global": lambda block, x: CALLS.append(1),
    "a weight": lambda block, x: block.down.bias.data.mul_(0.9),
    "Python's generator": lambda block, x: random.random(),
    "a private generator": lambda block, x: torch.rand(1, generator=PRIVATE),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EFFECTS)
def test_a_module_with_a_side_effect_is_no_region(name):
    def inner(block, x):
        EFFECTS[name](block, x)
        return smooth(block, x)

    with pytest.raises(BudgetError, match="0 cannot be checkpointed whole, since it"):
        stack(inner).plan("60%", regions="modules")


class Adapted(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = stack(raw, depth=3).model

    def forward(self, x):
        weights = {name: 0.9 * weight for name, weight in self.inner.named_parameters()}
        return torch.func.functional_call(self.inner, weights, (x,))


def test_a_module_that_is_called_with_other_weights_is_no_region():
    job, plain = (Job(Adapted(), torch.randn(1024, 16)) for _ in range(2))
    plan = job.plan("min")
    plan.apply(job.model)
    assert_holds(plan, train(job), train(plain))
    assert "change after its call" in " ".join(job.plan("min", regions="modules").notes)


CHANGES = {
    "mode": lambda block: block.eval(),
    "hook": lambda block: block.up.register_forward_hook(lambda *_: None),
    "attribute": lambda block: setattr(block, "scale", 0.2),
    "result": lambda block: block.up.weight.data.mul_(2),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_before_backward_is_an_error(name):
    job = stack(smooth, 3)
    job.plan("min", regions="modules").apply(job.model)
    output = job.forward()
    CHANGES[name](job.model[0])
    with pytest.raises(PlannerError, match="Discard this step's gradients"):
        output.sum().backward()


def test_a_side_effect_that_the_sample_did_not_show_is_an_error():
    job = stack(
        lambda block, x: smooth(block, x) if len(x) > 9 else x * (setattr(block, "seen", 1) or 2), 3
    )
    job.plan("min", regions="modules").apply(job.model)
    with pytest.raises(PlannerError, match="which it did not on the sample"):
        job.model(torch.randn(2, 16))


PROGRAM = """
import sys
sys.modules.update(planner=None, passes=None, cost_models=None)
import torch
{code}
model, batch = torch.load(sys.argv[1], weights_only=False)
torch.set_num_threads(1)
torch.manual_seed(0)
with torch.profiler.profile(profile_memory=True) as profiler:
    apply(model)(batch).square().mean().backward()
level = peak = 0
for event in sorted(profiler.profiler.kineto_results.events(), key=lambda each: each.start_ns()):
    level += event.nbytes()
    peak = max(peak, level)
torch.save([peak, [p.grad for p in model.parameters()]], sys.argv[1])
"""


@pytest.mark.slow
def test_a_plan_of_modules_is_stock_torch(tmp_path):
    job, path = models.encoder(), tmp_path / "model.pt"
    plan = job.plan("60%", regions="modules", optimizer="none")
    plan.save(tmp_path / "plan.yaml")
    assert Plan.load(tmp_path / "plan.yaml").code() == plan.code()
    torch.save([job.model, job.batch], path)
    subprocess.run([sys.executable, "-c", PROGRAM.format(code=plan.code()), path], check=True)
    peak, gradients = torch.load(path)
    seed(0)
    job.loss_fn(job.forward()).backward()
    assert_same(gradients, [p.grad for p in job.model.parameters()])
    assert 0.8 * plan.budget_bytes < peak + job.resident_bytes() <= plan.budget_bytes
    with pytest.raises(PlannerError, match="regions='modules'"):
        models.encoder().plan("60%").code()


def test_a_plan_of_modules_is_edited_and_priced_again(run, tmp_path):
    assert run("model.py", "--budget=70%", "--regions=modules", "-o=plan.yaml")[0] == 0
    assert run("check", "model.py", "plan.yaml", "--verify")[0] == 0
    file = tmp_path / "plan.yaml"
    file.write_text(file.read_text().replace("action: checkpoint", "action: keep"))
    status, said = run("check", "model.py", "plan.yaml")
    assert status == 1 and "over its budget" in said
    assert "def apply(model)" in run("model.py", "--budget=70%", "--regions=modules", "--code")[1]


@torch.library.custom_op("tests::jitter", mutates_args=())
def jitter(x: torch.Tensor) -> torch.Tensor:
    """It draws without saying so, and takes scratch memory."""
    return (x + torch.rand(4, *x.shape).sum(0)).contiguous()


jitter.register_fake(torch.empty_like)
jitter.register_autograd(lambda ctx, gradient: gradient)


def test_a_pure_custom_op_goes_on_the_tape():
    def inner(block, x):
        return jitter(x)

    job = stack(inner)
    plan = job.plan("min")
    plan.apply(job.model)
    assert_holds(plan, train(job), train(stack(inner)))
    assert any("jitter" in d.node and d.action == "checkpoint" for d in plan.decisions)


class OnItsContext(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = x.cos()
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.slope


def test_tensors_on_a_functions_context_count_until_the_loss_is_replaced():
    def build():
        job = stack(lambda block, x: OnItsContext.apply(x), 2)
        job.loss_fn = lambda output: output.repeat(1, 40).exp().detach().mean() * output.mean()
        return job

    job = build()
    plan = job.plan("min")
    plan.apply(job.model)
    assert_holds(plan, train(job), train(build()))


def test_an_error_inside_a_region_leaves_no_hooks_on():
    def twist(layer, h):
        if len(h) == 3:
            raise KeyError("bad batch")
        return h

    model = network(twist)
    plan_for(model, regions="modules").apply(model)
    with pytest.raises(KeyError, match="bad batch") as caught:
        model(data(rows=3))
    assert caught.value and active_pack_hook() is None
