"""Every use of torch's private interface, so that a new release has one file to break."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, UntypedStorage
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

__all__ = ["DispatchMode", "FakeTensor", "tree_map_only"]

_autograd: Any = torch._C._autograd
_C: Any = torch._C
_KEYS = _C.DispatchKey
_ABOVE_KERNELS = functools.reduce(
    operator.or_,
    map(
        _C.DispatchKeySet,
        (
            *(_KEYS.Python, _KEYS.PythonTLSSnapshot, _KEYS.ADInplaceOrView),
            *(_KEYS.AutogradFunctionality, _KEYS.AutogradOther, _KEYS.AutogradNestedTensor),
            *(_KEYS.AutocastCPU, _KEYS.AutocastCUDA),
            *(_KEYS.FuncTorchDynamicLayerFrontMode, _KEYS.FuncTorchDynamicLayerBackMode),
        ),
    ),
)

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])

# Dispatch modes


class DispatchMode(TorchDispatchMode):
    """A mode that sits under all others, where it sees the ops that really run."""

    # Higher-order ops such as flex attention reach `__torch_dispatch__` instead of raising.
    supports_higher_order_operators = True

    def __init_subclass__(cls) -> None:
        # torch keeps the compiler out with a wrapper, at 3 µs an op. Marking the code is free.
        frames = _C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(
            cls.__torch_dispatch__.__code__, frames._FrameExecStrategy(skip, skip)
        )

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        # Otherwise compiled code falls back to eager under the mode, which changes its numbers.
        return True

    # These leave out `__enter__`, whose flags are slow to set and only tell the compiler to stop.

    def push_under_others(self) -> None:
        above = _pop_modes_down_to(None)
        for mode in (self, *reversed(above)):
            _C._push_on_torch_dispatch_stack(mode)

    def pop_from_under_others(self) -> None:
        for mode in reversed(_pop_modes_down_to(self)):
            _C._push_on_torch_dispatch_stack(mode)


def _pop_modes_down_to(last: TorchDispatchMode | None) -> list[TorchDispatchMode]:
    """The user's modes above it, topmost first. Fake and proxy modes have slots of their own."""
    above = []
    while depth := _C._len_torch_dispatch_stack():
        if hasattr(_C._get_dispatch_stack_at(depth - 1), "_mode_key"):
            break
        mode = _C._pop_torch_dispatch_stack(None)
        if mode is last:
            break
        above.append(mode)
    return above


has_function_mode: Callable[[], bool] = _C._is_torch_function_mode_enabled
has_dispatch_mode: Callable[[], int] = _C._len_torch_dispatch_stack
has_storage: Callable[[Tensor], bool] = _C._has_storage
set_grad_enabled: Callable[[bool], None] = _C._set_grad_enabled


class Unobserved:
    """Run our own ops on plain tensors, out of sight of every mode."""

    __slots__ = ("_dispatch", "_function")

    def __enter__(self) -> None:
        self._dispatch, self._function = _C._DisableTorchDispatch(), _C.DisableTorchFunction()
        self._dispatch.__enter__()
        self._function.__enter__()

    def __exit__(self, *exception: object) -> None:
        self._function.__exit__(*exception)
        self._dispatch.__exit__(*exception)


def set_function_mode(mode: TorchFunctionMode, on: bool) -> None:
    """Add or remove a mode beneath the user's own, which may be entered and left around it."""
    stack = [torch.overrides._pop_mode() for _ in range(_C._len_torch_function_stack())]
    stack = [other for other in reversed(stack) if other is not mode]
    if on:  # A default device insists on being lowest.
        stack.insert(sum(isinstance(other, DeviceContext) for other in stack), mode)
    for other in stack:
        torch.overrides._push_mode(other)


without_dispatch_modes: Callable[[], AbstractContextManager[None]] = _C._DisableTorchDispatch
without_function_modes: Callable[[], AbstractContextManager[None]] = _C.DisableTorchFunction


def run_as_inside_a_mode(work: Callable[[], Result]) -> Result:
    """In the state in which a dispatch mode runs an op: below autograd, autocast and vmap."""
    grad_enabled = torch.is_grad_enabled()
    with _C._ExcludeDispatchKeyGuard(_ABOVE_KERNELS), _C.DisableTorchFunction():
        try:
            return work()
        finally:
            set_grad_enabled(grad_enabled)


def never_compiled(function: Function) -> Function:
    """Unlike `torch.compiler.disable`, this imports the compiler only when it is called."""
    return torch._disable_dynamo(function)  # type: ignore[return-value]


# Ops


def schema_of(op: Any) -> Any:
    """None for a higher-order op."""
    return op._schema if isinstance(op, torch._ops.OpOverload) else None


def kernel_of(op: Any) -> Callable[..., Any]:
    """Calls the op without its Python wrapper."""
    return op._op if isinstance(op, torch._ops.OpOverload) else op


log_softmax_backward = torch.ops.aten._log_softmax_backward_data
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention

# Tensors


version_of: Callable[[Tensor], int] = operator.attrgetter("_version")
address_of: Callable[[UntypedStorage], int] = operator.attrgetter("_cdata")
"""Tells storages apart while they live, fake ones too."""
_TRACKS_VERSIONS = _KEYS.ADInplaceOrView


def base_of(tensor: Tensor) -> Tensor:
    return tensor if tensor._base is None else tensor._base


def versioned_alias(tensor: Tensor) -> Tensor:
    """A detached alias that shares the version counter, which `detach` inside a mode does not."""
    with _C._SetExcludeDispatchKeyGuard(_TRACKS_VERSIONS, False):
        return tensor.detach()


def inner_tensors(tensor: Tensor) -> list[Tensor] | None:
    """What a sparse tensor or a wrapper subclass is made of; None if it has its own storage."""
    if tensor.layout is torch.sparse_coo:
        with Unobserved():
            return [tensor._indices(), tensor._values()]
    if tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
        with Unobserved():
            return [tensor.crow_indices(), tensor.col_indices(), tensor.values()]
    if tensor.layout in (torch.sparse_csc, torch.sparse_bsc):
        with Unobserved():
            return [tensor.ccol_indices(), tensor.row_indices(), tensor.values()]
    if _python_dispatch.is_traceable_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in parts if isinstance(part, Tensor)]
    if handles_dispatch(type(tensor)):
        return [part for part in vars(tensor).values() if isinstance(part, Tensor)] or None
    return None if _C._has_storage(tensor) and not tensor._is_zerotensor() else []


def handles_dispatch(kind: type) -> bool:
    handler = getattr(kind, "__torch_dispatch__", None)
    return kind is not FakeTensor and handler is not _C._disabled_torch_dispatch_impl


# Fake tensors


def new_fake_mode() -> FakeTensorMode:
    """Its tensors raise when asked for a pointer, instead of handing null to a kernel."""
    import torch._functorch.config as config

    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):
        return FakeTensorMode(allow_non_fake_inputs=True, allow_fallback_kernels=False)


def fake_of_meta(mode: FakeTensorMode, meta: Tensor, device: torch.device) -> Tensor:
    return FakeTensor(mode, meta, device)


# Autograd

push_saved_tensor_hooks = _autograd._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = _autograd._pop_saved_tensors_default_hooks
saved_tensor_hooks_allowed = _autograd._saved_tensors_hooks_is_enabled


def active_pack_hook() -> Any:
    hooks = _autograd._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def in_backward() -> bool:
    return _C._current_graph_task_id() != -1


def backward_keeps_graph() -> bool:
    return in_backward() and _autograd._get_current_graph_task_keep_graph()


def in_functorch_transform() -> bool:
    return _C._functorch.peek_interpreter_stack() is not None


def after_backward(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def next_sequence_number() -> int:
    return _C._autograd._get_sequence_nr()


def sequence_number(node: Any) -> int:
    return node._sequence_nr()


@functools.cache
def _saved_slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saved_by(node: Any) -> Iterator[Any]:
    """What an autograd node holds, without unpacking: tensors, or what a pack hook returned."""
    for name in _saved_slots(type(node)):  # type: ignore[arg-type]
        try:
            slot = getattr(node, name)
        except RuntimeError:  # A backward pass has already released it.
            continue
        for saved in slot if isinstance(slot, tuple) else (slot,):
            if saved is not None:
                yield saved.data


# The CPU allocator


@contextmanager
def allocator_events(events: list[int | str]) -> Iterator[None]:
    """Append this thread's changes in allocated CPU bytes, and the names of its ranges.

    The legacy profiler belongs to one thread, so it can run beside a user's own profiler.
    """
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    _autograd._enable_profiler_legacy(config)
    try:
        yield
    finally:
        for thread in _autograd._disable_profiler_legacy():
            for event in thread:
                if event.kind() == "memory_alloc":
                    events.append(event.cpu_memory_usage())
                elif event.kind() == "push":
                    events.append(event.name())


def profiler_is_running() -> bool:
    return _autograd._profiler_enabled()
