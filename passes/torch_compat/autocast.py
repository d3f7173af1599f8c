"""Ask autocast for its rules, leave it, and step in above it."""

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from . import C, Private
from .modes import dispatch_key, dispatch_keys, modes_set_aside

# A key above the CPU's autocast that torch has no kernels for, and that a thread can switch on.
_SPARE_KEY = "AutocastIPU"
_AUTOCASTS = _SPARE_KEY, "AutocastCPU"
scoped_library = Private("torch.library", "Planning for a GPU that is not at hand")._scoped_library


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
        go_on = functools.partial(op.redispatch, keys - dispatch_keys(_AUTOCASTS))
        return handler(op, go_on, *args, **kwargs)

    with scoped_library("_", "IMPL") as others, scoped_library("aten", "IMPL") as aten:
        others.fallback(torch.library.fallthrough_kernel, _SPARE_KEY)
        for op in ops:
            aten.impl(op, functools.partial(kernel, op), _SPARE_KEY, with_keyset=True)
        yield


@contextmanager
def handlers_on() -> Iterator[None]:
    key = dispatch_key(_SPARE_KEY)
    with C._IncludeDispatchKeyGuard(key), C._SetExcludeDispatchKeyGuard(key, False):
        yield


def without_autocast() -> AbstractContextManager[None]:
    """Leaving a `torch.autocast` on backward's thread would clear the user's cached casts."""
    return C._ExcludeDispatchKeyGuard(dispatch_keys((*_AUTOCASTS, "AutocastCUDA")))


@contextmanager
def only_cuda_autocast(dtype: torch.dtype) -> Iterator[None]:
    """Below autograd, a mode sees each op as autocast hands it on, before it is decomposed."""
    before = torch.get_autocast_dtype("cuda")
    torch.set_autocast_dtype("cuda", dtype)
    try:
        with (
            without_autocast(),
            C._SetExcludeDispatchKeyGuard(dispatch_key("AutocastCUDA"), False),
            C._AutoDispatchBelowAutograd(),
            modes_set_aside(),
        ):
            yield
    finally:
        torch.set_autocast_dtype("cuda", before)
