"""The sliced cross-entropy, against plain torch and the real allocator."""

import itertools
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from passes.actions.sliced_loss import Losses
from passes.actions.sliced_loss.kernel import agrees_with_torch
from passes.actions.sliced_loss.match import loss_call
from planner import BudgetError, Plan, PlannerError, sliced_loss
from tests import models
from tests.meter import Job, assert_holds, assert_same, seed, train

CLASSES = 301
DTYPES = [torch.float32, torch.bfloat16]
SHAPES = [(67, CLASSES), (9, CLASSES, 7), (9, CLASSES, 5, 7)]


def is_sliced(loss):
    waiting = [loss.grad_fn]
    for node in waiting:
        waiting += [parent for parent, _ in node.next_functions if parent]
    return any("_Rows" in node.name() for node in waiting)


def compare(loss_fn, shape, dtype, ignored=0.3, context=nullcontext, expect_sliced=True):
    results = []
    for function in (loss_fn, sliced_loss(loss_fn)):
        seed(0)
        leaf = (4 * torch.randn(shape)).to(dtype).requires_grad_()
        target = torch.randint(CLASSES, shape[:1] + shape[2:])
        target[torch.rand(target.shape) < ignored] = 7
        with context():
            loss = function(leaf * 1, target)
        loss.backward(torch.randn_like(loss))
        results.append([loss, leaf.grad])
    assert is_sliced(results[1][0]) == expect_sliced
    assert_same(results[1], results[0])


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_every_form_has_the_bits_of_plain_torch(reduction, dtype, shape):
    weights = [None, torch.linspace(0, 2, CLASSES).to(dtype)]
    for weight, smoothing, ignored in itertools.product(weights, [0.0, 0.1], [0, 0.3, 1]):
        loss = nn.CrossEntropyLoss(
            weight, ignore_index=7, reduction=reduction, label_smoothing=smoothing
        )
        compare(loss, shape, dtype, ignored)


ROUTES = {
    "plain": F.cross_entropy,
    "upcast": lambda x, y: F.cross_entropy(x.float(), y),
    "upcast and reshaped": lambda x, y: F.cross_entropy(x[None].float().view(x.shape), y),
    "shifted": lambda x, y: F.cross_entropy(x[:-1].to(torch.float32), y[1:]),
    "log_softmax": lambda x, y: F.nll_loss(F.log_softmax(x, dim=1), y),
    "upcast, log_softmax": lambda x, y: F.nll_loss(x.float().log_softmax(1), y, ignore_index=7),
    "widening log_softmax": lambda x, y: F.nll_loss(x.log_softmax(1, dtype=torch.float32), y),
    "changed after the upcast": lambda x, y: F.cross_entropy(x.double().mul_(0.5), y),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_from_the_logits(route, dtype, autocast):
    for shape in SHAPES:
        compare(
            ROUTES[route], shape, dtype, context=lambda: torch.autocast("cpu", enabled=autocast)
        )


def test_the_bits_do_not_depend_on_threads():
    torch.set_num_threads(4)
    try:
        for shape in [(65, 40_000), (6, CLASSES, 33, 17)]:
            compare(nn.CrossEntropyLoss(label_smoothing=0.2), shape, torch.float32)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    "loss_fn",
    [
        lambda x, y: F.cross_entropy(x, F.one_hot(y, CLASSES).float()),
        lambda x, y: F.nll_loss(x.log_softmax(0), y),
        lambda x, y: F.nll_loss(x, y),
    ],
)
def test_other_forms_are_left_alone(loss_fn):
    compare(loss_fn, SHAPES[0], torch.float32, expect_sliced=False)


def test_the_trial_that_gpus_run_tells_a_wrong_form_from_a_right_one():
    logits, target = torch.randn(8, CLASSES, requires_grad=True), torch.zeros(8, dtype=torch.long)
    call = loss_call(F.cross_entropy, (logits, target), {})
    assert agrees_with_torch(call, ((False, torch.float32), (True, torch.float32)), torch.float32)
    assert not agrees_with_torch(call, ((False, torch.half), (True, torch.float32)), torch.float32)


def with_z_loss(logits, labels):
    wide = logits.float()
    return F.cross_entropy(wide, labels) + 1e-3 * wide[:, 0].square().mean()


def test_what_cannot_keep_its_bits_is_refused():
    logits = torch.randn(8, 5, dtype=torch.bfloat16, requires_grad=True)
    labels = torch.zeros(8, dtype=torch.long)
    with pytest.raises(PlannerError, match="also differentiated"):
        sliced_loss(with_z_loss)(logits, labels).backward()
    with pytest.raises(PlannerError, match="twice"):
        torch.autograd.grad(sliced_loss(F.cross_entropy)(logits, labels), logits, create_graph=True)


class Classifier(nn.Module):
    def __init__(self, loss_fn, returns_logits):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1000))
        self.loss_fn, self.returns_logits = loss_fn, returns_logits

    def forward(self, x, labels):
        logits = self.body(x)
        loss = self.loss_fn(logits, labels) if self.loss_fn else None
        return {"loss": loss, "logits": logits if self.returns_logits else None}


def classifier(loss_fn, dtype=torch.float32, returns_logits=True):
    seed(0)
    batch = torch.randn(1024, 8).to(dtype), torch.randint(1000, (1024,))
    return Job(Classifier(loss_fn, returns_logits).to(dtype), batch, lambda out: out["loss"])


INSIDE = {
    "module": (nn.CrossEntropyLoss(), torch.float32, True, "60%"),
    "smoothed": (
        nn.CrossEntropyLoss(torch.rand(1000), label_smoothing=0.1),
        torch.float32,
        True,
        "60%",
    ),
    "upcast": (ROUTES["upcast"], torch.bfloat16, True, "65%"),
    "only the loss is returned": (ROUTES["upcast"], torch.bfloat16, False, "60%"),
    "log_softmax": (ROUTES["log_softmax"], torch.float32, True, "80%"),
    "z-loss": (with_z_loss, torch.bfloat16, True, "min"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", INSIDE)
def test_a_plan_slices_a_loss_inside_the_model(name, tmp_path):
    *recipe, budget = INSIDE[name]
    job = classifier(*recipe)
    job.plan(budget).save(tmp_path / "plan.yaml")
    plan = Plan.load(tmp_path / "plan.yaml")
    assert [d.action for d in plan.decisions if "slice_rows" in d.details] == ["checkpoint"]
    assert "cross_entropy in slices" in str(plan)
    plan.apply(job.model)
    assert_same(job.forward(), classifier(*recipe).forward())
    assert_holds(plan, train(job), train(classifier(*recipe)))


def test_under_autocast_no_full_size_float32_tensor_is_made(monkeypatch):
    # Without native bfloat16, oneDNN gives the head's matmul a float32 scratch buffer of its own.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    job = classifier(F.cross_entropy)
    with torch.autocast("cpu"):
        plan = job.plan("45%")
    plan.apply(job.model)
    run = train(job, autocast=torch.bfloat16)
    assert_holds(plan, run, train(classifier(F.cross_entropy), autocast=torch.bfloat16))
    assert run.peak < 2 * 1024 * 1000 * 4  # The logits and their gradient together fill one.


class Upcasting(Classifier):
    def forward(self, x, labels):
        return {"loss": self.loss_fn(self.body(x).float(), labels)}


def test_an_upcast_in_another_module_than_the_loss_is_redone_in_slices():
    def build():
        job = classifier(None, torch.bfloat16)
        job.model = Upcasting(nn.CrossEntropyLoss(), False).bfloat16()
        return job

    job = build()
    plan = job.plan("min")
    assert Losses.of(plan).sliceable["loss_fn:cross_entropy"] == (1000, 1)
    plan.apply(job.model)
    assert_holds(plan, train(job), train(build()))


def test_an_unmodified_language_model():
    job = models.llama(vocabulary=4000)
    plan = job.plan("62%")
    plan.apply(job.model)
    assert_holds(plan, train(job), train(models.llama(vocabulary=4000)))
    assert "wrapper module" in " ".join(plan.notes)


def test_on_a_cpu_slices_of_large_logits_stay_under_a_megabyte():
    plan = models.llama(vocabulary=20000).plan("75%")
    (loss,) = (decision for decision in plan.decisions if "slice_rows" in decision.details)
    assert loss.size_bytes > 32e6
    assert 0.5e6 < loss.slice_rows * 20000 * 4 < 1e6


def test_slicing_is_taken_only_where_it_pays_and_is_allowed():
    assert not any(
        "slice_rows" in d.details for d in classifier(F.cross_entropy).plan("100%").decisions
    )
    with pytest.raises(BudgetError):
        classifier(F.cross_entropy).plan("60%", recompute=False)


def test_the_plan_says_why_a_loss_is_left_alone():
    plan = classifier(lambda x, y: F.cross_entropy(x, x.detach().softmax(1))).plan("min")
    loss = next(d for d in plan.decisions if d.node == ":cross_entropy")
    assert loss.action == "keep" and "not one class index" in loss.reason


def test_a_loss_outside_the_model_is_sliced_only_on_request():
    def build(wrap):
        job = classifier(None)
        labels = job.batch[1]
        job.loss_fn = wrap(lambda out: F.cross_entropy(out["logits"], labels))
        return job

    with pytest.raises(BudgetError, match=r"would save about 7\.\d+ MB.*sliced_loss"):
        build(lambda f: f).plan("60%")
    plain, job = train(build(lambda f: f)), build(sliced_loss)
    plan = job.plan(int(0.6 * plain.peak))
    plan.apply(job.model)
    assert_holds(plan, train(job), plain)
