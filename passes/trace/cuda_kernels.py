"""Trace on the CPU what CUDA would run, where the two save different tensors.

Fake CUDA tensors abort a CPU build, so the calls are swapped above autograd instead.
"""

from __future__ import annotations

import types
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ..ops import STAND_INS, map_items
from ..torch_private import FakeTensor, efficient_attention, flash_attention

_HALF = (torch.float16, torch.bfloat16)
# CUDA's autocast runs these in float32, and the CPU's does not.
_AUTOCAST_WIDENS = {"softmax", "log_softmax", "layer_norm", "group_norm", "rms_norm", "sum", "pow"}
_AUTOCAST_WIDENS |= {"__pow__", "__rpow__", "exp", "expm1", "log", "log1p", "log2", "log10"}
_AUTOCAST_WIDENS |= {"rsqrt", "reciprocal", "softplus", "cumsum", "cumprod", "norm", "logsumexp"}


class CudaKernels(TorchFunctionMode):
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.multi_head_attention_forward:
            with self:
                return _OPEN_MULTI_HEAD(*args, **kwargs)
        if torch.is_autocast_enabled("cpu"):
            if getattr(func, "__name__", "") in _AUTOCAST_WIDENS:
                args = _cast(args, _HALF, torch.float32)
                values = _cast(kwargs.values(), _HALF, torch.float32)
                kwargs = dict(zip(kwargs, values, strict=True))
            elif func is F.scaled_dot_product_attention:
                args = _cast(args, (torch.float32,), torch.get_autocast_dtype("cpu"))
        swapped = _SWAPS[func](*args, **kwargs) if func in _SWAPS else None
        return func(*args, **kwargs) if swapped is None else swapped


def _cast(values: Any, dtypes: tuple[torch.dtype, ...], to: torch.dtype) -> list[Any]:
    return map_items(Tensor, lambda t: t.to(to) if t.dtype in dtypes else t, values)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    fused = training and 0 < p < 1 and not inplace
    return torch.native_dropout(input, p, True)[0] if fused else None


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """Flash attention where it applies, else the memory-efficient kernel, else the plain ops."""
    width = query.shape[-1]
    if not isinstance(query, FakeTensor) or query.dim() != 4 or query.dtype is torch.float64:
        return None
    if query.dtype in _HALF and attn_mask is None and width <= 256 and width % 8 == 0:
        return flash_attention(query, key, value, dropout_p, is_causal, scale=scale)[0]
    if query.shape[1] != key.shape[1] or width * query.element_size() % 16:
        return None
    if attn_mask is not None:
        if attn_mask.dtype is torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), query.new_full((), -torch.inf))
        attn_mask = attn_mask.to(query.dtype).expand(*query.shape[:3], key.shape[2])
    return efficient_attention(
        query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale
    )[0]


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    if not isinstance(input, FakeTensor) or weight is None or weight.dtype != input.dtype:
        return None
    return _fused_rms_norm(input, weight)[0]


# The fused kernel is decomposed on a CPU build. These have its name and sizes, and never run.
torch.library.define(f"{STAND_INS}::fused_rms_norm", "(Tensor x, Tensor w) -> (Tensor, Tensor)")
_fused_rms_norm = getattr(torch.ops, STAND_INS).fused_rms_norm


def _rms_norm_sizes(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.numel() // weight.numel(), dtype=torch.float32)


def _rms_norm_backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor, Tensor]:
    x, weight, _ = ctx.saved_tensors
    return gradient * x, torch.empty_like(weight)


torch.library.register_fake(f"{STAND_INS}::fused_rms_norm", _rms_norm_sizes)
torch.library.register_autograd(
    f"{STAND_INS}::fused_rms_norm",
    _rms_norm_backward,
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output[1]),
)

_SWAPS: dict[Any, Any] = {
    F.dropout: _dropout,
    F.scaled_dot_product_attention: _attention,
    F.rms_norm: _rms_norm,
    torch.rms_norm: _rms_norm,
}

# A mode is off inside the call that it handles. This copy does not defer to one, so the mode can
# be on again for the attention and dropout within.
_OPEN_MULTI_HEAD = types.FunctionType(
    F.multi_head_attention_forward.__code__,
    {**vars(F), "has_torch_function": lambda tensors: False},
    argdefs=F.multi_head_attention_forward.__defaults__,
)
