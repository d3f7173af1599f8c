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

from ..introspect.checksums import Checksum
from ..introspect.tensors import DATA
from ..ir.actions import Choice, Packed
from ..ir.errors import PlannerError
from ..ir.names import node_name
from ..torch_compat.tensors import version_of
from .originals import Original

if TYPE_CHECKING:
    from .random_ops import RandomOp
    from .tape import Tape


View = tuple[torch.Size, tuple[int, ...], int, torch.dtype]
"""How a tensor views its storage: shape, strides, offset and dtype."""
Data = Tensor | UntypedStorage
"""A storage, or a tensor that stands for the whole of its storage."""


class Value:
    """A storage's content between two writes. It is at hand, packed, or made by a tape entry."""

    __slots__ = (
        *("__weakref__", "borrowed", "data", "entry", "is_final", "op", "packed", "readers"),
        *("result", "saves", "scope", "stage", "tape", "unpacks", "version", "view"),
    )

    def __init__(
        self,
        tape: Tape,
        scope: str,
        op: str = "",
        result: int = 0,
        stage: int = 0,
        view: View | None = None,
    ) -> None:
        """A held value has no `op`: its `scope` is its reader's. `view` is that of `data`."""
        self.tape, self.scope, self.op = tape, scope, op
        self.result, self.stage, self.view = result, stage, view
        self.data: Data | None = None
        self.packed: Packed | None = None
        self.entry: Entry | None = None
        self.borrowed: UntypedStorage | None = None
        """A storage that is held but not owned. `data` is then an alias that keeps `version`."""
        self.version = self.saves = self.unpacks = 0
        self.readers = 0
        """How many entries start from it."""
        self.is_final = True

    @property
    def name(self) -> str:
        if not self.op:
            return f"an input of {self.scope or 'the root'}"
        return node_name(self.scope, self.op, self.result)

    @property
    def writes_since(self) -> int:
        return 0 if self.borrowed is None else version_of(self.data) - self.version  # type: ignore[arg-type]

    def successor(self) -> Value:
        """The same storage, after a write."""
        self.is_final = False
        new = Value(self.tape, self.scope, self.op, self.result, self.stage)
        new.saves = self.saves
        return new


class Tracked(weakref.ref[UntypedStorage]):
    """A storage that the plan drops or offloads. Autograd reads its latest value."""

    __slots__ = (
        *("choice", "is_a_weight", "last", "nbytes", "original", "run", "value", "version"),
        "written",
    )

    nbytes: int
    choice: Choice
    value: Value
    version: int
    """The most that the writes which the recorder saw can have made its version."""
    is_a_weight: bool
    run: int | None
    """Set if the plan does not know its op."""
    original: Original | None
    """Set once autograd has saved it, unless it was freed as it was dropped."""
    last: Checksum | None
    """Of one that was freed so. A packed one needs none, since nothing could write in between."""
    written: Checksum | None
    """As its op left it, if that may leave bytes unwritten, which a replay would not match."""


def mismatch(name: str) -> PlannerError:
    return PlannerError(
        f"Bringing back {name} for backward gave other values than autograd would have held. It, "
        "or something that it is computed from, was changed unseen (through .data, NumPy or a raw "
        "pointer), or a backend setting differs between forward and backward. Discard this step's "
        "gradients. Make that change after backward, or pin this module to keep."
    )


@functools.cache
def nothing(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=dtype, device=device)


def view_of(tensor: Tensor) -> View:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype  # type: ignore[return-value]


def storage_of(data: Data) -> UntypedStorage:
    return data.untyped_storage() if isinstance(data, Tensor) else data


def viewed(data: Data, own: View | None, view: View) -> Tensor:
    """`own` is the view of `data`, if that is a tensor."""
    if type(data) is Tensor:
        if view == own:
            return data
        if view[3] is data.dtype:
            return data.as_strided(view[0], view[1], view[2])
    storage = storage_of(data)
    return DATA.__get__(nothing(view[3], storage.device)).set_(storage, view[2], view[0], view[1])


class Argument:
    """A tensor among an entry's arguments. `read` is the place of its value in `Entry.reads`."""

    __slots__ = ("read", "view")

    def __init__(self, read: int, view: View) -> None:
        self.read, self.view = read, view


class Entry:
    """One op."""

    __slots__ = (
        *("args", "checksum", "draw", "grad_enabled", "kwargs", "op", "order", "overwrites"),
        *("reads", "results"),
    )

    def __init__(
        self, op: Any, args: list[Any], kwargs: dict[str, Any], order: int, reads: list[Value]
    ) -> None:
        self.op, self.args, self.kwargs, self.order, self.reads = op, args, kwargs, order, reads
        self.grad_enabled = torch.is_grad_enabled()  # Some kernels save more when it is.
        self.overwrites: tuple[tuple[int, weakref.ref[Value] | None], ...] = ()
        """The place of each old value in `reads`, and the new one."""
        self.results: tuple[weakref.ref[Value], ...] = ()
        self.checksum: Checksum | None = None
        """Of its first result's elements, which vouch for results that may be partly unwritten."""
        self.draw: RandomOp | None = None
