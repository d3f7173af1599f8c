"""What a compiled forward saves for its backward.

Autograd would pack all of a graph's saves at its end, and unpack them all at the start of its
backward. So it gets an empty token for each, and the tensor itself is packed after its last use
and unpacked before its first.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..introspect.tensors import DATA
from ..torch_compat.modes import Unobserved
from ..torch_compat.tensors import has_aliases

Hooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


class Saved:
    def __init__(self, tensor: Tensor, hooks: Hooks, keeps_alive: object) -> None:
        self.packed, self._unpack, self._keeps_alive = hooks[0](tensor), hooks[1], keeps_alive

    def token(self) -> Tensor:
        with Unobserved():
            token = torch.empty(0, device="cpu")
            _BY_TOKEN[token.untyped_storage()] = self
        return token

    def unpacked(self) -> Tensor:
        """A tensor object of its own, so that `is_shared` sees all other holders."""
        tensor = self._unpack(self.packed)
        with Unobserved():
            return DATA.__get__(tensor)


_BY_TOKEN: weakref.WeakKeyDictionary[UntypedStorage, Saved] = weakref.WeakKeyDictionary()


def saved_behind(value: Any) -> Saved | None:
    """None unless it is a token."""
    is_empty = type(value) is Tensor and value.layout is torch.strided and not value.numel()
    return _BY_TOKEN.get(value.untyped_storage()) if is_empty else None


def _references(tensor: Tensor) -> int:
    return sys.getrefcount(tensor.untyped_storage())


def is_shared(tensor: Tensor) -> bool:
    """Whether anything else holds its storage, as a tape does that has yet to replay from it."""
    with Unobserved():
        alone = _references(torch.empty(0, device="cpu"))
        return _references(tensor) > alone or has_aliases(tensor.untyped_storage())
