"""Compiling a model that has a plan. Parts that were compiled before are among the opaque tests."""

import shutil
import warnings
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.utils.checkpoint import checkpoint

from planner import BudgetError, Plan, PlanWarning, measure, within
from tests import models
from tests.meter import Job, assert_same, seed, train

UNFUSED = "aot_eager_decomp_partition"
INDUCTOR = pytest.param(
    "inductor", marks=pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
)
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:Using `torch.compile")]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


class Block(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(16), nn.Dropout(rate)
        self.up, self.down = nn.Linear(16, 96), nn.Linear(96, 16)

    def forward(self, x):
        return x + self.down(self.drop(self.up(self.norm(x)).sin()).tanh())


def stack(rate=0.3, dtype=torch.float32):
    seed(0)
    model = nn.Sequential(*(Block(rate) for _ in range(5)))
    return Job(model.to(dtype), torch.randn(1024, 16, dtype=dtype), lambda y: y.square().mean())


def compiled(job, form, backend):
    if form == "whole":
        job.model = torch.compile(job.model, backend=backend)
    elif form == "whole in place":
        job.model.compile(backend=backend)
    for number, block in enumerate(job.model if "blocks" in form else ()):
        if form == "blocks in place":
            block.compile(backend=backend, fullgraph=True)
        else:
            job.model[number] = torch.compile(block, backend=backend)
    return job


def warm_up(job):
    """Compiling allocates too."""
    job.loss_fn(job.forward()).backward()
    job.model.zero_grad()
    return job


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


class Captures(list):
    """A backend that notes the graphs of forward and backward, which decide a compiler's bits."""

    def __call__(self, module, inputs):
        def note(graph, inputs):
            self.append([(node.op, str(node.target)) for node in graph.graph.nodes if node.args])
            return make_boxed_func(graph)

        cut = min_cut_rematerialization_partition
        return aot_autograd(fw_compiler=note, partition_fn=cut)(module, inputs)


class Checkpointed(Block):
    """As transformers and diffusers do it."""

    def __init__(self):
        super().__init__(0.3)
        self.norm, self.gradient_checkpointing = nn.LayerNorm(16), True
        self._gradient_checkpointing_func = partial(checkpoint, use_reentrant=False)

    def forward(self, x):
        return self._gradient_checkpointing_func(super().forward, x)


def compiled_step(order, backend, is_planned, block=lambda: Block(0.3), **options):
    torch.compiler.reset()
    seed(0)
    model = nn.Sequential(*(nn.Sequential(block()) for _ in range(3)))
    job = Job(model, torch.randn(1024, 16), lambda y: y.square().mean())
    budgeted = within("min", **options) if is_planned and "within" in order else lambda f: f
    if is_planned and "within" not in order:
        job.plan("min", **options).apply(model)
    compiled(job, "whole" if "model" in order else "blocks" * ("blocks" in order), backend)
    step = budgeted(lambda batch: job.loss_fn(job.model(batch)))
    step = torch.compile(step, backend=backend, fullgraph=True) if "step" in order else step
    for _ in range(3):
        step(job.batch).backward()
    return [parameter.grad for parameter in model.parameters()]


ORDERS = ["model", "blocks", "step", "within a model", "within as a step"]


@pytest.mark.parametrize(
    "order, options",
    [
        *((order, {}) for order in ORDERS),
        ("blocks", {"block": Checkpointed}),
        ("within a model", {"block": Checkpointed}),
        ("blocks", {"regions": "modules", "pin": {"*.0.up": "checkpoint"}}),
    ],
)
def test_by_default_a_plan_changes_nothing_that_is_compiled(order, options):
    planned, plain = Captures(), Captures()
    with pytest.warns(PlanWarning) as caught:
        compiled_step(order, planned, True, **options)
    compiled_step(order, plain, False, **options)
    assert planned == plain != []
    said = " ".join(str(warning.message) for warning in caught)
    assert "saves no memory inside code" in said and "without a call of its forward" not in said


@pytest.mark.filterwarnings("ignore::planner.PlanWarning")
@pytest.mark.parametrize("backend", [INDUCTOR])
def test_inductor_keeps_its_bits_unless_asked(backend):
    def gradients(is_planned, **options):
        with torch.autocast("cpu", torch.bfloat16):
            return compiled_step("blocks", backend, is_planned, **options)

    plain = gradients(False)
    assert_same(gradients(True), plain)
    assert not all(map(torch.equal, gradients(True, exact=False), plain))


def test_within_holds_both_promises_for_compiled_blocks():
    def run(budget):
        seed(0)
        model = nn.Sequential(*(Block(0) for _ in range(5)))
        for block in model:
            block.norm = nn.LayerNorm(16)
            block.compile(backend=UNFUSED)
        job = warm_up(Job(model, torch.randn(1024, 16), lambda y: y.square().mean()))
        if budget:
            model.forward = within(budget, loss_fn=job.loss_fn)(model.forward)
        return train(warm_up(job))

    plain = run(None)
    planned = run(budget := int(0.7 * plain.peak))
    assert_same(planned.results, plain.results)
    assert planned.peak <= budget


def test_planning_does_not_change_which_graphs_later_calls_run():
    def run(is_planned):
        torch.compiler.reset()
        ran, job = [], stack(0)

        def backend(module, inputs):
            is_dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
            return lambda *args: ran.append(is_dynamic) or module(*args)

        compiled(job, "blocks in place", backend)
        with torch._dynamo.config.patch(recompile_limit=4):
            if is_planned:
                job.plan("100%").apply(job.model)
            ran.clear()
            for rows in (256, 256, 100):
                job.model(job.batch[:rows]).sum().backward()
                job.model.zero_grad()
        return ran

    assert run(True) == run(False) == [False] * 10 + [True] * 5


def test_a_saved_plan_says_that_it_is_not_exact(tmp_path):
    stack().plan("45%", exact=False).save(tmp_path / "plan.yaml")
    plan = Plan.load(tmp_path / "plan.yaml")
    assert not plan.assumptions.exact and "exact=False" in str(plan)


@pytest.mark.parametrize("form", ["whole", "whole in place", "blocks", "blocks in place"])
def test_the_plan_reaches_the_graph_and_changes_no_result(form):
    plain, job = train(warm_up(compiled(stack(), form, UNFUSED))), stack()
    plan = job.plan("45%", exact=False)
    plan.apply(job.model)
    with pytest.warns(PlanWarning, match="budget is not guaranteed"):
        warm_up(compiled(job, form, UNFUSED))
    before, run = graphs(), train(job)
    assert graphs() == before, "it compiles again in every step"
    assert_same(run.results, plain.results)
    assert run.peak <= 0.7 * plain.peak
    # An unplanned model gets none of the planned graphs.
    assert train(warm_up(compiled(stack(), form, UNFUSED))).peak == plain.peak


@pytest.mark.filterwarnings("ignore::planner.PlanWarning")
@pytest.mark.parametrize("backend", ["aot_eager", UNFUSED, INDUCTOR])
@pytest.mark.parametrize("form", ["whole", "blocks"])
def test_gradients_through_dropout_match_finite_differences(form, backend):
    job = stack(dtype=torch.float64)
    job.plan("45%", exact=False).apply(job.model)
    compiled(job, form, backend)
    parameters = list(job.model.parameters())
    direction = [torch.randn_like(parameter) for parameter in parameters]

    def loss_after_moving(distance):
        with torch.no_grad():
            for parameter, step in zip(parameters, direction, strict=True):
                parameter += distance * step
        seed(5)
        return job.loss_fn(job.forward())

    # This setting alone makes the compiler draw masks again.
    with torch._functorch.config.patch(activation_memory_budget=0.3):
        loss, state = loss_after_moving(0), torch.get_rng_state()
        gradients = torch.autograd.grad(loss, parameters)
        assert torch.equal(state, torch.get_rng_state())
        difference = (loss_after_moving(1e-6) - loss_after_moving(-2e-6)).item() / 2e-6
    slope = sum((g * step).sum() for g, step in zip(gradients, direction, strict=True))
    assert slope.item() == pytest.approx(difference, rel=1e-5)


@pytest.mark.parametrize("backend", [INDUCTOR])
def test_measure_gives_the_peak_of_a_model_that_was_passed_compiled(backend):
    job = compiled(stack(0), "whole", backend)
    plain, plan = train(warm_up(job)).peak, job.plan("45%", exact=False)
    plan.apply(job.model)
    with pytest.warns(PlanWarning, match="planner.measure"):
        measured = measure(job.model, job.batch, loss_fn=job.loss_fn).peak_bytes
    assert measured == pytest.approx(train(warm_up(job)).peak, rel=0.01)
    assert measured < 0.8 * plain


def test_a_backend_that_cannot_recompute_is_not_silent():
    job = stack()
    job.plan("45%", exact=False).apply(job.model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled(job, "whole", "eager").forward()
    assert any("over its budget" in str(warning.message) for warning in caught)


def test_what_compiled_code_cannot_do_is_named(tmp_path):
    job = stack()
    job.plan("60%", recompute=False, offload_dir=tmp_path, exact=False).apply(job.model)
    with warnings.catch_warnings(record=True, action="always") as caught:
        compiled(job, "blocks", UNFUSED).forward()
    assert any("cannot follow this plan in offloading" in str(each.message) for each in caught)


def test_one_whole_graph_is_refused_for_training_but_not_for_evaluation():
    job = stack()
    job.plan("45%", exact=False).apply(job.model)
    model = torch.compile(job.model, backend="eager", fullgraph=True)
    with torch.no_grad():
        assert_same(model.eval()(job.batch), stack().model.eval()(job.batch))
    with pytest.raises(Exception, match="Use fullgraph=True on its blocks"):
        model.train()(job.batch)


def test_torchs_own_layers_compiled_in_place():
    """torch 2.14 compiles them. Before, they stay eager, and so keep the budget."""
    job = models.mlp()
    plan = job.plan("50%", exact=False)
    plan.apply(job.model)
    for block in job.model:
        block.compile(backend=UNFUSED)
    before = graphs()
    with warnings.catch_warnings(record=True, action="always", category=PlanWarning) as caught:
        peak = train(warm_up(job)).peak
    is_compiled = graphs() > before
    assert any("budget is not guaranteed" in str(each.message) for each in caught) == is_compiled
    assert peak <= (0.7 * plan.baseline_peak_bytes if is_compiled else plan.budget_bytes)


def test_a_function_that_is_compiled_after_planning_is_not_silent():
    job = stack()
    job.plan("min", exact=False).apply(job.model)
    job.forward()
    for block in job.model:
        block.forward = torch.compile(block.forward, backend=UNFUSED)
    with pytest.warns(PlanWarning, match="over its budget"):
        train(job)


@pytest.mark.parametrize("backend", [INDUCTOR])
def test_a_refusal_for_compiled_blocks_names_the_other_order(backend):
    with pytest.raises(BudgetError, match="exact=False and compile afterwards") as refusal:
        compiled(stack(0), "blocks", backend).plan("30%")
    assert "bfloat16" not in str(refusal.value), "kernels for float32 were given narrower tensors"
