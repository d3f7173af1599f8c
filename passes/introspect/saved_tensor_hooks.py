"""Switch a pair of saved-tensor hooks on and off."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..torch_compat.autograd import (
    active_pack_hook,
    pop_saved_tensor_hooks,
    push_saved_tensor_hooks,
    saved_tensor_hooks_allowed,
)


class HookSwitch:
    """Only the top pair fires. Under a user's `checkpoint` or `save_on_cpu`, that stays theirs."""

    def __init__(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._pack, self._unpack = pack, unpack
        self.is_on = False

    def set(self, on: bool) -> None:
        if on == self.is_on:
            return
        if on and active_pack_hook() is None and saved_tensor_hooks_allowed():
            push_saved_tensor_hooks(self._pack, self._unpack)
            self.is_on = True
        elif not on and active_pack_hook() is self._pack:
            pop_saved_tensor_hooks()
            self.is_on = False

    @contextmanager
    def switched_on(self) -> Iterator[None]:
        self.set(True)
        try:
            yield
        finally:
            self.set(False)


def rejects_hooks(error: BaseException) -> bool:
    """Whether this is `torch.func` refusing to run under saved-tensor hooks."""
    return "support saved tensor hooks" in str(error)
