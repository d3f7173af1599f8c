"""Give a step other tensors than those in its model, without changing the model.

A function mode swaps them in each call. It belongs to one thread, so no other sees a stand-in.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ..introspect.grad_fns import leaf_of
from ..introspect.tensors import is_bare
from ..ir.errors import PlannerError
from ..patches import Patch
from ..torch_compat.autograd import autograd_nodes, entry_points_wrapped
from ..torch_compat.compiler import is_being_compiled, never_a_compiled_frame
from ..torch_compat.modes import modes_set_aside, without_function_modes
from .journal import unwatched

_ACTIVE = threading.local()
_RNNS = torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu


def has_stand_ins() -> bool:
    """Then this thread's step is a trace, whose values are not the real ones."""
    return vars(_ACTIVE).get("mode") is not None


def standing_in_for(tensor: Tensor) -> Tensor:
    mode: StandIns | None = vars(_ACTIVE).get("mode")
    return mode.swapped(tensor) if mode else tensor


class StandIns(TorchFunctionMode):
    def __init__(self, make: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self._make = make
        self._known: dict[int, Tensor] = {}
        self._made: dict[int, Tensor] = {}
        self.rnn_dropout_bytes: list[int] = []
        """What each RNN would have taken beyond what it did."""

    def note(self, tensor: Tensor) -> None:
        """It gets its stand-in when the step first uses it."""
        is_sparse = type(tensor) is Tensor and tensor.is_sparse
        if (is_bare(tensor) or is_sparse) and not tensor.is_inference():
            self._known[id(tensor)] = tensor

    def of(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self._made:
            self._known[id(tensor)] = tensor
            with unwatched(), modes_set_aside():
                self._made[id(tensor)] = _dressed(self._make(tensor), tensor)
        return self._made[id(tensor)]

    def swapped(self, value: Any) -> Any:
        if id(value) in self._known:
            return self.of(value)
        if type(value) in (list, tuple):
            return type(value)(map(self.swapped, value))
        return {k: self.swapped(v) for k, v in value.items()} if type(value) is dict else value

    @never_a_compiled_frame
    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.compiler.is_compiling():
            return func(*args, **(kwargs or {}))
        args, kwargs = self.swapped(args), self.swapped(kwargs or {})
        if any(func is rnn for rnn in _RNNS) and args[0].is_cuda and len(args) == 9:
            return self._without_dropout(func, args)
        return func(*args, **kwargs)

    def _without_dropout(self, rnn: Any, args: tuple[Any, ...]) -> Any:
        """cuDNN draws it from a state of its own, for which there is no stand-in."""
        at = 5 if isinstance(args[3], bool) else 6
        results = rnn(*args[:at], 0.0, *args[at + 1 :])
        if args[at] and args[at + 1]:  # A mask and a copy between each two layers, and that state.
            self.rnn_dropout_bytes.append(2 * (args[at - 1] - 1) * results[0].nbytes + (4 << 20))
        return results

    @contextmanager
    def swapping(self) -> Iterator[None]:
        outer, _ACTIVE.mode = vars(_ACTIVE).get("mode"), self
        try:
            with _where_modes_do_not_reach, self:
                yield
        finally:
            _ACTIVE.mode = outer

    @contextmanager
    def in_backward(self, outputs: Any, accumulates: bool) -> Iterator[None]:
        """TorchScript and C++ extensions get the tensors themselves, but must leave no gradient."""
        with ExitStack() as stack:
            with without_function_modes():
                nodes = autograd_nodes(t for t in outputs if accumulates and isinstance(t, Tensor))
                for node in (n for n in nodes if id(leaf_of(n)) in self._known):
                    hook = partial(_divert, self.of(node.variable), threading.get_ident())
                    stack.enter_context(node.register_prehook(hook))
            with self:
                yield


def _divert(stand_in: Tensor, thread: int, gradients: Any) -> Any:
    if threading.get_ident() != thread or gradients[0] is None:
        return None
    stand_in.backward(gradients[0])
    return (None,)


def _dressed(tensor: Tensor, original: Tensor) -> Tensor:
    if isinstance(original, nn.Parameter):
        tensor = nn.Parameter(tensor, original.requires_grad)
    else:
        tensor.requires_grad_(original.requires_grad)
    for key, value in vars(original).items():
        vars(tensor).setdefault(key, value)
    return tensor


def _check_dtypes(given: Sequence[Any], stand_ins: Sequence[Any]) -> None:
    """Compiled kernels check nothing, and would write past the end of a narrower tensor."""
    with without_function_modes():
        for own, other in zip(given, stand_ins, strict=True):
            if own is not other and isinstance(own, Tensor) and own.dtype != other.dtype:
                raise PlannerError(
                    f"Code that was compiled for {own.dtype} cannot be planned for {other.dtype}. "
                    "Plan the model as it will train, or without torch.compile."
                )


@never_a_compiled_frame
def _apply(apply: Callable[..., Any], kind: type, /, *args: Any, **kwargs: Any) -> Any:
    mode = vars(_ACTIVE).get("mode")
    swapped = mode.swapped(args) if mode else args
    if kind.__name__ == "CompiledFunction":
        _check_dtypes(args, swapped)
    return apply(*swapped, **kwargs)


@never_a_compiled_frame
def _backward(backward: Callable[..., Any], outputs: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not (mode := vars(_ACTIVE).get("mode")) or is_being_compiled():
        return backward(outputs, *args, **kwargs)
    with mode.in_backward(outputs, kwargs.get("accumulate_grad", False)):
        return backward(outputs, *args, **kwargs)


# A custom Function's `apply` passes by function modes, and backward runs without them.
_where_modes_do_not_reach = Patch(lambda: entry_points_wrapped(_apply, _backward))
