"""CUDA's autocast for tensors on the CPU. torch's own rule for each op is asked, and followed."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..introspect.tensors import map_items
from ..torch_compat.autocast import only_cuda_autocast
from ..torch_compat.modes import DispatchMode
from ..torch_compat.tensors import FakeTensor, new_fake_mode

_CARD = torch.device("cuda", 0)
_fake_mode = functools.cache(new_fake_mode)

Casts = dict[int, tuple[Tensor, Tensor]]
"""By id, each weight that was narrowed, and its copy. Autocast makes that only once."""


def autocast_call(
    op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], casts: Casts
) -> tuple[Any, list[Any], dict[str, Any]]:
    """The op and the arguments that CUDA's autocast would hand on."""
    narrow, listener = torch.get_autocast_dtype("cpu"), _Listener()

    def cast(token: Tensor) -> Tensor:
        tensor, dtype = listener.sources[token], token.dtype
        is_weight = tensor.is_leaf and tensor.requires_grad and tensor.dtype is torch.float32
        if not (is_weight and dtype is narrow and torch.is_autocast_cache_enabled()):
            return tensor.to(dtype)
        if id(tensor) not in casts:
            casts[id(tensor)] = tensor, tensor.to(dtype)
        return casts[id(tensor)][1]

    with only_cuda_autocast(narrow):
        args, kwargs = _mapped(lambda t: listener.token(t, t.dtype), args, kwargs)
        try:
            with listener:
                op(*args, **kwargs)
        except _Heard as heard:
            op, args, kwargs = heard.args
    return op, *_mapped(cast, args, kwargs)


def _mapped(change: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """From the last argument to the first, as compiled C++ evaluates them."""
    values = map_items(Tensor, change, [*args, *kwargs.values()][::-1])[::-1]
    return values[: len(args)], dict(zip(kwargs, values[len(args) :], strict=True))


class _Heard(Exception):
    """Holds the call that autocast handed on."""


class _Listener(DispatchMode):
    """Its tokens claim to be on a card. It notes their casts, and stops at the op itself."""

    def __init__(self) -> None:
        super().__init__()
        self.sources: dict[Tensor, Tensor] = {}

    def token(self, source: Tensor, dtype: torch.dtype) -> Tensor:
        meta = torch.empty(source.shape, dtype=dtype, device="meta")
        token = FakeTensor(_fake_mode(), meta, _CARD)
        self.sources[token] = source
        return token

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.prim.device.default:
            return _CARD
        if op is torch.ops.aten.to.dtype:
            return self.token(self.sources[args[0]], args[1])
        raise _Heard(op, args, kwargs or {})
