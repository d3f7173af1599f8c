"""A function mode, on only in modules where the trace saw a call that needs it.

It cannot be on everywhere: torch's attention layers leave their fast path under any such mode.
"""

from collections.abc import Callable, Container, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from ..cross_entropy.deferred import DeferredUpcast, is_upcast
from ..cross_entropy.kernel import Source, default_rows, sliced, why_not_sliced
from ..cross_entropy.match import LABEL, LossCall, Origins, loss_call
from ..introspect.ops import changes_under_a_mode
from ..introspect.scopes import Scopes
from ..ir.names import node_name
from ..torch_compat.modes import set_function_mode


class Slicing(NamedTuple):
    rows: int | None
    classes: int
    links: int
    """How many of the upcast and the `log_softmax` before the loss each slice redoes."""


class Interceptor(TorchFunctionMode):
    def __init__(
        self,
        slicings: Mapping[str, Slicing],
        deferred: Container[str],
        scopes: Scopes,
        pause_recorder: Callable[[], AbstractContextManager[None]],
        fallbacks: list[str],
    ) -> None:
        super().__init__()
        self._slicings, self._scopes, self._pause_recorder = slicings, scopes, pause_recorder
        self._deferred, self._fallbacks = deferred, fallbacks
        classes = {slicing.classes for slicing in slicings.values() if slicing.links}
        self._origins = Origins(Source.of, classes)
        self._on = self._in_a_call = False

    def set(self, on: bool) -> None:
        # During a call torch has taken the mode off its stack, and will put it back.
        if on != self._on and not self._in_a_call:
            set_function_mode(self, on)
            self._on = on

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():  # As `torch.cond` does, even in eager code.
            return func(*args, **(kwargs or {}))
        kwargs, self._in_a_call = kwargs or {}, True
        try:
            call = loss_call(func, args, kwargs)
            if call or changes_under_a_mode(func, args, kwargs):
                with self._pause_recorder():
                    loss = self._sliced(call) if call else None
                    return func(*args, **kwargs) if loss is None else loss
            is_spared = self._deferred and torch.is_grad_enabled() and is_upcast(func, args, kwargs)
            result = self._deferred_upcast(args[0]) if is_spared else None
            result = func(*args, **kwargs) if result is None else result
            self._origins.note(func, args, kwargs, result)
            return result
        finally:
            self._in_a_call = False

    def _deferred_upcast(self, logits: torch.Tensor) -> torch.Tensor | None:
        name = node_name(self._scopes.current, self._scopes.next_op("to_copy"))
        if name not in self._deferred:
            return None
        self._scopes.name_op("to_copy")
        on_read = partial(self._fallbacks.append, f"{name} is read by more than the loss")
        with self._pause_recorder():
            return DeferredUpcast.apply(logits, on_read)

    def _sliced(self, call: LossCall) -> Any:
        links, scopes = self._origins.take(call), self._scopes
        name = node_name(scopes.current, scopes.name_op(LABEL))
        slicing = self._slicings.get(name)
        if slicing is None or not call.is_trained:
            return None
        links = links[: slicing.links]
        if refusal := why_not_sliced(call, links):
            self._fallbacks.append(f"{name} is not sliced, since {refusal}")
            return None
        if len(links) < slicing.links:
            self._fallbacks.append(f"{name} gets its logits by another way than in the sample")
        return sliced(call, links, slicing.rows or default_rows(len(call.scores)))
