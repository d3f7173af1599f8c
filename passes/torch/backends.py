"""The global switches that pick kernels, and what the CPU's plainest convolution takes."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from cost_models.call import Call

from . import C
from .modes import Unobserved

_PRECISIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv")]
_SWITCHES = [
    getattr(C, f"_get_{name}")
    for name in (
        *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "deterministic_algorithms"),
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
        *(f"cublas_allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16")),
    )
]


def backend_flags() -> list[object]:
    precisions = (C._get_fp32_precision_getter(*pair) for pair in _PRECISIONS)
    return [*precisions, *(switch() for switch in _SWITCHES)]


def reads_stale_memory(call: Call) -> bool:
    """LAPACK's `gelsy` takes its pivots as an input too, and torch leaves them unfilled."""
    if call.name != "linalg_lstsq" or call.inputs[0].device != "cpu" or torch.__version__ >= "2.14":
        return False
    is_filled = torch.are_deterministic_algorithms_enabled()
    return dict(call.kwargs).get("driver") in (None, "gelsy") and not is_filled


def unfolded_bytes(
    shape: Sequence[int], weight: Sequence[int], dtype: torch.dtype, settings: Sequence[Any]
) -> int:
    """Without oneDNN, which torch skips for small batches, each input patch is copied out.

    `settings` are the op's arguments from `stride` to `groups`.
    """
    if len(shape) == 3:  # torch would do the same, on a copy of the whole input.
        shape, weight = ((*sizes[:2], 1, sizes[2]) for sizes in (shape, weight))
        stride, padding, dilation, is_transposed, extra, groups = settings
        settings = (1, *stride), (0, *padding), (1, *dilation), is_transposed, (0, *extra), groups
    with Unobserved():
        one = torch.empty(1, dtype=dtype, device="cpu")
        backend = C._select_conv_backend(one.expand(shape), one.expand(weight), None, *settings)
    stride, is_transposed = settings[0], settings[3]
    patches = math.prod(shape) // (1 if is_transposed else math.prod(stride))
    if is_transposed:
        patches = patches // shape[1] * weight[1]
    return patches * math.prod(weight[2:]) * dtype.itemsize * backend.name.startswith("Slow")
