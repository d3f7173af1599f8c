"""Size up a forward from its autograd graph, in the same way in the trace and in a run."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..ir.graph import GraphSize
from ..torch_compat.autograd import results_metadata, save_named, saved_scalar, sequence_number
from ..torch_compat.backends import convolution_backend

_RUNS = (1, 4, 16)
# A plan may spare these, by slicing a loss.
_OPTIONAL = ("LogSoftmax", "NllLoss", "ToCopy", "DeferredUpcast", "_Rows", "AccumulateGrad")
_VIEWS = (
    *("View", "UnsafeView", "Reshape", "TBackward", "Transpose", "Permute", "Expand", "Alias"),
    *("Slice", "Select", "Squeeze", "Unsqueeze", "AsStrided", "Split", "Unbind"),
)
_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def graph_size_of(nodes: list[Any], on_host: bool, shape_of: Callable[[Any], Any]) -> GraphSize:
    """`shape_of` takes what a pack hook returned."""
    sizes, unfolded = [0], 0
    for node in sorted(nodes, key=sequence_number):
        name, parents = type(node).__name__, node.next_functions
        # What is made of a weight alone does not grow with the batch.
        is_weight = len(parents) == 1 and hasattr(parents[0][0], "variable")
        if not (is_weight or name.startswith(_OPTIONAL + _VIEWS)):
            dense = (made for made in results_metadata(node) if not made.is_nested_tensor)
            sizes.append(sum(map(_nbytes, dense)))
        if on_host and name == "ConvolutionBackward0":
            saved = (save_named(node, operand).data for operand in ("input", "weight"))
            if all(shapes := list(map(shape_of, saved))):
                settings = [saved_scalar(node, setting) for setting in _SETTINGS]
                dtype = results_metadata(node)[0].dtype
                unfolded = max(unfolded, unfolded_bytes(shapes[0], shapes[1], dtype, settings))
    totals = np.cumsum(sizes)
    runs = (min(run, len(totals) - 1) for run in _RUNS)
    widths = (int((totals[run:] - totals[: len(totals) - run]).max()) for run in runs)
    return GraphSize(tuple(widths), unfolded)


def _nbytes(made: Any) -> int:
    try:
        return int(math.prod(made.shape)) * made.dtype.itemsize
    except (RuntimeError, TypeError):  # It is undefined, or ragged.
        return 0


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
    unfolds = convolution_backend(shape, weight, dtype, settings).startswith("Slow")
    stride, is_transposed = settings[0], settings[3]
    patches = math.prod(shape) // (1 if is_transposed else math.prod(stride))
    if is_transposed:
        patches = patches // shape[1] * weight[1]
    return patches * math.prod(weight[2:]) * dtype.itemsize * unfolds
