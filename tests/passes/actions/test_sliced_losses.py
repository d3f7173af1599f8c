"""Losses in slices, against plain torch and the real allocator."""

import itertools
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from passes.actions.rows import Losses
from planner import BudgetError, Plan, sliced_loss
from tests import models
from tests.meter import Job, assert_holds, assert_same, seed, train

CLASSES = 301
DTYPES = [torch.float32, torch.bfloat16]
SHAPES = [(67, CLASSES), (9, CLASSES, 7), (9, CLASSES, 5, 7)]


def is_sliced(loss):
    waiting = [loss.grad_fn]
    for node in waiting:
        waiting += [parent for parent, _ in node.next_functions if parent]
    return any(node.metadata.get("planner_rows") for node in waiting)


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


def entropy(x):
    logs = x.log_softmax(1)
    return -(logs.exp() * logs).sum(1)


def picked(x, y):
    return x.gather(1, y.unsqueeze(1)).squeeze(1)


def divergence(x, y, reduction):
    student, taught = (F.log_softmax(each / 2, 1) for each in (x, x.detach().flip(0)))
    return F.kl_div(student, taught, log_target=True, reduction=reduction)


def three_uses(x, y):
    wide = x.float()
    return (x.log_softmax(1).amax(1) + picked(x, y) + wide.logsumexp(1) + entropy(wide)).mean()


def divided_in_place(x, y):
    return F.cross_entropy((x * 1.5).div_(0.7).clamp_(-5, 5), y)


LOSSES = {
    "log-probabilities": lambda x, y: picked((x / 0.7).log_softmax(1), y),
    "by logsumexp": lambda x, y: picked(x, y) - x.logsumexp(1),
    "entropy": lambda x, y: entropy(x),
    "soft cap": lambda x, y: F.cross_entropy(30 * torch.tanh(x / 30), y),
    "divergence": lambda x, y: divergence(x, y, "none").sum(1),
    "divergence, averaged": lambda x, y: divergence(x, y, "batchmean"),
    "probability targets": lambda x, y: F.cross_entropy(x, x.detach().softmax(1)),
    "focal": lambda x, y: picked((1 - x.softmax(1)) ** 2.5 * x.log_softmax(1), y),
    "gates": lambda x, y: F.cross_entropy(F.gelu(F.silu(x.softmax(1) * x).sigmoid()), y),
    "three uses": three_uses,
    "in place": divided_in_place,
    "across rows": lambda x, y: F.nll_loss(x.log_softmax(1).log_softmax(0), y),
    "a product": lambda x, y: (x.softmax(1) + 1).prod(1),
    "the largest": lambda x, y: x.log_softmax(1).max(1).values,
}


@pytest.mark.parametrize("threads", [1, 3])
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", LOSSES)
def test_any_loss_has_the_bits_of_plain_torch(name, dtype, threads):
    torch.set_num_threads(threads)
    try:
        for shape in [(259, CLASSES), SHAPES[1]]:
            compare(LOSSES[name], shape, dtype)
    finally:
        torch.set_num_threads(1)


def test_logits_that_are_shifted_within_each_sequence():
    def loss_fn(x, y):
        logits = x.view(4, 17, CLASSES)[:, :-1]
        return logits.log_softmax(-1).gather(2, y.view(4, 17, 1)[:, 1:]).sum((1, 2))

    compare(loss_fn, (68, CLASSES), torch.float32)


def with_z_loss(logits, labels):
    wide = logits.float()
    return F.cross_entropy(wide, labels) + 1e-3 * wide[:, 0].square().mean()


def test_a_sliced_loss_can_be_differentiated_twice():
    def penalty(loss_fn):
        seed(0)
        leaf = torch.randn(64, CLASSES, requires_grad=True)
        loss = loss_fn(logits := leaf.sin(), torch.zeros(64, dtype=torch.long))
        (first,) = torch.autograd.grad(loss, logits, create_graph=True)
        return torch.autograd.grad(first.square().sum(), leaf)

    assert_same(penalty(sliced_loss(F.cross_entropy)), penalty(F.cross_entropy))


def test_hooks_and_leaves_get_their_gradients():
    def run(wrap):
        def loss_fn(x):
            (logs := x.log_softmax(1)).register_hook(lambda grad: seen.append(grad.numpy().sum()))
            return logs[:, 0].sum() + logs.amax(1).sum()

        seed(0)
        leaf, seen = torch.randn(64, CLASSES, requires_grad=True), []
        wrap(loss_fn)(leaf).backward()
        assert type(leaf.grad) is torch.Tensor
        return [leaf.grad, torch.tensor(seen)]

    assert_same(run(sliced_loss), run(lambda f: f))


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
    "log_softmax": (ROUTES["log_softmax"], torch.float32, True, "65%"),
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
    assert Losses.of(plan).losses["loss_fn:cross_entropy"].starts == (":to_copy",)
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
    plan = classifier(lambda x, y: F.cross_entropy(x, y) + x.relu_().mean()).plan("min")
    loss = next(d for d in plan.decisions if d.node == ":cross_entropy")
    assert loss.action == "keep" and "changed in place" in loss.reason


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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["by logsumexp", "entropy", "soft cap", "three uses"])
def test_any_loss_takes_little_more_than_the_logits_and_their_gradient(name):
    def build():
        return classifier(lambda x, y: LOSSES[name](x, y).mean(), returns_logits=False)

    job = build()
    plan = job.plan(int(2.4 * 4 * 1024 * 1000))
    plan.apply(job.model)
    assert_holds(plan, train(job), train(build()))


class Preferring(nn.Module):
    """A policy and a reference model, as DPO has them."""

    def __init__(self):
        super().__init__()
        self.policy, self.reference = nn.Linear(8, 1000), nn.Linear(8, 1000).requires_grad_(False)

    def forward(self, x, labels):
        with torch.no_grad():
            theirs = self.scores(self.reference, x, labels)
        return -F.logsigmoid(self.scores(self.policy, x, labels) - theirs).mean()

    def scores(self, model, x, labels):
        return picked((model(x).float() / 0.7).log_softmax(1), labels)


def test_a_reference_model_under_no_grad_is_sliced_too(monkeypatch):
    def build():
        seed(0)
        batch = torch.randn(1024, 8).bfloat16(), torch.randint(1000, (1024,))
        return Job(Preferring().bfloat16(), batch, lambda loss: loss)

    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    job = build()
    plan = job.plan(int(2.6 * 2 * 1024 * 1000))
    plan.apply(job.model)
    assert_holds(plan, train(job), train(build()))


class RunningSoftmax(nn.Module):
    """Its last `exp` is followed by no matmul, just like that of a loss."""

    def __init__(self):
        super().__init__()
        self.keys, self.head = nn.Linear(8, 64), nn.Linear(64, 8)

    def forward(self, x):
        keys = self.keys(x)
        total, output = torch.ones_like(keys[0]), torch.zeros_like(keys)
        for position, key in enumerate(keys):
            output[position] = key / total
            total = 0.5 * total + key.exp()
        return self.head(output)


def test_a_recurrence_is_not_sliced_from_its_start_for_each_result():
    def build():
        seed(0)
        return Job(RunningSoftmax(), torch.randn(48, 64, 8))

    plan = (job := build()).plan("min")
    assert not any("slice_rows" in decision.details for decision in plan.decisions)
    assert not Losses.of(plan).losses
    plan.apply(job.model)
    assert_holds(plan, train(job), train(build()))
