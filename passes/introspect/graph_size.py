"""Size up a forward from its autograd graph, in the same way in the trace and in a run."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch

from ..torch_compat.autograd import node_class, results_metadata, save_named, saved_scalars
from ..torch_compat.backends import backend_flags, convolution_backend
from .grad_fns import GEOMETRY

# Autocast caches casts, and tiles add nodes that make nothing.
_OPTIONAL = ("ToCopy", "_Rows", "AccumulateGrad")
VIEW_NODES = (
    *("View", "UnsafeView", "Reshape", "TBackward", "Transpose", "Permute", "Expand", "Alias"),
    *("Slice", "Select", "Squeeze", "Unsqueeze", "AsStrided", "Split", "Unbind"),
)
_CONVOLUTION = node_class("ConvolutionBackward0")
_settings_of = saved_scalars(*GEOMETRY)


def counted(nodes: list[Any]) -> list[Any]:
    left_out = _OPTIONAL + VIEW_NODES
    kinds = {kind for kind in set(map(type, nodes)) if not kind.__name__.startswith(left_out)}
    return [node for node in nodes if type(node) in kinds]


def result_bytes(nodes: Iterable[Any]) -> list[int]:
    sizes = []
    for results in map(results_metadata, nodes):
        nbytes = 0
        for made in results:
            try:
                nbytes += operator.index(math.prod(made.shape)) * made.dtype.itemsize
            except (RuntimeError, TypeError, AttributeError):  # It is undefined, or ragged.
                continue
        sizes.append(nbytes)
    return sizes


def most_unfolded(nodes: list[Any], on_host: bool, shape_of: Callable[[Any], Any]) -> int:
    """The most bytes that one of them unfolds. `shape_of` takes what a pack hook returned."""
    if not (on_host and _CONVOLUTION in map(type, nodes)):
        return 0
    backend = torch.get_num_threads(), *backend_flags()  # These decide which kernel runs.
    convolutions = (node for node in nodes if type(node) is _CONVOLUTION)
    return max(_unfolded_by(node, shape_of, backend) for node in convolutions)


def _unfolded_by(node: Any, shape_of: Callable[[Any], Any], backend: Hashable) -> int:
    try:
        saved = [save_named(node, operand).data for operand in ("input", "weight")]
    except RuntimeError:  # A backward pass has released them.
        return 0
    if not all(shapes := list(map(shape_of, saved))):
        return 0
    settings = _settings_of(node)
    dtype = results_metadata(node)[0].dtype
    return _known_unfolded_bytes(backend, shapes[0], shapes[1], dtype, settings)


@functools.lru_cache(maxsize=1024)
def _known_unfolded_bytes(backend: Hashable, *convolution: Any) -> int:
    return unfolded_bytes(*convolution)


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
