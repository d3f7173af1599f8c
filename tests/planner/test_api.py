"""Exactness against the unplanned model, and memory against the real allocator."""

import functools
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from passes.actions import REGISTRY
from passes.runtime.policy import Policy
from planner import BudgetError, measure, optimize
from tests import models
from tests.meter import Job, allocator_peak, assert_holds, assert_same, seed, state_of, train
from tests.models import JOBS


@functools.cache
def unplanned(name):
    return train(JOBS[name]())


def train_with(plan, job, **options):
    plan.apply(job.model)
    return train(job, **options)


@pytest.mark.slow
@pytest.mark.parametrize("budget", ["100%", "85%", "72%", "min"])
@pytest.mark.parametrize("name", JOBS)
def test_trains_exactly_within_the_budget(name, budget):
    job, plain = JOBS[name](), unplanned(name)
    plan = job.plan(budget)
    assert_holds(plan, train_with(plan, job), plain)
    assert plain.peak <= plan.baseline_peak_bytes <= 1.02 * plain.peak


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_offloading_alone_meets_a_budget(name, tmp_path):
    job = JOBS[name]()
    plan = job.plan("75%", recompute=False, offload_dir=tmp_path)
    assert {decision.action for decision in plan.decisions} == {"keep", "offload"}
    assert_holds(plan, train_with(plan, job), unplanned(name))
    assert not list(tmp_path.iterdir())


def test_a_cpu_plan_never_offloads_without_a_directory():
    with pytest.raises(BudgetError):
        models.mlp().plan("75%", recompute=False)


def test_decides_node_by_node_within_a_block():
    plan = models.llama().plan("80%")
    first = {d.node: d.action for d in plan.decisions if d.module.startswith("model.layers.0.")}
    assert first["model.layers.0.self_attn:attention"] == "keep"
    assert first["model.layers.0.mlp:mul"] == "checkpoint"


@pytest.mark.slow
def test_an_impossible_budget_names_one_that_works():
    job = models.encoder()
    with pytest.raises(BudgetError, match=r"filled by .*activations") as caught:
        job.plan("1MB")
    least = caught.value.min_budget_bytes
    assert job.plan(re.search(r"works is (\S+)", str(caught.value))[1]).budget_bytes >= least
    plan = job.plan(least)
    assert_holds(plan, train_with(plan, job), unplanned("encoder"))


def test_says_when_no_activation_plan_can_help():
    with pytest.raises(BudgetError, match=r"no activation plan can help.*FSDP"):
        models.mlp().plan("10kB")


def test_a_smaller_batch_fits_too():
    plan = models.mlp().plan("60%")
    run = train_with(plan, models.mlp(rows=901))
    assert run.peak <= plan.budget_bytes
    assert_same(run.results, train(models.mlp(rows=901)).results)


@pytest.mark.parametrize("on_meta", [False, True])
@pytest.mark.parametrize("loss", [F.mse_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss])
def test_counts_a_scalar_loss_that_keeps_a_full_size_storage(loss, on_meta):
    def build():
        model = nn.Sequential(nn.Linear(64, 64), nn.Tanh())
        return Job(model, torch.randn(2048, 64), lambda out: loss(out, out.detach().sign()))

    with torch.device("meta" if on_meta else "cpu"):
        job = build()
    peak = train(build()).peak
    assert peak <= job.plan("100%").predicted_peak_bytes <= (1.5 if on_meta else 1.01) * peak


class Scale(nn.Module):
    def __init__(self, reduce):
        super().__init__()
        self.reduce = reduce

    def forward(self, x):
        return (5 * x).sum() if self.reduce else 5 * x


@pytest.mark.parametrize(("reduce", "gigabytes"), [(False, 9), (True, 6)])
def test_holding_the_output_costs_its_size_and_planning_allocates_nothing(reduce, gigabytes):
    x, plans = torch.empty(750_000_000, device="meta", requires_grad=True), []
    plan = partial(optimize, Scale(reduce), x, "100GB", loss_fn=torch.sum, optimizer="none")
    assert allocator_peak(lambda: plans.append(plan())) < 10**6
    assert plans[0].predicted_peak_bytes == pytest.approx(gigabytes * 10**9, abs=1000)


def wide():
    """Its optimizer sets the peak."""
    job = models.mlp(rows=8)
    job.model = nn.Sequential(nn.Linear(24, 400), nn.Linear(400, 700), nn.Linear(700, 90))
    return job


OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "sgd": torch.optim.SGD,
    "sgd_momentum": partial(torch.optim.SGD, momentum=0.9),
}
INSTANCES = [
    partial(torch.optim.AdamW, amsgrad=True),
    partial(torch.optim.Adam, weight_decay=0.1),
    partial(torch.optim.AdamW, foreach=True),
    partial(torch.optim.AdamW, fused=True),
    partial(torch.optim.SGD, momentum=0.9, nesterov=True),
    torch.optim.RMSprop,
    torch.optim.Adafactor,
]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_counts_a_named_optimizer(name):
    make = OPTIMIZERS[name]
    plan = wide().plan("100%", optimizer=name)
    assert_holds(plan, train_with(plan, wide(), make_optimizer=make), train(wide(), make))


@pytest.mark.slow
@pytest.mark.parametrize("make", INSTANCES)
def test_counts_an_optimizer_instance_without_stepping_it(make):
    job = wide()
    optimizer = make(job.model.parameters())
    plan = job.plan("100%", optimizer=optimizer)
    assert not optimizer.state
    assert_holds(plan, train_with(plan, job, make_optimizer=make), train(wide(), make))


def test_counts_gradients_that_accumulate():
    plan = models.llama().plan("75%", grad_accumulation=True)
    run = train_with(plan, models.llama(), micro_batches=2)
    assert_holds(plan, run, train(models.llama(), micro_batches=2))


def test_traces_under_the_callers_autocast():
    with torch.autocast("cpu", torch.bfloat16):
        plan = models.mlp().plan("70%")
    assert plan.assumptions.autocast == "bfloat16"
    run = train_with(plan, models.mlp(), autocast=torch.bfloat16)
    assert_holds(plan, run, train(models.mlp(), autocast=torch.bfloat16))


@pytest.mark.parametrize("planned", [False, True])
def test_measure_agrees_with_the_allocator_and_changes_nothing(planned):
    job = models.convnet()
    if planned:
        job.plan("75%").apply(job.model)
    before = state_of(job.model)
    measured = measure(job.model, job.batch, loss_fn=job.loss_fn)
    assert_same(state_of(job.model), before)
    assert measured.peak_bytes == pytest.approx(train(job).peak, rel=0.001)
    assert measured.step_seconds > 0


class LayerDrop(nn.Module):
    def __init__(self, skips):
        super().__init__()
        self.layers, self.skips = models.wide().model, skips

    def forward(self, x):
        x = self.layers[0](x)
        for layer in self.layers[1:]:
            x = x if self.skips() else layer(x)
        return x.sin()


@pytest.mark.slow
@pytest.mark.parametrize(
    "skips",
    [
        lambda: torch.rand([]) < 0.4,
        lambda: random.uniform(0, 1) > 0.6,
        lambda: np.random.rand() < 0.4,
    ],
    ids=["torch", "python", "numpy"],
)
def test_layers_that_are_skipped_at_random_all_count(skips):
    def build():
        return Job(LayerDrop(skips), torch.randn(1024, 127))

    job, whole = build(), train(Job(LayerDrop(lambda: False), build().batch)).peak
    plan = job.plan("min")
    assert plan.baseline_peak_bytes == pytest.approx(whole, rel=0.01)
    plan.apply(job.model)
    run = train(job, steps=12)
    assert_same(run.results, train(build(), steps=12).results)
    assert run.peak <= plan.budget_bytes < 0.7 * whole


def test_an_expert_that_the_sample_misses_still_counts():
    class Experts(nn.Module):
        def __init__(self):
            super().__init__()
            self.gate, self.calls = nn.Linear(200, 1), 0
            self.experts = nn.ModuleList(nn.Linear(200, 200) for _ in range(3))

        def forward(self, x):
            self.calls += 1
            return self.experts[int(self.gate(x).sum() * 0 + self.calls) % 3](x)

    job = Job(Experts(), torch.randn(8, 200))
    plan = job.plan("min")
    assert train(job, steps=4).peak <= plan.budget_bytes


def test_the_gradient_of_a_leaf_that_the_forward_makes_lives_as_long_as_the_output():
    class Probed(nn.Linear):
        def forward(self, x):
            y = super().forward(x[:].requires_grad_())
            return y + torch.ones(4, *x.shape).sum()

    def build():
        return Job(Probed(256, 2), torch.ones(512, 256))

    plan = build().plan("100%")
    assert train(build()).peak == pytest.approx(plan.predicted_peak_bytes, rel=0.001)


def test_a_quiet_block_may_call_a_module_that_is_not():
    class Caller(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Sequential(nn.Linear(32, 32))

        def forward(self, x, other):
            return other(self.inner(x))

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            wide = ((nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(4))
            self.wide = nn.ModuleList(nn.Sequential(*layers) for layers in wide)
            self.caller = Caller()

        def forward(self, x):
            for block in self.wide:
                x = self.caller(x, block)
            return x

    def build():
        seed(0)
        return Job(Network(), torch.randn(1024, 32))

    job = build()
    plan = job.plan("75%", pin={"caller": "keep"})
    assert "caller" in Policy(plan, REGISTRY, []).quiet
    plan.apply(job.model)
    assert_holds(plan, train(job), train(build()))


@pytest.mark.parametrize("package", ["planner.networks", "resource.networks"])
def test_a_model_is_left_as_it_was_whatever_its_package_is_called(package):
    kind = type("Net", (torch.nn.Sequential,), {"__module__": package})
    model = kind(torch.nn.Linear(8, 8), torch.nn.Tanh())
    optimize(model, torch.randn(4, 8), "100%")
    assert [parameter.grad for parameter in model.parameters()] == [None, None]


def test_a_small_host_is_shared_out_and_named_when_it_does_not_suffice():
    job, options = models.llama(), {"hardware": "h100", "time_limit": 3}
    roomy, without = job.plan("min", **options), job.plan("min", offload=False, **options)
    assert roomy.predicted_host_bytes > 0 == without.predicted_host_bytes
    assert "On the host" in str(roomy) and "On the host" not in str(without)
    with pytest.raises(BudgetError, match="The host is what does not suffice") as refusal:
        job.plan(roomy.budget_bytes, host_budget=1000, **options)
    least = int(re.search(r"for this budget is .*? \((\d+) bytes", str(refusal.value))[1])
    frugal = job.plan(roomy.budget_bytes, host_budget=least, **options)
    assert 1000 < frugal.predicted_host_bytes <= least <= 1.01 * roomy.predicted_host_bytes
