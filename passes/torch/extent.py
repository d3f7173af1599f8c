"""Size up a forward from its autograd graph, in the same way in the trace and in a run."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ..ir.graph import Extent
from .autograd import sequence_number
from .backends import unfolded_bytes

_RUNS = (1, 4, 16)
# A plan may spare these, by slicing a loss.
_OPTIONAL = ("LogSoftmax", "NllLoss", "ToCopy", "DeferredUpcast", "_Rows", "AccumulateGrad")
_VIEWS = (
    *("View", "UnsafeView", "Reshape", "TBackward", "Transpose", "Permute", "Expand", "Alias"),
    *("Slice", "Select", "Squeeze", "Unsqueeze", "AsStrided", "Split", "Unbind"),
)
_SETTINGS = ("stride", "padding", "dilation", "transposed", "output_padding", "groups")


def extent_of(nodes: list[Any], on_host: bool, shape_of: Callable[[Any], Any]) -> Extent:
    """`shape_of` takes what a pack hook returned."""
    sizes, unfolded = [0], 0
    for node in sorted(nodes, key=sequence_number):
        name, parents = type(node).__name__, node.next_functions
        # What is made of a weight alone does not grow with the batch.
        is_weight = len(parents) == 1 and hasattr(parents[0][0], "variable")
        if not (is_weight or name.startswith(_OPTIONAL + _VIEWS)):
            dense = (made for made in node._input_metadata if not made.is_nested_tensor)
            sizes.append(sum(map(_nbytes, dense)))
        if on_host and name == "ConvolutionBackward0":
            saved = node._raw_saved_input.data, node._raw_saved_weight.data
            if all(shapes := list(map(shape_of, saved))):
                settings = [getattr(node, f"_saved_{setting}") for setting in _SETTINGS]
                dtype = node._input_metadata[0].dtype
                unfolded = max(unfolded, unfolded_bytes(shapes[0], shapes[1], dtype, settings))
    totals = np.cumsum(sizes)
    runs = (min(run, len(totals) - 1) for run in _RUNS)
    widths = (int((totals[run:] - totals[: len(totals) - run]).max()) for run in runs)
    return Extent(tuple(widths), unfolded)


def _nbytes(made: Any) -> int:
    try:
        return int(math.prod(made.shape)) * made.dtype.itemsize
    except (RuntimeError, TypeError):  # It is undefined, or ragged.
        return 0
