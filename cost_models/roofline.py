"""The cost model that works from formulas, and the time of one copy over the link."""

import zlib
from dataclasses import dataclass
from typing import Any

import torch

from .call import Call
from .flops import MATRIX_FAMILIES, family, flops
from .hardware import Hardware
from .memory import Footprint
from .op_facts import ALLOCATIONS, LOOKUPS


def moved_bytes(call: Call) -> int:
    if call.name in ALLOCATIONS:
        return 0
    written = sum(spec.touched_bytes for spec in call.outputs)
    if call.name in LOOKUPS:
        return 2 * written
    return written + sum(spec.touched_bytes for spec in call.inputs)


def signature(call: Call) -> str:
    """Readable shapes, then a digest of the rest: dtypes, strides and other arguments."""
    shapes = " ".join("x".join(map(str, spec.shape)) or "1" for spec in call.inputs[:3])
    rest = repr((call.args, call.kwargs)) + getattr(call.op, "source", "")
    return f"{call.name} {shapes} {zlib.crc32(rest.encode()):08x}"


def op_seconds(call: Call, hardware: Hardware) -> float:
    if hardware.op_seconds and (measured := hardware.op_seconds.get(signature(call))):
        return measured
    kind = family(call)
    base_rate = hardware.flops["float32"]
    rate = hardware.op_flops.get(kind, base_rate)
    if kind.startswith(MATRIX_FAMILIES) and call.outputs:
        rate *= hardware.flops.get(_arithmetic(kind, _computed_in(call)), base_rate) / base_rate
    compute, traffic = flops(call) / rate, moved_bytes(call) / hardware.memory_bandwidth
    for part in getattr(call.op, "fuses", ()):  # A fused kernel does the work of each.
        compute += flops(call) / hardware.op_flops.get(part, base_rate)
    roofline = hardware.kind.roofline(call, compute, traffic)
    return hardware.launch_seconds + roofline / hardware.efficiency


def _computed_in(call: Call) -> torch.dtype:
    """A product with an `out_dtype` still multiplies in the dtype of its operands."""
    has_out_dtype = any(isinstance(each, torch.dtype) for each in call.args)
    return (call.inputs[1] if has_out_dtype and call.inputs[1:] else call.outputs[0]).dtype


def _arithmetic(kind: str, dtype: torch.dtype) -> str:
    """The name of its rate. By default cuDNN runs float32 convolutions in TF32."""
    backends: Any = torch.backends
    library = backends.cudnn.conv if kind.startswith("convolution") else backends.cuda.matmul
    if dtype is torch.float32 and library.fp32_precision == "tf32":
        return "tf32"
    return str(dtype).removeprefix("torch.")


def checksum_seconds(nbytes: int, hardware: Hardware) -> float:
    return nbytes / (hardware.efficiency * hardware.memory_bandwidth)


def offload_seconds(nbytes: int, hardware: Hardware) -> float:
    return hardware.launch_seconds + nbytes / (hardware.efficiency * hardware.offload_bandwidth)


def fetch_seconds(nbytes: int, hardware: Hardware) -> float:
    return hardware.launch_seconds + nbytes / (hardware.efficiency * hardware.fetch_bandwidth)


@dataclass(frozen=True)
class Roofline:
    """It needs no device. Times that the hardware file has measured take the formula's place."""

    hardware: Hardware

    def seconds(self, call: Call) -> float:
        return op_seconds(call, self.hardware)

    def footprint(self, call: Call) -> Footprint:
        return self.hardware.kind.footprint(call, self.hardware.multiprocessors)
