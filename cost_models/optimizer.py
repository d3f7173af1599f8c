"""The memory of an optimizer's state and of its step, for torch's default settings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from .memory import allocated_bytes

NAMES = ("adam", "adamw", "sgd", "sgd_momentum", "none")

_STEP_COUNTER = 4


class OptimizerMemory(NamedTuple):
    state_bytes: int
    temporary_bytes: int


def optimizer_memory(name: str, sizes: Sequence[int], device: str) -> OptimizerMemory:
    """`sizes` are the bytes of the parameters that get a gradient, in their order."""
    total = sum(allocated_bytes(size, device) for size in sizes)
    if name == "sgd_momentum":
        return OptimizerMemory(total, 0)
    if name not in ("adam", "adamw"):
        return OptimizerMemory(0, 0)
    if device == "cuda":
        # The foreach path takes the square root of all second moments at once.
        return OptimizerMemory(2 * total, total)
    # The loop holds the last parameter's denominator while it makes the next in two ops.
    loop = (last + 2 * size for last, size in zip((0, *sizes), sizes, strict=False))
    return OptimizerMemory(2 * total + _STEP_COUNTER * len(sizes), max(loop, default=0))
