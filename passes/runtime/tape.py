"""The record of one forward: how to get each dropped storage's content back.

References point backwards only, from a value to the entry that made it and on to that entry's
inputs. So a held input is freed as soon as nothing that is still to be replayed depends on it.
"""

from __future__ import annotations

import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..ops import OpInfo, map_items, refusal_for, storages_of, tensors_in
from ..problem import Choice, How
from ..scopes import node_name
from ..torch_private import Unobserved, address_of, version_of, versioned_alias
from .bits import PackedMask
from .samples import SampleCheck
from .stores import Parked, Store

_SMALL_BYTES = 1 << 10
_SMALL_NUMPY_BYTES = 64 << 10


class Value:
    """A storage's content between two writes. It is held, parked, or made by a tape entry."""

    __slots__ = (
        "__weakref__", "entry", "is_final", "is_read", "name", "parked", "sample", "saves", "stage",
        "storage", "tape", "unpacks", "witnesses",
    )  # fmt: skip

    def __init__(self, tape: Tape, name: str, stage: int = 0) -> None:
        self.tape, self.name, self.stage = tape, name, stage
        self.storage: UntypedStorage | None = None
        self.parked: Parked | None = None
        self.entry: Entry | None = None
        self.sample: Tensor | None = None
        self.witnesses: list[tuple[Tensor, int]] = []
        """Aliases of a held storage, and the versions that they must still have."""
        self.is_final = True
        self.is_read = False
        self.saves = self.unpacks = 0


class Cell:
    """A storage that the plan drops or offloads. Autograd reads its latest value."""

    __slots__ = ("choice", "value", "watcher")

    def __init__(self, choice: Choice, value: Value, watcher: object) -> None:
        self.choice, self.value, self.watcher = choice, value, watcher


class Layout(NamedTuple):
    dtype: torch.dtype
    offset: int
    shape: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Tensor) -> Layout:
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.shape, tensor.stride())

    def over(self, storage: UntypedStorage) -> Tensor:
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.shape, self.stride)


class Argument:
    __slots__ = ("layout", "value")

    def __init__(self, value: Value, layout: Layout) -> None:
        self.value, self.layout = value, layout


class Entry:
    """One op, with an `Argument` for each tensor."""

    __slots__ = (
        "args", "generator", "grad_enabled", "kwargs", "op", "order", "overwrites", "random_state",
        "reads", "results",
    )  # fmt: skip

    def __init__(self, op: Any, order: int) -> None:
        self.op, self.order = op, order
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.reads: list[Value] = []
        self.overwrites: list[tuple[Value, weakref.ref[Value] | None]] = []
        self.results: list[tuple[int, weakref.ref[Value]]] = []
        self.generator: torch.Generator | None = None
        self.random_state: Tensor | None = None
        self.grad_enabled = torch.is_grad_enabled()  # Some kernels save more when it is.


class Tape:
    def __init__(self, store: Store | None, earlier: weakref.WeakSet[Tape]) -> None:
        """`earlier` has the tapes of forwards whose backward is still to come."""
        self.cells: dict[int, Cell] = {}
        self.held: weakref.WeakValueDictionary[int, Value] = weakref.WeakValueDictionary()
        self.samples = SampleCheck()
        self._store, self._length = store, 0
        self._earlier = [weakref.ref(tape) for tape in earlier if tape.held]
        earlier.add(self)

    def close(self) -> None:
        self.cells.clear()

    def run(
        self,
        op: Any,
        info: OpInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        choices: Mapping[int, Choice],
        scope: str,
        key: str,
    ) -> Any:
        """Run an op that writes in place, or whose results have `choices` by their position."""
        written = info.written_tensors(args, kwargs)
        targets = {storage: tensor for tensor in written for storage in storages_of(tensor)}
        cells = [self.cells.get(address_of(storage)) for storage in targets]
        wanted = [*choices.values(), *(cell.choice for cell in cells if cell)]
        entry = None
        reads: dict[int, Value] = {}
        if any(choice.how >= How.RECOMPUTE for choice in wanted):
            entry = self._record(op, info, args, kwargs, scope, reads)
        for storage in targets:
            self._protect(storage)

        result = op(*args, **kwargs)

        for (storage, tensor), cell in zip(targets.items(), cells, strict=True):
            new = cell and self._overwrite(cell, storage, entry, info, tensor)
            if entry:
                old = reads[address_of(storage)]
                entry.overwrites.append((old, weakref.ref(new) if new and new.entry else None))
        if choices:
            self._track_results(result, (*args, *kwargs.values()), choices, entry, info, scope, key)
        return result

    def _record(
        self,
        op: Any,
        info: OpInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scope: str,
        reads: dict[int, Value],
    ) -> Entry | None:
        """Fills `reads` with the value of each argument, by its storage's address."""
        tensors = tensors_in((*args, *kwargs.values()))
        if refusal_for(info, tensors):
            return None
        self._length += 1
        entry = Entry(op, self._length)
        if info.only_allocates:
            return entry  # It must not depend on the tensor that it takes its shape from.

        def argument(tensor: Tensor) -> Argument:
            address = address_of(tensor.untyped_storage())
            if address not in reads:
                reads[address] = self._read(tensor, scope)
            return Argument(reads[address], Layout.of(tensor))

        entry.args = map_items(Tensor, argument, args)
        if kwargs:
            entry.kwargs = dict(
                zip(kwargs, map_items(Tensor, argument, kwargs.values()), strict=True)
            )
        entry.reads = list(reads.values())
        if info.is_random:
            entry.generator = _generator_of(info, args, kwargs, tensors)
            entry.random_state = entry.generator.get_state()
        return entry

    def _read(self, tensor: Tensor, scope: str) -> Value:
        storage = tensor.untyped_storage()
        cell = self.cell_of(storage)
        if cell:
            self.park(cell, storage)
            cell.value.is_read = True
            return cell.value
        value = self.held.get(address_of(storage))
        if value is None:
            value = Value(self, f"an input of {scope or 'the root'}")
            if is_copied(tensor):
                value.storage = storage.clone()
                return value
            value.storage, self.held[address_of(storage)] = storage, value
        value.witnesses.append((versioned_alias(tensor), version_of(tensor)))
        return value

    def cell_of(self, storage: UntypedStorage) -> Cell | None:
        cell = self.cells.get(address_of(storage))
        if cell and not storage.resizable():  # NumPy has been given it, and may write to it.
            self._hold_instead(cell, storage)
            return None
        return cell

    def park(self, cell: Cell, storage: UntypedStorage) -> None:
        if cell.choice.how is How.OFFLOAD and self._store and not cell.value.parked:
            cell.value.parked = self._store.park(storage)

    def _protect(self, storage: UntypedStorage) -> None:
        """Give replays a private copy of a held storage that is about to be overwritten."""
        copy = None
        for tape in (self, *(ref() for ref in self._earlier)):
            value = tape.held.pop(address_of(storage), None) if tape else None
            if value and not is_stale(value):
                copy = storage.clone() if copy is None else copy
                value.storage, value.witnesses = copy, []

    def _overwrite(
        self, cell: Cell, storage: UntypedStorage, entry: Entry | None, info: OpInfo, tensor: Tensor
    ) -> Value | None:
        cell.value.is_final, cell.value.sample = False, None
        saves, cell.value = cell.value.saves, Value(self, cell.value.name, cell.choice.stage)
        cell.value.saves = saves
        if not self._give_recipe(cell, tensor, entry, info):
            self._hold_instead(cell, storage)
            return None
        if saves:  # Some kernels fill a tensor that autograd has already saved.
            self.park(cell, storage)
        return cell.value

    def _hold_instead(self, cell: Cell, storage: UntypedStorage) -> None:
        cell.value = Value(self, cell.value.name)
        cell.value.storage = storage
        del self.cells[address_of(storage)]

    def _give_recipe(self, cell: Cell, tensor: Tensor, entry: Entry | None, info: OpInfo) -> bool:
        if cell.choice.how is How.OFFLOAD:
            return self._store is not None and not info.is_collective
        if entry is None:
            return False
        is_mask = info.name == "bernoulli_" or tensor.dtype is torch.bool
        if cell.choice.how is How.PACK and is_mask and not info.only_allocates and covers(tensor):
            with Unobserved():
                cell.value.parked = PackedMask(tensor)
        else:
            cell.value.entry = entry
        return True

    def _track_results(
        self,
        result: Any,
        arguments: tuple[Any, ...],
        choices: Mapping[int, Choice],
        entry: Entry | None,
        info: OpInfo,
        scope: str,
        key: str,
    ) -> None:
        results = tensors_in([result])
        if refusal_for(_ANY_OP, results):
            return
        # Some ops return an argument without saying so.
        taken = {address_of(s) for t in tensors_in(arguments) for s in storages_of(t)}
        for position, tensor in enumerate(results):
            storage, choice = tensor.untyped_storage(), choices.get(position)
            address = address_of(storage)
            if choice is None or address in taken or address in self.cells or not storage.nbytes():
                continue
            value = Value(self, node_name(scope, key, position), choice.stage)
            watcher = weakref.ref(storage, _remover(self.cells, address))
            cell = Cell(choice, value, watcher)
            if self._give_recipe(cell, tensor, entry, info):
                self.cells[address] = cell
                if entry and value.entry:
                    entry.results.append((position, weakref.ref(value)))
                    if info.only_allocates:
                        entry.op, entry.args = _allocate, [storage.nbytes(), storage.device]


_ANY_OP = OpInfo("an op", "an op")


def is_copied(tensor: Tensor) -> bool:
    """Small constants are copied onto the tape, so the loop or NumPy may go on to change them."""
    storage = tensor.untyped_storage()
    limit = _SMALL_BYTES if storage.resizable() else _SMALL_NUMPY_BYTES
    return storage.nbytes() <= limit and not tensor.requires_grad


def covers(tensor: Tensor) -> bool:
    """Whether every byte of its storage is one of its elements."""
    return tensor.nbytes == tensor.untyped_storage().nbytes() and 0 not in tensor.stride()


def is_stale(value: Value) -> bool:
    return any(version_of(alias) != version for alias, version in value.witnesses)


def _remover(cells: dict[int, Cell], address: int) -> Any:
    return lambda _: cells.pop(address, None)


def _allocate(nbytes: int, device: torch.device) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)


def _generator_of(
    info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
) -> torch.Generator:
    position = info.generator_position
    given = args[position] if position is not None and position < len(args) else None
    given = given or kwargs.get("generator")
    if given is not None:
        return given
    device = torch.device(kwargs.get("device") or (tensors[0].device if tensors else "cpu"))
    if device.type == "cpu":
        return torch.default_generator
    index = torch.cuda.current_device() if device.index is None else device.index
    return torch.cuda.default_generators[index]
