"""A float32 copy of a tensor that is made only if something reads it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...introspect.ops import OPS
from ...introspect.tensors import is_bare, map_items
from ...ir.errors import PlannerError
from ...torch_compat.tensors import no_torch_function, version_of, wrapper_subclass


def is_upcast(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this call does nothing but make a contiguous float32 copy, to be differentiated."""
    name, rest = getattr(func, "__name__", ""), [*args[1:], *kwargs.values()]
    is_cast = not rest if name == "float" else name in ("to", "type") and len(rest) == 1
    if not (is_cast and all(each is torch.float32 for each in rest) and is_bare(args[0])):
        return False
    source = args[0]
    return source.is_floating_point() and source.element_size() < 4 and source.is_contiguous()


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else version_of(tensor)


class _Copy:
    def __init__(self, source: Tensor, on_read: Callable[[], None]) -> None:
        self._source, self._version, self._on_read = source, _version(source), on_read
        self._made: Tensor | None = None

    def source_of(self, view: Tensor) -> Tensor:
        """The same elements before the upcast, if they will still do."""
        if self._made is not None or _version(self._source) != self._version:
            return self.seen_as(view)
        offset = self._source.storage_offset() + view.storage_offset()
        return self._source.as_strided(view.shape, view.stride(), offset)

    def seen_as(self, view: Tensor) -> Tensor:
        if self._made is None:
            if _version(self._source) != self._version:
                raise PlannerError(
                    "The logits were changed in place before their float32 copy was read, on a "
                    "path that the sample did not take. Plan again with a sample that takes it."
                )
            self._on_read()
            self._made = self._source.detach().float()
        return self._made.as_strided(view.shape, view.stride(), view.storage_offset())


class Deferred(Tensor):
    """It can be reshaped for free. Any other op gets the real copy."""

    __torch_function__ = no_torch_function
    copy: _Copy

    @staticmethod
    def of(copy: _Copy, like: Tensor, device: torch.device) -> Deferred:
        tensor = wrapper_subclass(
            Deferred,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=torch.float32,
            device=device,
        )
        tensor.copy = copy
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if OPS[op].is_view and isinstance(first, Deferred):
            meta = torch.empty(0, device="meta")
            meta = meta.set_(
                meta.untyped_storage(), first.storage_offset(), first.shape, first.stride()
            )
            views = op(meta, *args[1:], **kwargs)
            if getattr(views, "dtype", torch.float32) is torch.float32:
                return map_items(Tensor, lambda t: cls.of(first.copy, t, first.device), [views])[0]
        real = map_items(Deferred, lambda t: t.copy.seen_as(t), [*args, *kwargs.values()])
        return op(*real[: len(args)], **dict(zip(kwargs, real[len(args) :], strict=True)))


def made_real(tensor: Tensor) -> Tensor:
    return tensor.copy.seen_as(tensor) if isinstance(tensor, Deferred) else tensor


class DeferredUpcast(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, source: Tensor, on_read: Callable[[], None]) -> Tensor:
        ctx.dtype, like = source.dtype, torch.empty_like(source, device="meta")
        return Deferred.of(_Copy(source, on_read), like, source.device)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient.to(ctx.dtype), None
