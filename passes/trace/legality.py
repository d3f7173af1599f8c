"""Decide which of the forward's ops may be replayed, and which storages may be dropped."""

import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from ..devices.base import Device
from ..introspect.checksums import checksum
from ..introspect.graph_size import unfolded_bytes
from ..introspect.ops import OpInfo, refusal_for
from ..introspect.tensors import all_storages, is_copied, is_plain, storages_of
from ..ir.graph import REBOUND, Op, Storage, readers_of
from ..ir.names import is_passive
from ..torch_compat.backends import backend_flags
from ..torch_compat.modes import Unobserved
from .graph_builder import GraphBuilder

_SMALL_BYTES, _MOST_ROWS = 64 << 10, 64
_SIDE_STREAM = "another CUDA stream than the step's is involved"
_RAW_WRITE = "code outside the dispatcher may write to it, through a raw pointer or NumPy"


class Legality:
    def __init__(self, builder: GraphBuilder, planned: Device) -> None:
        self._builder, self._planned, self._raw_writes = builder, planned, RawWrites()
        self._unfilled: set[Storage] = set()
        self._saved = WeakIdKeyDictionary()
        self._flags = backend_flags()
        self._on_side_streams: set[Storage] = set()

    def judge(
        self,
        op: Op,
        info: OpInfo,
        args: tuple[Any, ...],
        tensors: tuple[list[Tensor], list[Tensor], list[Tensor]],
        unrecorded: str | None,
    ) -> None:
        """`tensors` are those that the op was given, returned and wrote."""
        (given, results, written), planned = tensors, self._planned
        op.refusal = (
            unrecorded or refusal_for(info, given + results) or planned.why_not_replayed(info, args)
        )
        if is_passive(op.scope):
            op.refusal = "its module is called under no_grad"
        if backend_flags() != self._flags:
            op.refusal = "the forward switches a backend flag around it"
            if info.name == "convolution" and planned.kind.is_host:
                op.scratch_bytes = unfolded_bytes(
                    args[0].shape, args[1].shape, args[0].dtype, args[3:9]
                )
        if op.side_stream:
            self._on_side_streams.update(op.makes)
            for storage in (*op.reads, *op.makes):
                storage.must_keep = _SIDE_STREAM
        if op.side_stream or self._on_side_streams.intersection(op.reads):
            op.refusal = _SIDE_STREAM
        if info.is_collective:  # It may still be writing when the call returns.
            self._raw_writes.forget(all_storages(given + results))
            for storage in (*op.writes, *op.makes):
                storage.must_keep = info.refusal
        else:
            self._raw_writes.written(all_storages(results + written))
        for storage in op.writes if unrecorded else ():
            self._distrust(storage, op)
        if not op.refusal:
            own = filter(self._builder.is_counted, given)
            copied = {tensor.untyped_storage() for tensor in own if is_copied(tensor)}
            op.tape_bytes = sum(planned.kind.allocated_bytes(s.nbytes()) for s in copied)
        if info.may_draw(args) and planned.kind.is_host:
            op.rng_bytes = torch.get_rng_state().numel()
            op.tape_bytes += op.rng_bytes
        self._follow_empty_tensors(op, info, written)

    def _follow_empty_tensors(self, op: Op, info: OpInfo, written: list[Tensor]) -> None:
        whole = (t for t in written if is_plain(t) and t.nbytes == t.untyped_storage().nbytes())
        filled = self._builder.records_of(whole)
        for storage in self._unfilled.intersection(op.reads):
            self._unfilled.remove(storage)
            if storage not in filled and not info.only_allocates:
                storage.no_recompute = "no single op fills it after `empty`"
        if info.only_allocates:
            self._unfilled.update(op.makes)

    def end_forward(self) -> None:
        for storage in self._unfilled:
            storage.no_recompute = "no op that the dispatcher sees fills it"
        self._unfilled.clear()

    def exposed(self, tensor: Tensor) -> None:
        """Python has its pointer."""
        for storage in storages_of(tensor):
            self._raw_writes.exposed(storage)
        for record in self._builder.records_of([tensor]):
            self._distrust(record)

    def rebound(self, tensor: Tensor) -> None:
        """Its `data` is about to be another's. Autograd holds an op's input, and will follow."""
        for record in self._builder.records_of([tensor]):
            record.rebound = self._builder.op_index
            if tensor in self._saved:
                record.must_keep = REBOUND

    def saved(self, tensor: Tensor) -> None:
        self._saved[tensor] = None
        self.look_for_raw_writes([tensor])

    def look_for_raw_writes(self, tensors: list[Tensor]) -> None:
        if self._builder.phase == "forward":
            due = filter(self._raw_writes.is_due, tensors)
            changed = self._raw_writes.changed(all_storages(due))
            for record in filter(None, map(self._builder.known, changed)):
                self._distrust(record)

    def _distrust(self, storage: Storage, writer: Op | None = None) -> None:
        storage.no_recompute = _RAW_WRITE
        readers = [op for op in readers_of(storage) if op is not writer]
        if storage.saves or readers:
            storage.must_keep = _RAW_WRITE
        for reader in readers:
            reader.refusal = "code outside the dispatcher may overwrite its input"


class RawWrites:
    """Checksums of real storages, which only the ops that the dispatcher sees may change."""

    def __init__(self) -> None:
        self._checksums: weakref.WeakKeyDictionary[UntypedStorage, int] = (
            weakref.WeakKeyDictionary()
        )
        self._exposed: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._read: weakref.WeakKeyDictionary[UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._until_next_look: list[UntypedStorage] = []

    def is_due(self, tensor: Tensor) -> bool:
        """A loop that reads a long input row by row must not sum all of it for each row."""
        if not is_plain(tensor) or (storage := tensor.untyped_storage()).nbytes() <= _SMALL_BYTES:
            return True
        read = self._read.get(storage, storage.nbytes()) + tensor.numel() * tensor.itemsize
        is_due = read * _MOST_ROWS >= storage.nbytes()
        self._read[storage] = 0 if is_due else read
        return is_due

    def written(self, storages: Iterable[UntypedStorage]) -> None:
        self._checksums.update((storage, _checksum(storage)) for storage in storages)

    def forget(self, storages: Iterable[UntypedStorage]) -> None:
        for storage in storages:
            self._checksums.pop(storage, None)

    def exposed(self, storage: UntypedStorage) -> None:
        """Python has its pointer, so from now on it may change at any time."""
        self._checksums.setdefault(storage, _checksum(storage))
        self._exposed.add(storage)
        self._until_next_look.append(storage)

    def changed(self, about_to_be_read: Iterable[UntypedStorage]) -> list[UntypedStorage]:
        now = {storage: _checksum(storage) for storage in {*self._exposed, *about_to_be_read}}
        found = [s for s, present in now.items() if self._checksums.get(s, present) != present]
        self._checksums.update(now)
        self._until_next_look.clear()
        return found


def _checksum(storage: UntypedStorage) -> int:
    if storage.device.type == "meta" or not storage.nbytes():
        return 0
    with Unobserved():
        return int(checksum(storage))
