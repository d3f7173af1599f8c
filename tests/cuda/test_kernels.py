"""The formulas for kernels' scratch memory, against the allocator."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from cost_models.call import Call, TensorSpec
from cost_models.devices import CUDA
from cost_models.flops import family
from passes.devices import device_at
from passes.introspect.ops import OPS
from passes.introspect.tensors import described, tensors_in
from tests.cuda.rig import autocast, decoder, encoder
from tests.meter import Job

MIB = 1 << 20


class Scratch(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.taken = {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        torch.cuda.reset_peak_memory_stats()
        result = op(*args, **(kwargs or {}))
        requested = torch.cuda.memory_stats_as_nested_dict()["requested_bytes"]["all"]
        outputs = tuple(map(TensorSpec.of, tensors_in([result])))
        if not OPS[op].is_view:
            call = Call(op, OPS[op].name, described(args), (), outputs)
            self.taken[call] = requested["peak"] - requested["current"]
        return result


class Windows(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.norm = nn.Conv2d(96, 96, 7, padding=3, groups=96), nn.LayerNorm(96)

    def forward(self, x):
        x = self.norm(self.mix(x).permute(0, 2, 3, 1)).roll((3, 3), (1, 2))
        heads = x.reshape(-1, 49, 3, 32).transpose(1, 2)
        mixed = F.scaled_dot_product_attention(heads, heads, heads).flatten(2).softmax(-1)
        return mixed[torch.randperm(len(mixed), device=x.device)]


def windows():
    return Job(Windows().cuda(), torch.randn(16, 96, 56, 56, device="cuda", requires_grad=True))


class Unfused(nn.Linear):
    def forward(self, x):
        with sdpa_kernel(SDPBackend.MATH):
            return F.scaled_dot_product_attention(*[super().forward(x)] * 3, is_causal=True)


def unfused():
    return Job(Unfused(64, 64).cuda(), torch.randn(4, 8, 1000, 64, device="cuda"))


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("dtype", [None, torch.float16])
@pytest.mark.parametrize("build", [encoder, decoder, windows, unfused])
def test_no_kernel_takes_more_than_its_formula(build, dtype, is_deterministic, request):
    if is_deterministic:
        request.getfixturevalue("deterministic")
    job = build()
    with Scratch() as scratch:
        with autocast(dtype):
            loss = job.loss_fn(job.forward())
        loss.backward()
    card = device_at("cuda").card()
    multiprocessors = card["multiprocessors"]
    for call in (call for call in scratch.taken if family(call) == "matmul"):
        scratch.taken[call] -= card["workspace_bytes"]  # Later releases take it for each call.
    short = {
        call.name: (taken, estimate)
        for call, taken in scratch.taken.items()
        if taken > MIB + (estimate := CUDA.footprint(call, multiprocessors).scratch_bytes)
    }
    assert not short and max(scratch.taken.values()) > 8 * MIB
