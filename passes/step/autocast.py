"""Leave autocast as a training loop does, and keep its cached casts as the user had them."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from cost_models.devices import KINDS

from ..torch_compat.modes import DispatchMode, Unobserved, without_function_modes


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
        with without_function_modes(), _FirstOp():
            torch.mm(weight, weight)
    except _Reached as first:
        return first.args[:1] if first.args[0].dtype is not weight.dtype else ()
    return ()


class _Reached(Exception):
    """Holds an op's arguments."""


class _FirstOp(DispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        raise _Reached(*args)
