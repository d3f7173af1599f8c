"""A forward without gradients. It saves nothing, but its loss is as large as in training."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ..cross_entropy.deferred import DeferredUpcast, is_upcast
from ..cross_entropy.kernel import sliced_if_untrained
from ..cross_entropy.match import loss_call
from ..introspect.scopes import Scopes
from ..ir.names import module_of, split_name
from ..torch_compat.modes import set_function_mode
from .policy import Policy


class _Slicing(TorchFunctionMode):
    def __init__(self, policy: Policy, scopes: Scopes) -> None:
        super().__init__()
        self._scopes, self._on, self._in_a_call = scopes, False, False
        self._losses = {_module(name): slicing for name, slicing in policy.slicings.items()}
        self._upcasts = {
            _module(node): policy.slicings[loss].classes
            for loss, node in policy.layout.upcasts.items()
            if loss in policy.slicings
        }

    def follow(self) -> None:
        module = module_of(self._scopes.current)
        self.set(module in self._losses or module in self._upcasts)

    def set(self, on: bool) -> None:
        if on != self._on and not self._in_a_call:
            set_function_mode(self, on)
            self._on = on

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        kwargs, module, self._in_a_call = kwargs or {}, module_of(self._scopes.current), True
        try:
            if module in self._losses and (call := loss_call(func, args, kwargs)):
                if (loss := sliced_if_untrained(call, self._losses[module].rows)) is not None:
                    return loss
            elif is_upcast(func, args, kwargs) and self._upcasts.get(module) in args[0].shape[1:]:
                return DeferredUpcast.apply(args[0], lambda: None)
            return func(*args, **kwargs)
        finally:
            self._in_a_call = False


def _module(node: str) -> str:
    return module_of(split_name(node)[0])


@contextmanager
def losses_sliced(policy: Policy, paths: Mapping[int, str], root: nn.Module) -> Iterator[None]:
    scopes = Scopes(paths)
    mode = _Slicing(policy, scopes)
    try:
        with scopes.following(mode.follow, root):
            mode.follow()
            yield
    finally:
        mode.set(False)
