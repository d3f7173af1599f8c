"""Dispatch modes and function modes: being one, and hiding from them."""

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..ir import Result
from . import PLANNING, C, Private, needs
from .compiler import never_a_compiled_frame

TorchDispatchMode: Any = Private("torch.utils._python_dispatch").TorchDispatchMode
_DeviceContext = Private("torch.utils._device").DeviceContext
_FUNCTION_MODES = Private("torch.overrides")
_ABOVE_KERNELS = (
    *("Python", "PythonTLSSnapshot", "ADInplaceOrView"),
    *("AutogradFunctionality", "AutogradOther", "AutogradNestedTensor"),
    *("AutocastCPU", "AutocastCUDA", "AutocastIPU"),
    *("FuncTorchDynamicLayerFrontMode", "FuncTorchDynamicLayerBackMode"),
)


@functools.cache
@needs(PLANNING)
def dispatch_key(name: str) -> Any:
    return getattr(torch._C.DispatchKey, name)


@functools.cache
def dispatch_keys(names: tuple[str, ...]) -> Any:
    return functools.reduce(operator.or_, (C.DispatchKeySet(dispatch_key(n)) for n in names))


@functools.cache
def composite_kernel(op: Any) -> Callable[..., Any] | None:
    """Of an op that is only made of others. Autograd runs it first, except in inference mode."""
    if getattr(op, "namespace", "") != "aten" or not C._dispatch_has_kernel(op.name()):
        return None
    key = dispatch_key("CompositeImplicitAutograd")
    has = functools.partial(C._dispatch_has_kernel_for_dispatch_key, op.name())
    is_composite = has(key) and not any(has(dispatch_key(name)) for name in ("CPU", "CUDA"))
    return functools.partial(op._op_dk, key) if is_composite else None


class DispatchMode(TorchDispatchMode):  # type: ignore[misc]
    """A mode that sits under all others, where it sees the ops that really run."""

    # Higher-order ops such as flex attention reach `__torch_dispatch__` instead of raising.
    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        # torch keeps the compiler out with a wrapper, at 3 µs an op. Marking the code is free.
        never_a_compiled_frame(cls.__torch_dispatch__)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled code falls back to eager under the mode, which changes its numbers.
        return True

    # These leave out `__enter__`, whose flags are slow to set and only tell the compiler to stop.

    def push(self) -> None:
        C._push_on_torch_dispatch_stack(self)

    @contextmanager
    def pushed(self) -> Iterator[None]:
        self.push()
        try:
            yield
        finally:
            self.pop_from_under_others()

    def push_under_others(self) -> None:
        if not has_dispatch_mode():
            return self.push()
        for mode in (self, *reversed(pop_modes_down_to(None))):
            C._push_on_torch_dispatch_stack(mode)

    def pop_from_under_others(self) -> None:
        if has_dispatch_mode() == 1 and C._get_dispatch_stack_at(0) is self:
            C._pop_torch_dispatch_stack(None)
            return
        for mode in reversed(pop_modes_down_to(self)):
            C._push_on_torch_dispatch_stack(mode)


def pop_modes_down_to(last: DispatchMode | None) -> list[Any]:
    """The user's modes above it, topmost first. Fake and proxy modes have slots of their own."""
    above = []
    while depth := C._len_torch_dispatch_stack():
        if hasattr(C._get_dispatch_stack_at(depth - 1), "_mode_key"):
            break
        mode = C._pop_torch_dispatch_stack(None)
        if mode is last:
            break
        above.append(mode)
    return above


@contextmanager
def modes_set_aside() -> Iterator[None]:
    """Unlike under `Unobserved`, fake tensors and other subclasses go on working."""
    above = pop_modes_down_to(None)
    try:
        with C.DisableTorchFunction(), C._DisableFuncTorch():
            yield
    finally:
        for mode in reversed(above):
            C._push_on_torch_dispatch_stack(mode)


has_function_mode: Callable[[], bool] = C._is_torch_function_mode_enabled
has_dispatch_mode: Callable[[], int] = C._len_torch_dispatch_stack
set_grad_enabled: Callable[[bool], None] = C._set_grad_enabled


class Unobserved:
    """Run our own ops on plain tensors, out of sight of every mode."""

    __slots__ = ("_dispatch", "_function")

    def __enter__(self) -> None:
        self._dispatch, self._function = without_dispatch_modes(), without_function_modes()
        self._dispatch.__enter__()
        self._function.__enter__()

    def __exit__(self, *exception: Any) -> None:
        self._function.__exit__(*exception)
        self._dispatch.__exit__(*exception)


def dispatch_to_our_mode(op: Callable[..., Result], args: Any, kwargs: dict[str, Any]) -> Result:
    """For a function that the dispatcher does not know. The user's modes do not see it."""
    if not has_dispatch_mode():
        return op(*args, **kwargs)
    stack = pop_modes_down_to(None)
    try:
        if stack and isinstance(stack[-1], DispatchMode):
            return stack[-1].__torch_dispatch__(op, (), args, kwargs)
        return op(*args, **kwargs)
    finally:
        for mode in reversed(stack):
            C._push_on_torch_dispatch_stack(mode)


@contextmanager
def our_function_modes_off() -> Iterator[None]:
    def swap(modes: list[Any]) -> list[Any]:
        before = [_FUNCTION_MODES._pop_mode() for _ in range(C._len_torch_function_stack())]
        for mode in modes:
            _FUNCTION_MODES._push_mode(mode)
        return before[::-1]

    stack = swap([])
    swap([mode for mode in stack if not type(mode).__module__.startswith("passes.")])
    try:
        yield
    finally:
        swap(stack)


def set_function_mode(mode: TorchFunctionMode, on: bool) -> None:
    """Add or remove a mode beneath the user's own, which may be entered and left around it."""
    stack = [_FUNCTION_MODES._pop_mode() for _ in range(C._len_torch_function_stack())]
    stack = [other for other in reversed(stack) if other is not mode]
    if on:  # A default device insists on being lowest.
        stack.insert(sum(isinstance(other, _DeviceContext) for other in stack), mode)
    for other in stack:
        _FUNCTION_MODES._push_mode(other)


without_dispatch_modes: Callable[[], AbstractContextManager[None]] = C._DisableTorchDispatch
without_function_modes: Callable[[], AbstractContextManager[None]] = C.DisableTorchFunction
without_subclass_functions: Callable[[], AbstractContextManager[None]] = (
    C.DisableTorchFunctionSubclass
)


def run_as_inside_a_mode(work: Callable[..., Result], *args: Any) -> Result:
    """In the state in which a dispatch mode runs an op: below autograd, autocast and vmap."""
    grad_enabled = torch.is_grad_enabled()
    with C._ExcludeDispatchKeyGuard(dispatch_keys(_ABOVE_KERNELS)), C.DisableTorchFunction():
        try:
            return work(*args)
        finally:
            set_grad_enabled(grad_enabled)
