"""Run one call of a loss, or of a module, with its row-wise ops deferred."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...introspect.tensors import is_bare, map_items, tensors_in
from ...torch_compat.modes import without_function_modes
from ...torch_compat.tensors import address_of
from .deferred import Deferred, made_real
from .regions import Region, Starts
from .sources import Forward
from .steps import Site

_CROSS_ENTROPY = inspect.signature(F.cross_entropy)

Run = Callable[..., Any]


def call_in_a_loss(
    site: Site, forward: Forward, starts: Starts, func: Run, args: Any, kwargs: dict[str, Any]
) -> Any:
    if func is F.cross_entropy:
        given = _CROSS_ENTROPY.bind(*args, **kwargs).arguments
        if given.get("weight") is not None and given.get("label_smoothing"):
            # A mode would change its bits, so it is given logits that are deferred already.
            region = Region(site, forward, lambda info, tensors: True)
            given["input"] = region.run(given["input"].clone)
            return func(**given)
    region = Region(site, forward, starts)
    if not site.is_exact and getattr(func, "__name__", "") in _PRODUCTS:
        args = map_items(Tensor, region.gated, args)
    return region.run(lambda: func(*args, **kwargs))


_PRODUCTS = {"linear", "matmul", "__matmul__", "mm", "addmm"}


def has_rows(tensor: Any) -> bool:
    if not (isinstance(tensor, Tensor) and is_bare(tensor) and tensor.is_floating_point()):
        return False
    return tensor.dim() > 1 and tensor.numel() > 0


def call_in_tiles(
    rows: int, forward: Forward, module: nn.Module, function: Run, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Its Python runs once, on tensors of the usual shapes. Only the ops are run in tiles."""
    with without_function_modes():
        tokens = args[0].shape[:-1].numel() if args and has_rows(args[0]) else 0
        address = tokens and address_of(args[0].untyped_storage())
    if tokens <= (0 if torch.is_grad_enabled() else rows):
        return function(*args, **kwargs)

    def reads_the_input(tensors: list[Tensor]) -> bool:
        return any(is_bare(t) and address_of(t.untyped_storage()) == address for t in tensors)

    site = Site(rows, is_exact=False, tokens=tokens)
    region = Region(site, forward, lambda info, tensors: reads_the_input(tensors))
    for parameter in module.parameters():
        region.gated(parameter)
    with forward.releasing():
        with _Gating(region, reads_the_input):
            output = region.run(lambda: function(*args, **kwargs))
        output = made_real(output)
    return output


class _Gating(TorchFunctionMode):
    def __init__(self, region: Region, reads_the_input: Callable[[list[Tensor]], bool]) -> None:
        super().__init__()
        self._region, self._reads_the_input = region, reads_the_input

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = tensors_in((*args, *kwargs.values()))
        if len(tensors) > 1 and torch.is_grad_enabled():
            with without_function_modes():
                is_tiled = Deferred in types or self._reads_the_input(tensors)
            if is_tiled:
                args = [self._gated(value) for value in args]
                kwargs = {key: self._gated(value) for key, value in kwargs.items()}
        return func(*args, **kwargs)

    def _gated(self, value: Any) -> Any:
        return self._region.gated(value) if isinstance(value, Tensor) else value
