"""The function mode of a trace: it sees calls as Python makes them, before they are decomposed."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..cross_entropy.match import loss_call
from ..introspect.ops import changes_under_a_mode
from ..introspect.tensors import DATA
from .layer_drop import RiggedDraws
from .losses import LossSites
from .observer import Observer

# Triton, ctypes and NumPy take a tensor's memory through these.
_HANDS_OUT_MEMORY = {"data_ptr", "numpy", "__array__", "__dlpack__"}


class CallWatcher(TorchFunctionMode):
    def __init__(self, observer: Observer, losses: LossSites, draws: RiggedDraws) -> None:
        super().__init__()
        self._observer, self._losses, self._draws = observer, losses, draws

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():  # As `torch.cond` does, even in eager code.
            return func(*args, **(kwargs or {}))
        observer, name, kwargs = self._observer, getattr(func, "__name__", ""), kwargs or {}
        if name in _HANDS_OUT_MEMORY:
            observer.on_exposed(args[0], name)
        elif name == "__set__" and func == DATA.__set__ and observer.ledger.phase == "forward":
            observer.legality.rebound(args[0])
        elif name == "tolist":
            observer.on_read(args[0], name)
        elif observer.ledger.phase == "forward" and changes_under_a_mode(func, args, kwargs):
            with observer.unrecorded(f"recording {name} would change its bits"):
                return func(*args, **kwargs)
        elif call := loss_call(func, args, kwargs):
            with self._losses.around(call):
                return func(*args, **kwargs)
        result = func(*args, **kwargs)
        self._losses.note(func, args, kwargs, result)
        self._draws.note(func, args, result)
        return result
