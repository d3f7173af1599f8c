"""Compiled models, against the same compiled model without a plan."""

import gc
import re
import shutil
import warnings
import weakref
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func, min_cut_rematerialization_partition
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._inductor.output_code import CompiledFxGraph
from torch.utils.checkpoint import checkpoint

from passes.compiled import program, step
from planner import BudgetError, Plan, PlanWarning, measure, within
from tests.meter import Job, assert_same, peaks_of_steps, seed, state_of, train

UNFUSED = "aot_eager_decomp_partition"
needs_a_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:Using `torch.compile")]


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


def compile_in(order, job, backend, plan, budgeted):
    """Returns the step's function."""

    def loss_of(batch):
        return job.loss_fn(job.model(batch))

    if order.startswith("plan"):
        plan(job)
    for form in ("whole in place", "whole", "blocks in place", "blocks"):
        if order.endswith(form) or order.startswith(f"{form},"):
            compiled(job, form, backend)
            break
    if order.endswith("plan"):
        plan(job)
    if order == "within a function":
        return budgeted(torch.compile(loss_of, backend=backend))
    if order == "a function within":
        return torch.compile(budgeted(loss_of), backend=backend)
    return budgeted(loss_of) if order.startswith("within") else loss_of


ORDERS = [
    *("whole, plan", "blocks in place, plan", "plan, whole", "plan, blocks", "within whole"),
    *("within blocks in place", "within a function", "a function within"),
]


def run(order, backend, budget=None, build=stack, rows=(1024,) * 3, dtype=None, **options):
    """The peak of each step, the results, and how many graphs were compiled."""
    torch.compiler.reset()
    before, made = graphs(), {}

    def plan(job):
        if budget:
            with torch.autocast("cpu", enabled=bool(dtype)):
                job.plan(budget, optimizer=made["optimizer"], **options).apply(job.model)

    def loop():
        made["model"] = (job := build()).model
        optimizer = made["optimizer"] = torch.optim.AdamW(job.model.parameters())
        budgeted = within(budget, optimizer=optimizer, **options) if budget else lambda f: f
        loss_of = compile_in(order, job, backend, plan, budgeted)
        seed(1)
        for count in rows:
            with torch.autocast("cpu", enabled=bool(dtype)):
                loss = loss_of(job.batch[:count])
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            yield

    return peaks_of_steps(loop()), state_of(made["model"]), graphs() - before


def assert_holds(order, backend, share=0.65, compiling=1, **settings):
    """The first steps compile, which allocates too."""
    own = {key: settings[key] for key in settings.keys() & {"build", "rows", "dtype"}}
    plain, expected, compilations = run(order, backend, **own)
    budget = int(share * max(plain[compiling:]))
    peaks, results, ours = run(order, backend, budget, **settings)
    assert_same(results, expected)
    assert max(peaks[compiling:]) <= budget and ours == compilations > 0


@needs_a_compiler
@pytest.mark.parametrize("order", ORDERS)
def test_each_order_fits_with_the_same_bits_and_graphs(order):
    assert_holds(order, "inductor")


class Broken(Block):
    def forward(self, x):
        h = self.up(self.norm(x)).sin()
        torch._dynamo.graph_break()
        return x + self.down(self.drop(h).tanh())


def of_blocks(block):
    def build():
        seed(0)
        return Job(nn.Sequential(*(block() for _ in range(5))), torch.randn(1024, 16))

    return build


@needs_a_compiler
@pytest.mark.parametrize(
    "settings",
    [
        {"rows": (1024, 700, 900, 1024, 800), "compiling": 2},
        {"dtype": torch.bfloat16, "share": 0.8},
        {"build": of_blocks(lambda: Broken(0.3))},
        {"build": of_blocks(Checkpointed), "share": 1.0},
        {"recompute": False, "offload_dir": True},
        {"offload_states": True, "offload_dir": True},
    ],
    ids=["shapes", "autocast", "graph breaks", "their checkpoints", "offload", "states"],
)
def test_what_else_a_compiled_step_may_have(settings, tmp_path):
    folder = {"offload_dir": tmp_path} if "offload_dir" in settings else {}
    assert_holds("within whole", "inductor", **settings | folder)


@needs_a_compiler
def test_a_fixed_plan_follows_the_compiler_to_other_shapes():
    assert_holds("whole, plan", "inductor", rows=(1024, 700, 1024, 900), compiling=2)


@pytest.mark.parametrize("order", ["whole, plan", "plan, whole", "plan, whole in place"])
def test_a_plan_changes_nothing_that_is_captured(order):
    planned, plain = Captures(), Captures()
    run(order, planned, "100MB")
    run(order, plain)
    assert planned == plain != []


def test_a_sample_that_training_does_not_begin_with_leaves_no_graph_behind():
    def shapes_of(is_planned):
        torch.compiler.reset()
        ran, job = [], stack(0)

        def backend(module, inputs):
            is_dynamic = any(isinstance(each, torch.SymInt) for each in inputs)
            return lambda *args: ran.append(is_dynamic) or module(*args)

        compiled(job, "blocks in place", backend)
        if is_planned:
            job.plan("100%").apply(job.model)
        last = []
        for rows in (256, 256, 100, 1024):
            job.model(job.batch[:rows]).sum().backward()
            job.model.zero_grad()
            last.append(ran[-1])
        return last

    assert shapes_of(True) == shapes_of(False) == [False, False, True, True]


def without_batch_norm():
    job = stack()
    for block in job.model:
        block.norm = nn.LayerNorm(16)
    return job


@pytest.mark.parametrize("backend", ["eager", UNFUSED])
def test_other_backends(backend):
    assert_holds("within blocks in place", backend, 0.7, build=without_batch_norm)


@needs_a_compiler
def test_output_that_is_not_understood_is_checkpointed_whole_or_refused(monkeypatch):
    monkeypatch.setattr(program, "_PLAIN", re.compile("nothing that it calls"))
    monkeypatch.setattr(step, "_PROGRAMS", weakref.WeakKeyDictionary())
    assert_holds("blocks in place, plan", "inductor", 0.7, build=without_batch_norm)
    with pytest.raises(BudgetError) as refusal:
        run("whole, plan", "inductor", "1MB")
    peaks, _, _ = run("whole, plan", "inductor", least := refusal.value.min_budget_bytes)
    assert 0.9 * least <= peaks[-1] <= least


@needs_a_compiler
def test_a_saved_plan_runs_and_other_models_are_left_alone(tmp_path):
    def build():
        return warm_up(compiled(stack(), "whole", "inductor"))

    plain, job, stock = train(build()), build(), CompiledFxGraph.__call__
    job.plan(budget := int(0.6 * plain.peak)).save(tmp_path / "plan.yaml")
    (plan := Plan.load(tmp_path / "plan.yaml")).apply(job.model)
    planned = train(job)
    assert_same(planned.results, plain.results)
    assert planned.peak <= plan.predicted_peak_bytes <= min(budget, 1.1 * planned.peak)
    assert measure(job.model, job.batch, loss_fn=job.loss_fn).peak_bytes <= budget
    assert train(build()).peak == plain.peak
    plan.remove(job.model)
    gc.collect()
    assert train(job).peak == plain.peak and CompiledFxGraph.__call__ is stock


@needs_a_compiler
def test_a_function_that_is_compiled_after_planning_fits_from_its_second_step():
    job = stack()
    (plan := job.plan("50%")).apply(job.model)
    for block in job.model:
        block.forward = torch.compile(block.forward)
    with warnings.catch_warnings(action="ignore", category=PlanWarning):
        warm_up(job)
    assert train(warm_up(job)).peak <= plan.budget_bytes


def test_a_planned_model_inside_a_compiled_function_is_refused_with_a_way_out():
    job = stack()
    (plan := job.plan("60%")).apply(job.model)
    loss_of = torch.compile(lambda batch: job.model(batch).square().mean(), backend=UNFUSED)
    with pytest.raises(Exception, match=r"Put planner\.within around the compiled function"):
        loss_of(job.batch)
    with torch.no_grad():
        loss_of(job.batch)
    plan.remove(job.model)
    within(plan.baseline_peak_bytes)(loss_of)(job.batch).backward()
    assert all(weight.grad is not None for weight in job.model.parameters())


def test_a_plan_that_is_made_again_for_compiled_code_keeps_its_pins():
    def peak_with(pin):
        torch.compiler.reset()
        job = stack(0)
        job.plan("100MB", pin=pin).apply(job.model)
        return train(warm_up(compiled(job, "blocks in place", UNFUSED))).peak

    with pytest.warns(PlanWarning, match="'0.up' no longer holds"):
        assert peak_with({"*": "checkpoint", "0.up": "keep"}) < 0.8 * peak_with(None)
