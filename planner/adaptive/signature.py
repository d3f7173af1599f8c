"""What, of a call's arguments, decides the memory that it needs. And the same call, but larger."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from passes.introspect.objects import assign
from passes.introspect.reachable import reachable
from passes.introspect.tensors import fields_of, is_bare, shape_of, storages_of
from passes.ir.errors import PlannerError
from passes.torch_compat.tensors import map_chosen

Sizes = tuple[tuple[int, ...], ...]
"""The dimensions of each tensor, array and list of texts or numbers."""
Arguments = tuple[tuple[Any, ...], dict[str, Any]]
Path = tuple[Hashable, ...]

_DEPTH = 4
_MODELS = (nn.Module, Optimizer)


@dataclass(frozen=True)
class Signature:
    kind: Hashable
    """Calls of different kinds share no plan."""
    sizes: Sizes
    padded: tuple[bool, ...] = ()
    """Whether each mask has padding, which takes more memory."""
    gradients: int = 0
    """How many weights may have a gradient before backward."""
    retains_graph: bool = False


def volume(sizes: Sizes) -> int:
    return sum(map(math.prod, sizes))


def describe(arguments: Arguments) -> tuple[Signature, list[Any]]:
    """Also returns which models, and objects that hold models, are among the arguments."""
    kinds: list[Hashable] = []
    sizes, padded, models = [], [], []
    for path, value in _parts(arguments, (), _DEPTH):
        form: Any = type(value)
        if isinstance(value, Tensor):
            is_dense = value.layout is torch.strided and not value.is_nested
            # A convolution takes another kernel for a single row, which needs more than for two.
            layout = is_dense and (value.is_contiguous(), value.dim() > 3 and len(value) == 1)
            form = value.dtype, value.device, value.requires_grad, value.dim(), layout
            if is_dense and _is_a_mask(path, value):
                padded.append(not value.all())
        if (own := _sizes_of(value)) is not None:
            sizes.append(own)
            form = form, len(own)
        elif isinstance(value, (bool, Enum, torch.dtype)):  # These have only a few values.
            form = value
        elif _holds_models(value):
            models.append(weakref.ref(value) if isinstance(value, _MODELS) else id(value))
        kinds.append((path, form))
    return Signature(tuple(kinds), tuple(sizes), tuple(padded)), models


def _is_a_mask(path: Path, tensor: Tensor) -> bool:
    """Libraries skip one that is all ones."""
    is_named = "mask" in str(path[-1]) and not tensor.is_floating_point()
    return not tensor.is_meta and (is_named or tensor.dtype is torch.bool)


def _parts(value: Any, path: Path, depth: int) -> Iterator[tuple[Path, Any]]:
    items: Any = None
    if isinstance(value, Mapping):
        items = sorted(value.items(), key=lambda item: str(item[0]))
    elif isinstance(value, (list, tuple)) and not _is_flat(value):
        items = enumerate(value)
    elif depth and not isinstance(value, (Tensor, Enum)) and not _holds_models(value):
        items, depth = fields_of(value).items() or None, depth - 1
    if items is None:
        yield path, value
    for key, item in items or ():
        yield from _parts(item, (*path, key), depth)


def _holds_models(value: Any) -> bool:
    """The counters and logs of such an object are no part of the batch."""
    parts = () if isinstance(value, Tensor) else (value, *fields_of(value).values())
    return any(isinstance(part, _MODELS) for part in parts)


def _is_flat(value: Any) -> bool:
    kinds = set(map(type, value)) if type(value) is list else None
    return bool(kinds and (kinds == {str} or kinds <= {int, float}))


def _sizes_of(value: Any) -> tuple[int, ...] | None:
    if isinstance(value, Tensor):
        stored = [] if is_bare(value) else [storage.nbytes() for storage in storages_of(value)]
        return *shape_of(value), *stored
    if isinstance(value, np.ndarray):
        return value.shape
    if _is_flat(value):
        return (len(value), max(map(len, value))) if type(value[0]) is str else (len(value),)
    return None


@contextmanager
def enlarged(arguments: Arguments, sizes: Sizes) -> Iterator[tuple[Arguments, int]]:
    """Each dimension goes on with its last entry, so indices stay valid and padding stays.

    It also yields what the storages of the replaced tensors hold beside them.
    """
    values = (value for _, value in _parts(arguments, (), _DEPTH) if _sizes_of(value) is not None)
    pairs = [(v, own) for v, own in zip(values, sizes, strict=True) if _sizes_of(v) != own]
    changes = {id(value): _enlarged(value, own) for value, own in pairs}
    tensors = {id(value): value for value, _ in pairs if isinstance(value, Tensor)}.values()
    stored = sum(storage.nbytes() for storage in {t.untyped_storage() for t in tensors})
    with ExitStack() as undo:
        for place, value in list(reachable(arguments, enters_modules=False)):
            if id(value) in changes and not isinstance(place.holder, (tuple, deque, set)):
                undo.callback(assign, place.holder, place.key, value)
                assign(place.holder, place.key, changes[id(value)])
        yield map_chosen(changes, arguments), max(0, stored - sum(t.nbytes for t in tensors))


def _enlarged(value: Any, sizes: tuple[int, ...]) -> Any:
    if isinstance(value, list):
        longer = value + value[-1:] * (sizes[0] - len(value))
        if sizes[1:]:
            at = longer.index(longest := max(longer, key=len))
            longer[at] = ((longest + " ") * sizes[1])[: sizes[1]]
        return longer
    if not math.prod(value.shape) or (isinstance(value, Tensor) and not is_bare(value)):
        raise PlannerError("An empty, sparse or subclassed tensor cannot be enlarged.")
    if isinstance(value, np.ndarray):
        return np.pad(
            value, [(0, n - own) for n, own in zip(sizes, value.shape, strict=True)], "edge"
        )
    larger = _empty_like(value, sizes)
    larger[tuple(map(slice, value.shape))] = value.detach()
    for dim, own in enumerate(value.shape):
        larger.narrow(dim, own, sizes[dim] - own).copy_(larger.narrow(dim, own - 1, 1).clone())
    return larger.requires_grad_(value.requires_grad)


def _empty_like(tensor: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """With its order of dimensions, and its gaps, which decide what a reshape copies."""
    order, room = tensor.dim_order(), list(sizes)
    for outer, inner in itertools.pairwise(order):
        room[inner] += tensor.stride(outer) > tensor.stride(inner) * tensor.size(inner)
    whole = torch.empty_permuted(room, order, dtype=tensor.dtype, device=tensor.device)
    return whole[tuple(map(slice, sizes))].detach()
