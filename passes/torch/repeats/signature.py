"""What, besides Python's own state, decides the ops of a call."""

from collections.abc import Collection, Hashable
from itertools import chain, count
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from .. import C
from ..tensors import is_plain
from . import NotRepeatable
from .guard import ATOMS

_SETTINGS = [
    getattr(C, f"_get_{name}")
    for name in (
        *("mkldnn_enabled", "cudnn_enabled", "cudnn_benchmark", "deterministic_algorithms"),
        *(f"{kind}_sdp_enabled" for kind in ("flash", "mem_efficient", "math", "cudnn")),
        "math_sdp_allow_fp16_bf16_reduction",
    )
]
_SETTINGS += [torch.get_default_dtype, torch.is_autocast_cache_enabled, torch.get_num_threads]
_SETTINGS += [C._is_fwd_grad_enabled, C._is_torch_function_enabled]


def settings() -> Hashable:
    """The dispatcher's keys tell of autocast, tracing, inference mode and `torch.func`."""
    return (
        C._dispatch_tls_local_include_set().raw_repr(),
        C._dispatch_tls_local_exclude_set().raw_repr(),
        torch.get_autocast_dtype("cpu"),
        torch.get_autocast_dtype("cuda"),
        forward_ad._current_level,
        *C._get_sdp_priority_order(),
        *[setting() for setting in _SETTINGS],
    )


def outline(value: Any, tensors: list[Tensor]) -> Hashable:
    """Arguments by value, with a gap for each tensor, which goes into `tensors`."""
    kind = type(value)
    if kind is Tensor or kind is nn.Parameter:
        tensors.append(value)
        return Tensor
    if value is None:
        return None
    if kind is tuple or kind is list:
        return kind, *[outline(item, tensors) for item in value]
    if kind is dict:
        return kind, *value, *[outline(item, tensors) for item in value.values()]
    if kind not in ATOMS:
        raise NotRepeatable(f"it is given a {kind.__qualname__}")
    return kind.__name__, repr(value) if kind is float else value  # 0.0 equals -0.0.


class Traits:
    """All about some tensors but their values."""

    def __init__(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            if type(tensor) not in (Tensor, nn.Parameter) or not is_plain(tensor):
                raise NotRepeatable("it has a sparse, nested or subclassed tensor")
        # The compiler's own check, of class, dispatch keys, device, dtype, sizes and the like.
        self._check = C._dynamo.guards.TensorGuards(
            *_distinct(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
        ).check
        self._count, self._rest = len(_distinct(tensors)), _unchecked(tensors)

    def describe(self, tensors: list[Tensor]) -> bool:
        distinct = _distinct(tensors)
        is_alike = len(distinct) == self._count and self._check(*distinct)
        return is_alike and _unchecked(tensors) == self._rest


def _distinct(tensors: list[Tensor]) -> Collection[Tensor]:
    return dict(zip(map(id, tensors), tensors, strict=True)).values()


def _unchecked(tensors: list[Tensor]) -> list[object]:
    """Which are the same tensor or have the same storage, their offsets and their attributes."""
    marks = [*map(id, tensors), *map(id, list(map(Tensor.untyped_storage, tensors)))]
    firsts: dict[int, int] = {}
    return [
        *map(firsts.setdefault, marks, count()),
        *map(Tensor.storage_offset, tensors),
        *chain.from_iterable(map(vars, tensors)),
    ]
