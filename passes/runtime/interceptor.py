"""A function mode, on only in modules where the trace saw a call that needs it.

It cannot be on everywhere: torch's attention layers leave their fast path under any such mode.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from torch.overrides import TorchFunctionMode

from ..sensitive import is_sensitive
from ..torch_private import set_function_mode


class Interceptor(TorchFunctionMode):
    def __init__(self, pause_recorder: Callable[[], AbstractContextManager[None]]) -> None:
        super().__init__()
        self._pause_recorder = pause_recorder
        self._on = self._in_a_call = False

    def set(self, on: bool) -> None:
        # During a call torch has taken the mode off its stack, and will put it back.
        if on != self._on and not self._in_a_call:
            set_function_mode(self, on)
            self._on = on

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, self._in_a_call = kwargs or {}, True
        try:
            if is_sensitive(func, args, kwargs):
                with self._pause_recorder():
                    return func(*args, **kwargs)
            return func(*args, **kwargs)
        finally:
            self._in_a_call = False
