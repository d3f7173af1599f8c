"""The memory of an optimizer's state and of its step, for torch's default settings."""

from collections.abc import Sequence
from typing import NamedTuple

from .devices import DeviceKind

_SCALAR = 4


class OptimizerMemory(NamedTuple):
    state_bytes: int
    temporary_bytes: int


STATE_TENSORS = {"sgd_momentum": 1, "adam": 2, "adamw": 2}
"""How many of a parameter's size each keeps."""


def optimizer_memory(name: str, gradient_bytes: Sequence[int], kind: DeviceKind) -> OptimizerMemory:
    sizes = list(map(kind.allocated_bytes, gradient_bytes))
    if name == "sgd_momentum":
        return OptimizerMemory(sum(sizes), 0)
    if name not in ("adam", "adamw"):
        return OptimizerMemory(0, 0)
    if not kind.is_host:
        # The foreach path takes the square root of all second moments at once.
        return OptimizerMemory(2 * sum(sizes), sum(sizes))
    # The loop holds the last parameter's denominator while it makes the next in two ops.
    loop = (last + 2 * size for last, size in zip((0, *sizes), sizes, strict=False))
    return OptimizerMemory(2 * sum(sizes) + _SCALAR * len(sizes), max(loop, default=0))


def with_clipping(memory: OptimizerMemory, gradients: int, kind: DeviceKind) -> OptimizerMemory:
    """Leave room before the step for a norm of each gradient, and for their stack."""
    norms = gradients * (kind.allocated_bytes(_SCALAR) + 2 * _SCALAR)
    return memory._replace(temporary_bytes=max(memory.temporary_bytes, norms))
