"""Plans keep to their budget under CUDA's allocator, wherever they were made."""

import gc
import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from passes.actions.module_checkpoint.nodes import regions_in
from passes.actions.rows import Losses
from planner import PlanWarning, sliced_loss, within
from tests.cuda.rig import (
    assert_fits,
    autocast,
    card_preset,
    convnet,
    counter,
    decoder,
    encoder,
    gpu_only,
    in_a_fresh_process,
    peak_of,
    stand_in_only,
)
from tests.meter import Job, assert_same, state_of


@pytest.mark.parametrize("dtype", [None, torch.bfloat16])
def test_steps_that_drop_from_their_graphs_fit(dtype, adopted):
    job = decoder(vocabulary=512)
    with autocast(dtype):
        plan = job.plan("70%", offload=False)
    plan.apply(job.model)
    assert peak_of(job, dtype, [job.batch] * 3) <= plan.budget_bytes
    assert adopted


def test_dropouts_masks_are_packed_from_the_graph(adopted):
    with torch.device("cuda"):
        blocks = (nn.Sequential(nn.Linear(2048, 2048), nn.Dropout()) for _ in range(6))
        job = Job(nn.Sequential(*blocks), torch.randn(20_000, 2048))
    plan = job.plan("100%", pin={"*": "keep", "[0-3].1:dropout.1": "checkpoint"})
    assert_fits(plan, job)
    masks = [d.node for d in plan.decisions if d.details.get("as_bits")]
    assert masks and sorted(set(adopted)) == masks


def test_a_region_whose_inner_modules_could_drop_from_their_graphs():
    job = decoder(rows=2, length=512, vocabulary=2000)
    plan = job.plan("min", time_limit=1)
    assert regions_in(plan)
    plan.apply(job.model)
    assert peak_of(job) <= plan.budget_bytes


def test_the_readmes_example():
    page = (Path(__file__).parents[2] / "README.md").read_text()
    code, names = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], {}
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    with torch.device("cuda"):
        exec(code, names)
    plan = names["compute_loss"].plans[-1]
    assert torch.cuda.max_memory_allocated() <= plan.budget_bytes < plan.baseline_peak_bytes


@pytest.mark.parametrize("place", ["cuda", "meta"])
def test_modules_with_their_inputs_on_the_host_fit(place):
    def build(place="cuda"):
        with torch.device(place):
            blocks = (
                nn.Sequential(nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 512)) for _ in range(8)
            )
            return Job(nn.Sequential(*blocks), torch.randn(20_000, 512))

    plan = build(place).plan("min", regions="modules", hardware=card_preset())
    assert any(regions_in(plan).values()) and "save_on_cpu" in plan.code()
    assert_fits(plan, build())


@pytest.mark.parametrize("place", ["cuda", "meta"])
@pytest.mark.parametrize(
    ("build", "dtype", "budget"),
    [
        (encoder, None, "min"),
        (encoder, torch.float16, "60%"),
        (convnet, torch.bfloat16, "70%"),
        (decoder, torch.bfloat16, "70%"),
    ],
)
def test_a_plan_fits(build, dtype, budget, place):
    with autocast(dtype, "cuda" if place == "cuda" else "cpu"):
        plan = build(place).plan(budget, hardware=card_preset(), time_limit=2)
    assert_fits(plan, build(), dtype)


def test_deterministic_mode_fits_and_is_not_entered_in_silence(deterministic):
    job = encoder()
    with autocast(torch.bfloat16):
        plan = job.plan("60%", time_limit=2)
    assert_fits(plan, job, torch.bfloat16)
    torch.use_deterministic_algorithms(False)
    job.plan("60%", time_limit=2).apply(job.model)
    torch.use_deterministic_algorithms(True)
    with pytest.warns(PlanWarning, match="without deterministic algorithms"):
        job.forward()


class Permuting(nn.Linear):
    def forward(self, x):
        order = torch.rand(len(x), 64, device="cpu").sum(1).argsort()
        return super().forward(x).tanh()[order]


@pytest.mark.parametrize("place", ["cuda", "meta"])
def test_tensors_on_the_host_are_neither_counted_nor_offloaded(place):
    def build(device):
        with torch.device(device):
            model = nn.Sequential(*(Permuting(256, 256) for _ in range(5)))
            return Job(model, torch.randn(1 << 16, 256))

    plan = build(place).plan("min", recompute=False, hardware=card_preset())
    assert_fits(plan, build("cuda"))
    if place == "cuda":
        on_host = [d for d in plan.decisions if "sort" in d.node]
        assert {(d.action, d.size_bytes) for d in on_host} == {("keep", 0)}


def test_attention_without_dropout_is_replayed_though_its_seeds_are_never_written():
    job = encoder(dropout=0.0)
    plan = job.plan("100%", pin={"*": "checkpoint"}, offload=False)
    assert any("attention" in d.node and d.action == "checkpoint" for d in plan.decisions)
    assert_fits(plan, job)


class Head(nn.Linear):
    def forward(self, x, labels, **options):
        return F.cross_entropy(super().forward(x), labels, **options)


def head(device="cuda", classes=30001, **options):
    with torch.device(device):
        batch = {"x": torch.randn(4100, 64), "labels": torch.zeros(4100, dtype=torch.long)}
        return Job(Head(64, classes), batch | options, lambda loss: loss)


def loss_decision(plan):
    return next(decision for decision in plan.decisions if decision.node == ":cross_entropy")


@pytest.mark.parametrize("place", ["cuda", "meta"])
@pytest.mark.parametrize("form", ["weight", "label_smoothing"])
def test_what_a_gpu_cannot_slice_is_known_at_planning(form, place):
    def build(device):
        return head(device, **{form: torch.ones(30001, device=device) if form == "weight" else 0.1})

    with autocast(torch.bfloat16, "cuda" if place == "cuda" else "cpu"):
        plan = build(place).plan("min", hardware=card_preset())
    whole = Losses.of(plan).losses[":cross_entropy"].whole
    assert whole == (("nll_loss_forward",) if form == "weight" else ())
    assert_fits(plan, build("cuda"), torch.bfloat16)


def test_a_loss_that_leaves_the_planned_form_warns():
    job = head()
    job.plan("min").apply(job.model)
    with pytest.warns(PlanWarning, match="not sliced, since nll_loss_forward needs all"):
        job.loss_fn(job.model(**job.batch, weight=torch.ones(30001, device="cuda"))).backward()


def rows_launched(op, work):
    """Not those of a first trial, of a call that goes to Python, or of a checksum."""
    work()
    host = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=host, record_shapes=True) as run:
        work()
    calls = (e for e in run.events() if e.name == op and len(e.input_shapes[0]) == 2)
    own = (e for e in calls if not any(c.name.startswith("Python") for c in e.cpu_children))
    return [event.input_shapes[0][0] for event in own]


def test_slices_of_an_odd_vocabulary_start_at_aligned_addresses():
    job = head()
    plan = job.plan("min")
    decisions = [
        d.model_copy(update=dict.fromkeys(d.details.keys() & {"slice_rows"}, 37))
        for d in plan.decisions
    ]
    plan.model_copy(update={"decisions": tuple(decisions)}).apply(job.model)
    rows = rows_launched("aten::_log_softmax", job.forward)
    assert sum(rows) == 4100 and len(rows) > 100 and not any(n % 8 for n in rows[:-1])


def test_neither_a_sliced_loss_nor_a_replay_clears_autocasts_cached_weights():
    """A second copy of a weight would get a gradient of its own, summed at another precision."""
    job = head(classes=29989)
    job.model = nn.Sequential(encoder().model, job.model)
    model, batch, labels = job.model, torch.randn(8, 512, 256, device="cuda"), job.batch["labels"]
    Job(model[0], batch).plan("min", time_limit=1).apply(model[0])
    with autocast(torch.bfloat16):
        first = F.linear(job.batch["x"], model[1].weight)
        sliced_loss(F.cross_entropy)(first, labels).backward(retain_graph=True)
        model[0](batch).sum().backward()
        second = F.linear(job.batch["x"], model[1].weight)
    casts = [out.grad_fn.next_functions[1][0].next_functions[0][0] for out in (first, second)]
    assert casts[0] is casts[1] and "ToCopy" in casts[0].name()


def convolutions(kind):
    with torch.device("cuda"):
        layers = (part for _ in range(4) for part in (kind(32, 32, 3, padding=1), nn.GELU()))
        return Job(nn.Sequential(*layers), torch.randn(16, 32, 128, 128))


def recomputed_convolutions(job):
    plan = job.plan("2GB", pin={"*": "checkpoint"}, offload=False)
    return plan, sum("convolution" in d.node and d.action == "checkpoint" for d in plan.decisions)


def test_convolutions_are_replayed_only_where_cudnn_repeats_itself(monkeypatch):
    assert recomputed_convolutions(convolutions(nn.ConvTranspose2d))[1] == 0
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", True)
    assert recomputed_convolutions(convolutions(nn.ConvTranspose2d))[1] > 0
    job = convolutions(nn.Conv2d)
    plan, count = recomputed_convolutions(job)
    assert count > 0
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    assert recomputed_convolutions(job)[1] == 0

    plan.apply(job.model)
    with pytest.warns(PlanWarning, match="cudnn.benchmark"):
        loss = job.forward().sum()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        loss.backward()
    names = {event.name for event in run.events()}
    assert "aten::convolution_backward" in names and "aten::convolution" not in names


@stand_in_only
def test_copies_run_beside_the_compute_stream():
    job = encoder(width=2048, rows=8)
    plan = job.plan("90%", recompute=False, time_limit=2)
    names = "out_beside", "in_beside", "out_line", "in_line"
    before = list(map(counter, names))
    plan.apply(job.model)(job.batch).sum().backward()
    moved = [counter(name) - old for name, old in zip(names, before, strict=True)]
    offloaded = sum(d.size_bytes for d in plan.decisions if d.action == "offload")
    assert moved[0] == moved[1] == pytest.approx(offloaded, rel=0.02) and offloaded
    assert moved[2:] == [8, 0]  # The verdict on the checksums.


def pinned_on_varying_lengths(options):
    with torch.device("cuda"):
        model = nn.Sequential(*(nn.Sequential(nn.Linear(512, 512), nn.GELU()) for _ in range(8)))
    optimizer, pinned, limit = torch.optim.AdamW(model.parameters()), [], 330 * 10**6
    budgeted = within("min", optimizer=optimizer, host_budget=limit, time_limit=0, **options)
    loss_of = budgeted(lambda x: model(x).square().mean())
    for rows in (20_000, 9_000, 4_000, 15_000, 17_000, 20_000):
        loss_of(torch.randn(rows, 512, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
        pinned.append(counter("pinned") / limit)
    return max(pinned)


@stand_in_only
@pytest.mark.parametrize("options", [{"recompute": False}, {"regions": "modules"}], ids=str)
def test_pinned_memory_keeps_to_the_host_budget_on_varying_lengths(options):
    assert 0.3 < in_a_fresh_process(pinned_on_varying_lengths, options) <= 1


def test_a_model_may_be_moved_to_the_card_after_apply():
    job = encoder("cpu")
    plan = job.plan("50%", hardware=card_preset(), time_limit=2)
    with pytest.warns(PlanWarning, match="this model has cpu"):
        plan.apply(job.model).cuda()
    job.batch = job.batch.cuda()
    assert peak_of(job) <= plan.budget_bytes


@gpu_only
@pytest.mark.parametrize("options", [{"offload": False}, {"recompute": False}, {}])
def test_a_plan_is_exact(options, deterministic):
    def trained(is_planned):
        torch.manual_seed(0)
        job = encoder()
        if is_planned:
            job.plan("60%", **options).apply(job.model)
        peak_of(job)
        return state_of(job.model)["state"]

    assert_same(trained(True), trained(False))


def test_sums_over_classes_are_sliced_only_as_far_as_the_card_stays_full():
    logits = torch.randn(4100, 1001, device="cuda", requires_grad=True)
    rows = rows_launched(
        "aten::sum", lambda: sliced_loss(lambda x: (x.softmax(1) * x).sum(1))(logits)
    )
    least = 4 * torch.cuda.get_device_properties(0).multi_processor_count
    assert len([n for n in rows if n < 4100]) > 4 and min(rows) > least


@gpu_only
@pytest.mark.parametrize("is_benchmarking", [False, True])
def test_the_workspaces_of_large_convolutions_are_counted(is_benchmarking, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", is_benchmarking)
    with torch.device("cuda"):
        layers = (part for _ in range(4) for part in (nn.Conv2d(128, 128, 3, 1, 1), nn.GELU()))
        job = Job(nn.Sequential(*layers), torch.randn(64, 128, 56, 56))
    plan = job.plan("min", offload=False)
    plan.apply(job.model)
    peak_of(job)  # With the trials of `benchmark`.
    assert 0.8 * plan.budget_bytes < peak_of(job) <= plan.budget_bytes


@gpu_only
def test_an_rnn_of_cudnn_fits():
    job = Job(nn.LSTM(256, 256, 2).cuda(), torch.randn(128, 256, 256, device="cuda"))
    job.loss_fn = lambda output: output[0].sin().sin().mean()
    plan = job.plan("min")
    plan.apply(job.model)
    # Its backward asks for the workspace twice in turn, and both are counted.
    assert 0.7 * plan.budget_bytes < peak_of(job) <= plan.budget_bytes


class Decaying(nn.Module):
    """As in a state-space layer. The rates' gradient is a long sum in the midst of slices."""

    def __init__(self):
        super().__init__()
        self.step, self.rates = nn.Linear(4, 32), nn.Parameter(torch.ones(128, 1, 8))

    def forward(self, x):
        return (self.rates * self.step(x)[..., None]).exp().sum(-1)


def test_a_sum_that_cannot_be_sliced_has_room_for_its_stages():
    job = Job(Decaying().cuda(), torch.randn(192, 128, 4, device="cuda"))
    assert_fits(job.plan("min"), job)


class Widening(torch.autograd.Function):
    """TRL's fused head multiplies in this way on a GPU."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return torch.mm(x, weight.T, torch.float32)

    @staticmethod
    def backward(ctx, gradient):
        (x, weight), gradient = ctx.saved_tensors, gradient.bfloat16()
        total = torch.addmm(weight.float(), gradient.T, x, torch.float32)
        return gradient @ weight, total.bfloat16()


class Widened(nn.Linear):
    def forward(self, x):
        return Widening.apply(super().forward(x).sin().sin(), self.weight).sin().sin()


def test_a_product_may_name_the_dtype_of_its_result():
    with torch.device("cuda"):
        job = Job(Widened(512, 512).bfloat16(), torch.randn(1 << 16, 512).bfloat16())
    assert_fits(job.plan("90%", offload=False), job)
