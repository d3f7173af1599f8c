"""A function mode, on only in modules where the trace saw a call that needs it.

It cannot be on everywhere: torch's attention layers leave their fast path under any such mode.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..introspect.ops import changes_under_a_mode
from ..ir.transforms import CallHandler, call_through
from ..torch_compat.modes import set_function_mode


class SwitchedMode(TorchFunctionMode):
    """It goes on and off beneath the user's own modes. A subclass overrides `handle`."""

    is_on = _in_a_call = False

    def set(self, on: bool) -> None:
        # During a call torch has taken the mode off its stack, and will put it back.
        if on != self.is_on and not self._in_a_call:
            set_function_mode(self, on)
            self.is_on = on

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():  # As `torch.cond` does, even in eager code.
            return func(*args, **(kwargs or {}))
        self._in_a_call = True
        try:
            return self.handle(func, args, kwargs or {})
        finally:
            self._in_a_call = False


class Interceptor(SwitchedMode):
    def __init__(
        self,
        handlers: list[CallHandler],
        pause_recorder: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__()
        self._handlers, self._pause_recorder = handlers, pause_recorder

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not changes_under_a_mode(func, args, kwargs):
            return call_through(self._handlers, func, args, kwargs)
        with self._pause_recorder():
            return func(*args, **kwargs)
