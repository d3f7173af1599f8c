"""The function mode of a trace: it sees calls as Python makes them, before they are decomposed."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..introspect.ops import changes_under_a_mode
from ..introspect.tensors import DATA, tensors_in
from ..ir.transforms import CallHandler, call_through
from ..torch_compat.modes import has_dispatch_mode
from .layer_drop import CoinFlips
from .observer import Observer

# Triton, ctypes and NumPy take a tensor's memory through these.
_HANDS_OUT_MEMORY = {"data_ptr", "numpy", "__array__", "__dlpack__"}
_ASKED_BY_MODULE_TO = "_has_compatible_shallow_copy_type"


class CallWatcher(TorchFunctionMode):
    def __init__(
        self, observer: Observer, handlers: Sequence[CallHandler], coin_flips: CoinFlips
    ) -> None:
        super().__init__()
        self._observer, self._handlers, self._coin_flips = observer, handlers, coin_flips

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():  # As `torch.cond` does, even in eager code.
            return func(*args, **(kwargs or {}))
        observer, name, kwargs = self._observer, getattr(func, "__name__", ""), kwargs or {}
        observer.is_under_another_mode = has_dispatch_mode() > 1
        if name in _HANDS_OUT_MEMORY:
            observer.on_exposed(args[0], name)
        elif name == "__set__" and func == DATA.__set__ and observer.builder.phase == "forward":
            observer.legality.rebound(args[0])
        elif name == _ASKED_BY_MODULE_TO:
            observer.on_conversion(args[1])
        elif name == "tolist":
            observer.on_read(args[0], name)
        elif name == "tensor_split":  # It reads a tensor of indices without an op.
            for indices in tensors_in((*args, *kwargs.values()))[1:]:
                observer.on_read(indices, name)
        elif observer.builder.phase == "forward" and changes_under_a_mode(func, args, kwargs):
            with observer.unrecorded(f"recording {name} would change its bits"):
                return func(*args, **kwargs)
        result = call_through(self._handlers, func, args, kwargs)
        self._coin_flips.note(func, args, result)
        return result
