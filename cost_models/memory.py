"""Bytes that a storage takes from the allocator, and that a kernel takes for itself."""

from __future__ import annotations

from .call import Call, TensorSpec
from .flops import family

_CUDA_BLOCK = 512


def allocated_bytes(nbytes: int, device: str) -> int:
    return -(-nbytes // _CUDA_BLOCK) * _CUDA_BLOCK if device == "cuda" else nbytes


def scratch_margin(call: Call) -> int:
    """An allowance for a kernel's own temporaries, for calls that are not run to find out."""
    kind, inputs = family(call), call.inputs
    if kind.startswith("convolution"):
        return sum(spec.dense_bytes for spec in (*inputs, *call.outputs))
    if kind == "matmul":
        return sum(spec.dense_bytes for spec in inputs if _needs_copy_for_blas(spec))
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
