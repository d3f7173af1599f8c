"""Bytes that a kernel takes for itself, on any device."""

from typing import NamedTuple

from .call import Call, TensorSpec
from .flops import family, is_foreign_matmul
from .op_facts import ARITHMETIC, ELEMENTWISE_LOSSES, NEED_CONTIGUOUS


class Footprint(NamedTuple):
    scratch_bytes: int
    """The peak of a call beyond its results."""
    result_bytes: tuple[int, ...]
    """Its new storages, where known. They can be larger than fake tensors say."""


def estimate_footprint(call: Call) -> Footprint:
    if call.name in ELEMENTWISE_LOSSES:
        nbytes = max(spec.dense_bytes for spec in call.inputs)
        return Footprint(nbytes, (nbytes,))
    return Footprint(scratch_margin(call), ())


def scratch_margin(call: Call) -> int:
    kind, inputs = family(call), call.inputs
    if kind.startswith("convolution"):
        return sum(spec.dense_bytes for spec in (*inputs, *call.outputs))
    if is_foreign_matmul(call.name) and call.outputs:
        # Packed weights may be unpacked whole, at two values to the byte.
        packed = sum(spec.numel for spec in inputs if spec.dtype.itemsize == 1)
        return 2 * packed * call.outputs[0].dtype.itemsize
    if kind == "matmul":
        return sum(spec.dense_bytes for spec in inputs if _needs_copy_for_blas(spec))
    if kind == "soft_margin_loss_backward":
        return 3 * call.outputs[0].dense_bytes
    if kind == "attention_backward":
        return inputs[0].dense_bytes
    if kind == "roll":  # It goes one dimension at a time.
        return min(2, max(0, len(call.args[1]) - 1)) * inputs[0].dense_bytes
    if call.name in NEED_CONTIGUOUS:
        copies = sum(spec.dense_bytes for spec in inputs if not spec.is_contiguous)
        # The safe kernel marks the masked elements, and then the rows that have no other.
        return copies + (kind == "safe_softmax") * inputs[0].numel * 17 // 16
    if "norm" in kind:
        return sum(spec.dense_bytes for spec in inputs if not spec.is_dense)
    if call.name in ARITHMETIC and call.outputs:
        # Mixed dtypes are cast into temporaries.
        dtype = call.outputs[0].dtype
        return sum(spec.numel * dtype.itemsize for spec in inputs if spec.dtype != dtype)
    return 0


def _needs_copy_for_blas(spec: TensorSpec) -> bool:
    return len(spec.shape) == 2 and (1 not in spec.stride or 0 in spec.stride)


CHECKSUM_BYTES = 8


def checksum_scratch(nbytes: int) -> int:
    """On an accelerator: its column sums, and a weight for each half of those."""
    return (96 << 10) + nbytes // 200
