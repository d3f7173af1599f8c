import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

from cost_models.call import Call, TensorSpec
from cost_models.devices import CPU, CUDA
from cost_models.flops import family, flops
from cost_models.hardware import Hardware
from cost_models.memory import scratch_margin
from cost_models.roofline import fetch_seconds, offload_seconds, op_seconds
from passes.devices import device_at
from passes.ir.graph import ops_of
from passes.probe import probe
from passes.step.workload import describe_step
from passes.trace import trace_step
from tests import models

MACHINE = Hardware(
    format=1,
    name="round numbers",
    device="cpu",
    flops={"float32": 1e9, "bfloat16": 4e9},
    op_flops={"tanh": 1e6},
    memory_bandwidth=1e9,
    offload_bandwidth=1e6,
    fetch_bandwidth=2e6,
    launch_seconds=1e-3,
)


def call_of(name, *tensors):
    op = getattr(torch.ops.aten, name).default
    return Call(op, name, tuple(map(TensorSpec.of, tensors)), (), (TensorSpec.of(op(*tensors)),))


def calls_in(model, batch):
    return [
        op.call
        for op in ops_of(trace_step(describe_step(model, batch, torch.sum)).graph)
        if op.call
    ]


def test_matrix_flops_equal_torchs_own_count():
    job = models.convnet()
    with FlopCounterMode(display=False) as counter:
        job.forward().sum().backward()
    calls = calls_in(job.model, job.batch)
    ours = sum(flops(call) for call in calls if family(call).startswith("convolution"))
    assert ours == counter.get_total_flops() > 0


class GroupedAttention(nn.Module):
    def forward(self, q):
        return F.scaled_dot_product_attention(q, q[:, :2], q[:, :2], enable_gqa=True)


def test_counts_the_cpus_fused_attention():
    calls = calls_in(GroupedAttention(), torch.randn(3, 4, 32, 8, requires_grad=True))
    counted = {family(call): flops(call) for call in calls}
    one_product = 2 * 3 * 4 * 32 * 32 * 8
    assert (counted["attention"], counted["attention_backward"]) == (
        2 * one_product,
        5 * one_product,
    )


def test_time_is_the_slower_side_of_the_roofline_plus_a_launch():
    square = torch.ones(100, 100)
    assert op_seconds(call_of("mm", square, square), MACHINE) == pytest.approx(1e-3 + 2e-3)
    half = square.bfloat16()
    assert op_seconds(call_of("mm", half, half), MACHINE) == pytest.approx(1e-3 + 0.5e-3)
    assert op_seconds(call_of("neg", square), MACHINE) == pytest.approx(1e-3 + 8e-5)
    assert op_seconds(call_of("tanh", square), MACHINE) == pytest.approx(1e-3 + 1e-2)


def test_float32_convolutions_run_at_the_rate_of_tf32_unless_that_is_off():
    card = MACHINE.model_copy(update={"device": "cuda", "flops": {"float32": 1e8, "tf32": 8e8}})
    calls = calls_in(nn.Conv2d(64, 64, 3, bias=False), torch.ones(1, 64, 12, 12))
    call, work = calls[0], 2 * 64 * 64 * 9 * 100
    assert op_seconds(call, card) == pytest.approx(1e-3 + work / 8e8)
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert op_seconds(call, card) == pytest.approx(1e-3 + work / 1e8)


def test_transfers_have_a_rate_in_each_direction():
    assert offload_seconds(10**6, MACHINE) == pytest.approx(1.001)
    assert fetch_seconds(10**6, MACHINE) == pytest.approx(0.501)


def test_cuda_rounds_allocations_up():
    assert [CUDA.allocated_bytes(n) for n in (0, 1, 512, 513)] == [0, 512, 512, 1024]
    mib = 1 << 20  # What would remain of a new segment is part of the block.
    assert [CUDA.allocated_bytes(n) for n in (12 * mib, 23 * mib // 2)] == [12 * mib, 12 * mib]
    assert CPU.allocated_bytes(513) == 513


def test_finds_the_copy_that_a_kernel_makes_for_itself():
    call = call_of("mm", torch.ones(64, 128)[:, ::2], torch.ones(64, 8))
    assert probe([call], device_at("cpu")) == {call: (64 * 64 * 4, (64 * 8 * 4,))}
    assert scratch_margin(call) == 64 * 64 * 4
