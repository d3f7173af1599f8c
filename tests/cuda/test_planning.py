"""Planning on a card: what it asks torch, what it copies from it, and what it leaves behind."""

import os
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from passes.devices import device_at
from passes.devices.pinned import pinned_bytes
from passes.ir.graph import storages_in
from passes.step.workload import describe_step
from passes.trace import trace_step
from planner import PlannerError, PlanWarning
from planner.hardware import load_hardware
from tests.cuda.rig import (
    IS_STAND_IN,
    autocast,
    card_preset,
    convnet,
    counter,
    decoder,
    encoder,
    in_a_fresh_process,
    stand_in_only,
)
from tests.meter import Job


def left_by_planning():
    jobs = encoder(), convnet()
    torch.empty(1 << 28, device="cuda")
    torch.cuda.empty_cache()

    def state():
        figures = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
        return *figures, torch.cuda.max_memory_allocated(), torch.cuda.get_rng_state().tolist()

    before = state()
    for job in jobs:
        job.plan("80%", time_limit=1)
    return before, state()


def test_planning_leaves_the_card_its_statistics_and_its_generator_as_they_were():
    before, after = in_a_fresh_process(left_by_planning)
    assert after == before


class Asserting(nn.Linear):
    """Each of these ops asserts on the device when it is given zeros."""

    def forward(self, x):
        h = super().forward(x)
        torch._assert_async(h.isfinite().all())
        drawn = torch.multinomial(h.detach().softmax(1), 2, replacement=True)
        twice = torch.full((len(h),), 2, device=x.device)
        return h.gather(1, drawn).repeat_interleave(twice, dim=0, output_size=2 * len(h))


def test_ops_that_assert_on_the_device_are_not_probed(monkeypatch):
    from passes import probe

    tried, attempt = set(), probe._attempt
    monkeypatch.setattr(probe, "_attempt", lambda c, *rest: tried.add(c.name) or attempt(c, *rest))
    Job(Asserting(8, 8).cuda(), torch.randn(64, 8, device="cuda")).plan("100%")
    torch.cuda.synchronize()
    assert "gather" in tried and not tried & {"_assert_async", "multinomial", "repeat_interleave"}


class Reading(nn.Linear):
    def forward(self, x):
        h = super().forward(x)
        return h.tanh() if h.isfinite().all() else h


@stand_in_only
def test_a_trace_on_real_tensors_does_not_copy_them_to_the_host():
    model = nn.Sequential(*(Reading(1024, 1024) for _ in range(4))).cuda()
    job, before = Job(model, torch.randn(1 << 14, 1024, device="cuda")), counter("out_line")
    assert "real tensors" in job.plan("90%").notes[0]
    assert counter("out_line") - before < 2.1 * job.batch.nbytes  # The input's, for each run.


def test_a_failed_pinned_allocation_names_the_way_out():
    with pytest.raises(PlannerError, match="host_budget"):
        pinned_bytes(torch.device("cuda", 0), 1 << 60)


def saved_nodes(job, absent=None):
    """The names and sizes of the large tensors that autograd saves."""
    step = trace_step(describe_step(job.model, job.batch, job.loss_fn), absent=absent)
    saved = (
        s for s in storages_in(step.graph) if s.made_by_step and s.saves and s.nbytes > 1 << 16
    )
    return {storage.name: storage.nbytes for storage in saved}


def assert_a_laptop_traces_the_same(build, dtype=None):
    with autocast(dtype):
        expected = saved_nodes(build("cuda"))
    with autocast(dtype, "cpu"):
        found = saved_nodes(build("meta"), load_hardware(None, device_at("cuda")))
    assert found == expected and expected


class Mixed(nn.Linear):
    """Ops for which the CPU's autocast and CUDA's have different rules."""

    def forward(self, x):
        h = super().forward(x)
        images = h.view(8, 8, 64, -1)
        parts = [
            h.prod(1, keepdim=True) * h,
            F.normalize(h),
            h.exp().softmax(1),
            h.sum(0).log1p() * h,
            h.pow(2).cumsum(1),
            torch.einsum("ab,bc->ac", h, self.weight),
            torch.addcmul(x, h, h),
            torch.stack([h, x]).sin(),
            F.layer_norm(h, h.shape[1:]),
            F.rms_norm(h, h.shape[1:], self.bias),
            F.interpolate(images, scale_factor=2),
            F.pad(images, (1, 1, 1, 1), "reflect"),
            F.avg_pool3d(images, 2),
            F.cosine_similarity(h, h[:1]).unsqueeze(1) * h,
        ]
        return sum(part.sin().mean() for part in parts)


def mixed(device):
    with torch.device(device):
        return Job(Mixed(128, 128), torch.randn(4096, 128), lambda loss: loss)


@pytest.mark.parametrize("build", [mixed, encoder, convnet, decoder])
def test_a_laptop_follows_cudas_autocast_and_kernels(build):
    assert_a_laptop_traces_the_same(build, torch.float16)


class Attention(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def forward(self, query, key, mask):
        return F.scaled_dot_product_attention(query * 2, key * 2, key * 3, mask, **self.options)


@pytest.mark.parametrize(
    ("dtype", "width", "is_masked", "dropout"),
    [
        (torch.float16, 64, True, 0.0),
        (torch.float16, 20, False, 0.1),
        (torch.float16, 20, True, 0.1),
        (torch.float32, 64, True, 0.0),
    ],
)
def test_a_laptop_pads_and_masks_as_each_attention_kernel_does(dtype, width, is_masked, dropout):
    def build(device):
        query, key = torch.ones(2, 4, 8, 301, width, dtype=dtype, device=device, requires_grad=True)
        mask = torch.ones(4, 1, 301, 301, dtype=torch.bool, device=device) if is_masked else None
        return Job(
            Attention(dropout_p=dropout), (query.detach().requires_grad_(), key.detach(), mask)
        )

    assert_a_laptop_traces_the_same(build)


_COMPARE_KERNELS = """
import itertools, torch
from passes.trace.cuda_kernels import attention_kernel

cases = itertools.product(
    (False, True), (torch.float32, torch.float16, torch.bfloat16), (20, 64, 128, 160, 256, 320),
    (False, True), (2, 8), (0.0, 0.1), (False, True), (100, 128),
)
wrong = []
for case in cases:
    deterministic, dtype, width, is_masked, groups, dropout, is_causal, keys = case
    torch.use_deterministic_algorithms(deterministic)
    options = {"dtype": dtype, "device": "cuda"}
    query = torch.empty(2, 8, 128, width, **options, requires_grad=True)
    key = torch.empty(2, groups, keys, width, **options, requires_grad=True)
    mask = torch.empty(2, 1, 128, keys, **options) if is_masked and not is_causal else None
    call = query, key, key, mask, dropout, is_causal
    theirs = torch._fused_sdp_choice(*call, enable_gqa=groups < 8)
    ours = attention_kernel(*call, torch.cuda.get_device_capability())
    wrong += [(case, theirs)] * (ours != ["math", "flash", "efficient", "cudnn"][theirs])
assert not wrong, wrong
"""


@pytest.mark.parametrize(
    "capability", ["75", "80", "89", "90", "100", "120"] if IS_STAND_IN else [""]
)
def test_the_copy_of_the_choice_of_attention_kernel_agrees_with_torch(capability):
    environment = os.environ | {"DRY_GPU_SM": capability}
    done = subprocess.run(
        [sys.executable, "-c", _COMPARE_KERNELS], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_a_card_without_a_preset_warns_that_its_rates_are_a_guess(monkeypatch):
    card = device_at("cuda").card() | {"name": "NVIDIA Unheard Of"}
    monkeypatch.setattr("passes.devices.cuda.Cuda.card", lambda _: card)
    with pytest.warns(PlanWarning, match="Unheard Of, so its rates are a guess"):
        encoder().plan("100%")


def test_the_cards_preset_has_its_workspaces_and_no_more_than_its_memory():
    card, preset = device_at("cuda").card(), load_hardware(card_preset(), device_at("cpu"))
    assert (preset.capability, preset.workspace_bytes) == (
        card["capability"],
        card["workspace_bytes"],
    )
    assert 0.9 * card["memory_bytes"] < preset.memory_bytes <= card["memory_bytes"]
