"""Trace on the CPU what CUDA would run, where the two save different tensors.

Fake CUDA tensors abort a CPU build, so the calls are swapped above autograd instead. A CPU build
cannot say which attention kernel a card takes: the CUDA tests hold this copy against torch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..introspect.ops import STAND_INS
from ..patches import Patch
from ..torch_compat.autocast import (
    autocast_ops,
    handled_above_autocast,
    handlers_on,
    scoped_library,
    without_autocast,
)
from ..torch_compat.modes import without_function_modes
from ..torch_compat.ops import cudnn_attention, efficient_attention, flash_attention, math_attention
from ..torch_compat.tensors import FakeTensor
from .cuda_autocast import Casts, autocast_call

Capability = tuple[int, int]
_CAPABILITY: ContextVar[Capability] = ContextVar("capability")
_CASTS: ContextVar[Casts] = ContextVar("casts")


@contextmanager
def cuda_kernels(capability: Capability) -> Iterator[None]:
    """For the forward and the loss. Other threads are not affected."""
    _CAPABILITY.set(capability)
    casts: Casts = {}
    _CASTS.set(casts)
    try:
        with handlers_on():
            yield
    finally:
        casts.clear()


@Patch
@contextmanager
def cuda_kernels_registered() -> Iterator[None]:
    """Around the whole step."""
    ops = {*autocast_ops("AutocastCUDA"), *autocast_ops("AutocastCPU"), *_SWAPS}
    with handled_above_autocast(ops, _as_on_cuda), scoped_library(STAND_INS, "FRAGMENT") as library:
        _define_fused_rms_norm(library)
        yield


def _as_on_cuda(op: Any, go_on: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with without_function_modes():
        if not (torch.is_autocast_enabled("cpu") and op in autocast_ops("AutocastCUDA")):
            return _swapped(op, go_on, args, kwargs)
        op, cast, kwargs = autocast_call(op, args, kwargs, _CASTS.get())
        with without_autocast():
            return _swapped(op, op, cast, kwargs)


def _swapped(op: Any, plain: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    result = _SWAPS[op](*args, **kwargs) if op in _SWAPS else None
    return plain(*args, **kwargs) if result is None else result


def _dropout(x: Tensor, p: float, train: bool) -> Tensor | None:
    return torch.native_dropout(x, p, True)[0] if train and 0 < p < 1 and x.numel() else None


def attention_kernel(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    capability: Capability,
) -> str:
    """`cudnn`, `flash`, `efficient` or `math`."""
    backends, (major, minor), width = torch.backends.cuda, capability, query.shape[-1]
    if query.dim() != 4 or any(t.stride(-1) != 1 for t in (query, key, value)):
        return "math"
    is_older = torch.__version__ < "2.12"
    is_narrow = major >= 8 and query.dtype.itemsize == 2 and width <= 256
    if (
        backends.cudnn_sdp_enabled()
        and is_narrow
        and major in (9, 10)
        and (width <= 128 or width == 256 or (is_older and major == 9))
        and width % 8 == 0
        and (dropout_p * 16 % 1 == 0 or is_older)
        and not (mask is not None and mask.requires_grad)
        and not torch.are_deterministic_algorithms_enabled()
    ):
        return "cudnn"
    has_little_shared_memory = major == 12 or (major == 8 and minor >= 6)
    if (
        backends.flash_sdp_enabled()
        and is_narrow
        and mask is None
        and value.shape[-1] == width
        and not (is_causal and query.shape[2] != key.shape[2])
        and not (has_little_shared_memory and width > 192 and (width <= 224 or dropout_p))
    ):
        return "flash"
    dtypes = (torch.float32, torch.float16, torch.bfloat16)[: 3 if major >= 8 else 2]
    if (
        backends.mem_efficient_sdp_enabled()
        and query.dtype in dtypes
        and all(t.shape[-1] * t.itemsize % 16 == 0 for t in (query, value))
        and (query.shape[1] == key.shape[1] or torch.__version__ >= "2.14")
    ):
        return "efficient"
    return "math"


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    if not isinstance(query, FakeTensor):
        return None
    kernel = attention_kernel(query, key, value, mask, dropout_p, is_causal, _CAPABILITY.get())
    if mask is not None and mask.dtype is torch.bool:
        lowest, zero = (torch.scalar_tensor(n, dtype=query.dtype) for n in (-torch.inf, 0))
        mask = torch.where(mask, zero, lowest)
    if kernel == "cudnn":
        return cudnn_attention(query, key, value, mask, True, dropout_p, is_causal, scale=scale)[0]
    if kernel == "flash":
        padded = map(_aligned, (query, key, value))
        output = flash_attention(*padded, dropout_p, is_causal, scale=scale)[0]
        return output[..., : query.shape[-1]] if query.shape[-1] % 8 else output
    if kernel == "math":
        return math_attention(
            query, key, value, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
        )[0]
    if mask is not None:
        mask = _aligned(mask)[..., : key.shape[2]].expand(*query.shape[:3], key.shape[2])
    return efficient_attention(query, key, value, mask, True, dropout_p, is_causal, scale=scale)[0]


def _aligned(tensor: Tensor) -> Tensor:
    return F.pad(tensor, (0, -tensor.shape[-1] % 8)) if tensor.shape[-1] % 8 else tensor


def _rms_norm(
    input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor | None:
    if not isinstance(input, FakeTensor) or weight is None or weight.dtype != input.dtype:
        return None
    return getattr(torch.ops, STAND_INS).fused_rms_norm(input, weight)[0]


def _rms_norm_sizes(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.numel() // weight.numel(), dtype=torch.float32)


def _rms_norm_backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor, Tensor]:
    x, weight, _ = ctx.saved_tensors
    return gradient * x, torch.empty_like(weight)


def _define_fused_rms_norm(library: torch.library.Library) -> None:
    """A CPU build decomposes the fused kernel. This has its name and sizes, and never runs."""
    name = library.define("fused_rms_norm(Tensor x, Tensor w) -> (Tensor, Tensor)")
    torch.library.register_fake(f"{STAND_INS}::{name}", _rms_norm_sizes, lib=library)
    torch.library.register_autograd(
        f"{STAND_INS}::{name}",
        _rms_norm_backward,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output[1]),
        lib=library,
    )


_SWAPS: dict[Any, Any] = {
    torch.ops.aten.dropout.default: _dropout,
    torch.ops.aten.scaled_dot_product_attention.default: _attention,
    torch.ops.aten.rms_norm.default: _rms_norm,
}
