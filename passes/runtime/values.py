"""What a tape is made of. These are created for every recorded op, so they stay small.

References point backwards only, from a value to the entry that made it and on to that entry's
inputs. So a held input is freed as soon as nothing that is still to be replayed depends on it.
"""

from __future__ import annotations

import functools
import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, UntypedStorage

from ..ir.actions import Choice
from ..ir.names import node_name
from ..torch.tensors import version_of

if TYPE_CHECKING:
    from .draws import Draw
    from .offload import Parked
    from .spot_checks import Sample
    from .tape import Tape


class Value:
    """A storage's content between two writes. It is held, parked, or made by a tape entry."""

    storage: UntypedStorage | None = None
    parked: Parked | None = None
    entry: Entry | None = None
    sample: Sample | None = None
    witness: Tensor | None = None
    """An alias of a storage that is held but not owned. It must keep its `version`."""
    version = 0
    is_final = True
    is_read = False
    saves = 0
    unpacks = 0

    def __init__(
        self, tape: Tape, scope: str, op: str = "", result: int = 0, stage: int = 0
    ) -> None:
        """A held value has no `op`: its `scope` is that of its reader."""
        self.tape, self.scope, self.op, self.result, self.stage = tape, scope, op, result, stage

    @property
    def name(self) -> str:
        if not self.op:
            return f"an input of {self.scope or 'the root'}"
        return node_name(self.scope, self.op, self.result)

    @property
    def writes_since(self) -> int:
        return 0 if self.witness is None else version_of(self.witness) - self.version

    def successor(self) -> Value:
        """The same storage, after a write."""
        self.is_final, self.sample = False, None
        new = Value(self.tape, self.scope, self.op, self.result, self.stage)
        new.saves = self.saves
        return new


class Tracked(weakref.ref[UntypedStorage]):
    """A storage that the plan drops or offloads. Autograd reads its latest value."""

    __slots__ = ("address", "choice", "value", "version")
    address: int
    choice: Choice
    value: Value
    version: int
    """The most that the writes which the recorder saw can have made its version."""


@functools.cache
def nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


class View:
    """How a tensor views its storage."""

    __slots__ = ("dtype", "offset", "shape", "stride")

    def __init__(self, tensor: Tensor) -> None:
        self.dtype, self.offset = tensor.dtype, tensor.storage_offset()
        self.shape, self.stride = tensor.shape, tensor.stride()

    def over(self, storage: UntypedStorage) -> Tensor:
        return nothing(self.dtype, storage.device).data.set_(
            storage, self.offset, self.shape, self.stride
        )


class Argument(View):
    __slots__ = ("is_witness", "value")
    value: Value
    is_witness: bool
    """The value's witness is an alias of this very tensor, and can stand for it."""


class Entry:
    """One op, with an `Argument` for each tensor."""

    weight = 0
    """The matrix products and convolutions on the longest way to it."""
    overwrites: tuple[tuple[Value, weakref.ref[Value] | None], ...] = ()
    results: tuple[weakref.ref[Value], ...] = ()
    has_several_results = False
    sample: Sample | None = None
    """Of its first result, which then vouches for the others."""
    draw: Draw | None = None

    def __init__(
        self, op: Any, order: int, args: list[Any], kwargs: dict[str, Any], reads: list[Value]
    ) -> None:
        self.op, self.order, self.args, self.kwargs, self.reads = op, order, args, kwargs, reads
        self.grad_enabled = torch.is_grad_enabled()  # Some kernels save more when it is.
