"""Predicted time of one op, from a roofline, and of one copy over the link."""

from __future__ import annotations

import zlib

from .call import Call
from .flops import MATRIX_FAMILIES, family, flops, only_allocates
from .hardware import Hardware


def moved_bytes(call: Call) -> int:
    if only_allocates(call.name):
        return 0
    written = sum(spec.touched_bytes for spec in call.outputs)
    if call.name in ("embedding", "index", "index_select", "gather"):
        return 2 * written
    return written + sum(spec.touched_bytes for spec in call.inputs)


def signature(call: Call) -> str:
    """Readable shapes, then a digest of the rest: dtypes, strides and other arguments."""
    shapes = " ".join("x".join(map(str, spec.shape)) or "1" for spec in call.inputs[:3])
    return f"{call.name} {shapes} {zlib.crc32(repr((call.args, call.kwargs)).encode()):08x}"


def op_seconds(call: Call, hardware: Hardware) -> float:
    if hardware.op_seconds and (measured := hardware.op_seconds.get(signature(call))):
        return measured
    kind = family(call)
    base_rate = hardware.flops["float32"]
    rate = hardware.op_flops.get(kind, base_rate)
    if kind.startswith(MATRIX_FAMILIES) and call.outputs:
        dtype = str(call.outputs[0].dtype).removeprefix("torch.")
        rate *= hardware.flops.get(dtype, base_rate) / base_rate
    compute, traffic = flops(call) / rate, moved_bytes(call) / hardware.memory_bandwidth
    roofline = max(compute, traffic)
    if kind.startswith("convolution") and hardware.device == "cpu":
        roofline = compute + 2 * traffic  # oneDNN copies each operand into and out of its layout.
    return hardware.launch_seconds + roofline / hardware.efficiency


def offload_seconds(nbytes: int, hardware: Hardware) -> float:
    return hardware.launch_seconds + nbytes / (hardware.efficiency * hardware.offload_bandwidth)


def fetch_seconds(nbytes: int, hardware: Hardware) -> float:
    return hardware.launch_seconds + nbytes / (hardware.efficiency * hardware.fetch_bandwidth)
