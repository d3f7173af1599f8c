"""Ask autocast for its rules, leave it, and step in above it."""

import functools
import gc
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from cost_models.devices import KINDS

from . import KEYS, C
from .modes import DispatchMode, Unobserved, modes_set_aside

# A key above the CPU's autocast that torch has no kernels for, and that a thread can switch on.
_SPARE_KEY = KEYS.AutocastIPU
scoped_library = torch.library._scoped_library
_AUTOCASTS = C.DispatchKeySet(_SPARE_KEY) | C.DispatchKeySet(KEYS.AutocastCPU)


@functools.cache
def autocast_ops(key: str) -> frozenset[Any]:
    """Those that a device's autocast has a rule for. A CPU build knows CUDA's too."""
    names = C._dispatch_get_registrations_for_dispatch_key(key)
    parts = (name[6:].partition(".") for name in names if name.startswith("aten::"))
    return frozenset(
        getattr(getattr(torch.ops.aten, op), form or "default") for op, _, form in parts
    )


@contextmanager
def handled_above_autocast(ops: Iterable[Any], handler: Callable[..., Any]) -> Iterator[None]:
    """Within `handlers_on`, call `handler(op, go_on, *args, **kwargs)` in the place of these ops.

    `go_on` runs the op without an autocast rule of its own.
    """

    def kernel(op: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        return handler(op, functools.partial(op.redispatch, keys - _AUTOCASTS), *args, **kwargs)

    with scoped_library("_", "IMPL") as others, scoped_library("aten", "IMPL") as aten:
        others.fallback(torch.library.fallthrough_kernel, _SPARE_KEY.name)
        for op in ops:
            aten.impl(op, functools.partial(kernel, op), _SPARE_KEY.name, with_keyset=True)
        yield


@contextmanager
def handlers_on() -> Iterator[None]:
    with C._IncludeDispatchKeyGuard(_SPARE_KEY), C._SetExcludeDispatchKeyGuard(_SPARE_KEY, False):
        yield


def without_autocast() -> AbstractContextManager[None]:
    """Leaving a `torch.autocast` on backward's thread would clear the user's cached casts."""
    return C._ExcludeDispatchKeyGuard(_AUTOCASTS | C.DispatchKeySet(KEYS.AutocastCUDA))


@contextmanager
def only_cuda_autocast(dtype: torch.dtype) -> Iterator[None]:
    """Below autograd, a mode sees each op as autocast hands it on, before it is decomposed."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with (
            without_autocast(),
            C._SetExcludeDispatchKeyGuard(KEYS.AutocastCUDA, False),
            C._AutoDispatchBelowAutograd(),
            modes_set_aside(),
        ):
            yield
    finally:
        torch.set_autocast_dtype("cuda", before)


@contextmanager
def outside_autocast() -> Iterator[None]:
    """Training loops leave autocast before backward."""
    with ExitStack() as stack:
        for device in KINDS:
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


class CachedCasts:
    """Autocast's copies of weights, around a step that is not the user's own.

    They can only be cleared all at once. So if the user's block has made some, which its later
    calls would use even after an update, the step's stay too and are merely emptied.
    """

    def __enter__(self) -> "CachedCasts":
        self._earlier = set(map(id, filter(_cached_cast, _weights())))
        return self

    def release(self) -> None:
        """As leaving autocast does."""
        if not self._earlier:
            torch.clear_autocast_cache()

    def __exit__(self, *exception: object) -> None:
        self.release()
        for weight in _weights() if self._earlier else ():
            if id(weight) not in self._earlier and (cast := _cached_cast(weight)):
                cast[0].untyped_storage().resize_(0)


def _weights() -> list[Tensor]:
    """All that autocast may have a copy of."""
    if not any(map(torch.is_autocast_enabled, KINDS)):
        return []
    with Unobserved():
        tensors = (t for t in gc.get_objects() if type(t) in (Tensor, torch.nn.Parameter))
        return [t for t in tensors if t.requires_grad and t.is_leaf and t.dtype is torch.float32]


def _cached_cast(weight: Tensor) -> tuple[Any, ...]:
    """Empty if there is none. Nothing is computed or allocated."""
    try:
        with C.DisableTorchFunction(), _FirstOp():
            torch.mm(weight, weight)
    except _Reached as first:
        return first.args[:1] if first.args[0].dtype is not weight.dtype else ()
    return ()


class _Reached(Exception):
    """Holds an op's arguments."""


class _FirstOp(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(*args)
