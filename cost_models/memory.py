"""Bytes that a storage takes from the allocator, and that a kernel takes for itself."""

from __future__ import annotations

from typing import NamedTuple

from .call import Call, TensorSpec
from .flops import family

_CUDA_BLOCK = 512
_MIB = 1 << 20
_ELEMENTWISE_LOSSES = {"mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss"}
_ELEMENTWISE_LOSSES |= {"binary_cross_entropy"}


_NORMS = {"native_layer_norm", "native_batch_norm", "native_group_norm"}


class Footprint(NamedTuple):
    scratch_bytes: int
    """The peak of a call beyond its results."""
    result_bytes: tuple[int, ...]
    """Its new storages, where known. They can be larger than fake tensors say."""


def allocated_bytes(nbytes: int, device: str) -> int:
    """CUDA's allocator rounds up, and hands out a whole large block if 1 MiB or less would remain.

    Which block it finds depends on history, so odd sizes are given that 1 MiB. Multiples of its
    2 MiB segments nearly always fit exactly.
    """
    if device != "cuda":
        return nbytes
    rounded = -(-nbytes // _CUDA_BLOCK) * _CUDA_BLOCK
    return rounded + _MIB if rounded > _MIB and rounded % (2 * _MIB) else rounded


def host_bytes(nbytes: int, device: str) -> int:
    """What an offloaded storage takes. Pinned blocks round up to a power of two."""
    return 1 << (nbytes - 1).bit_length() if device == "cuda" and nbytes else nbytes


def estimate_footprint(call: Call, device: str) -> Footprint:
    """For calls that are not run to find out."""
    if call.name in _ELEMENTWISE_LOSSES:
        # They reduce into the tensor of per-element losses, whose storage stays as large.
        nbytes = max(spec.dense_bytes for spec in call.inputs)
        return Footprint(nbytes, (nbytes,))
    if device == "cuda" and call.name in _NORMS:  # Their statistics are float32 there.
        return Footprint(scratch_margin(call), (0, *(4 * spec.numel for spec in call.outputs[1:])))
    if device == "cuda" and family(call) == "attention_backward":
        # The query's gradient is summed in float32, and grouped heads are expanded.
        return Footprint(call.inputs[0].numel * (4 + 2 * call.inputs[0].dtype.itemsize), ())
    return Footprint(scratch_margin(call), ())


def scratch_margin(call: Call) -> int:
    kind, inputs = family(call), call.inputs
    if kind.startswith("convolution"):
        return sum(spec.dense_bytes for spec in (*inputs, *call.outputs))
    if kind == "matmul":
        return sum(spec.dense_bytes for spec in inputs if _needs_copy_for_blas(spec))
    if kind == "soft_margin_loss_backward":
        return 3 * call.outputs[0].dense_bytes
    if kind == "attention_backward":
        return inputs[0].dense_bytes
    if kind.startswith(("softmax", "log_softmax", "safe_softmax")) or "norm" in kind:
        return sum(spec.dense_bytes for spec in inputs if not spec.is_dense)
    if kind in ("add", "sub", "mul", "div") and call.outputs:
        # Mixed dtypes are cast into temporaries.
        dtype = call.outputs[0].dtype
        return sum(spec.numel * dtype.itemsize for spec in inputs if spec.dtype != dtype)
    return 0


def _needs_copy_for_blas(spec: TensorSpec) -> bool:
    return len(spec.shape) == 2 and (1 not in spec.stride or 0 in spec.stride)
