"""Build the graph as the step runs, and follow each storage until it is freed."""

import weakref
from collections.abc import Iterable
from typing import Any, Literal

from torch import Tensor, UntypedStorage, fx

from ..devices.base import Device
from ..introspect.scopes import Scopes
from ..introspect.tensors import storages_of
from ..ir.graph import Edge, Kind, Op, Storage, add_op, add_placeholder, results_of
from ..torch_compat.modes import without_function_modes
from ..torch_compat.tensors import address_of


def communicate() -> None:
    """The graph's marker for FSDP taking a buffer."""


class GraphBuilder:
    def __init__(self, device: Device, scopes: Scopes) -> None:
        self.graph, self.op_index = fx.Graph(), 0
        self.phase: Literal["forward", "loss", "backward"] = "forward"
        self.backward_op = 0
        """The op index after the last one of a backward phase."""
        self.stopped = False
        """The step is over: what is freed from now on outlived it."""
        self._device, self._scopes = device, scopes
        self._live: dict[int, tuple[Storage, Any]] = {}
        self._last_writes: dict[Storage, Edge] = {}

    def known(self, storage: UntypedStorage) -> Storage | None:
        return self._live.get(address_of(storage), (None,))[0]

    def records_of(
        self, tensors: Iterable[Tensor], kind: Kind = "buffers", name: str = ""
    ) -> tuple[Storage, ...]:
        """A storage that no op made is a constant, or came from NumPy or compiled code."""
        found = (
            self.known(storage)
            or self._placeholder(
                self.add(storage, tensor, Storage(0, kind, self.op_index, name=name))
            )
            for tensor in tensors
            for storage in storages_of(tensor)
        )
        return tuple(dict.fromkeys(found))

    def alias(self, storage: UntypedStorage, record: Storage) -> None:
        """For a storage that outlives the step."""
        self._live.setdefault(address_of(storage), (record, None))

    def record_of(self, tensor: Tensor) -> Storage:
        """For a plain tensor, which has one storage."""
        return self.records_of([tensor])[0]

    def add(self, storage: UntypedStorage, tensor: Tensor, record: Storage) -> Storage:
        record.nbytes = storage.nbytes() * self.is_counted(tensor)
        self.watch(storage, record, record, "freed")
        return record

    def is_counted(self, tensor: Tensor) -> bool:
        """By the tensor, since a fake one's storage is on `meta` wherever it is."""
        with without_function_modes():
            return tensor.is_meta or self._device.holds(tensor)

    def watch(self, storage: UntypedStorage, record: Storage, holder: Any, field: str) -> None:
        """Write the op index at which the storage dies to that field of the holder."""
        address = address_of(storage)

        def died(_: object) -> None:
            if self._live.pop(address, None) and not self.stopped:
                setattr(holder, field, self.op_index)

        self._live[address] = record, weakref.ref(storage, died)

    def hold(self, kind: Kind, sizes: Iterable[int]) -> list[Storage]:
        """Count memory that no op of the trace allocates, for the whole step."""
        return [self._placeholder(Storage(nbytes, kind)) for nbytes in sizes]

    def take(self, kind: Kind, sizes: Iterable[int]) -> list[Storage]:
        """The same from now on, as an op of its own."""
        records = [Storage(nbytes, kind, self.op_index, made_by_step=True) for nbytes in sizes]
        self.append(communicate, Op(None, self._scopes.current, makes=tuple(records)), ())
        return records

    def append(self, target: Any, op: Op, reads: Iterable[Storage]) -> None:
        op.op_index, op.is_backward = self.op_index, self.phase == "backward"
        add_op(self.graph, target, op, [self._last_writes[storage] for storage in reads])
        for position, storage in enumerate(results_of(op.node)):
            self._last_writes[storage] = op.node, position
        self.op_index += 1
        self.backward_op = self.op_index if self.phase == "backward" else self.backward_op

    def _placeholder(self, record: Storage) -> Storage:
        self._last_writes[record] = add_placeholder(self.graph, record)
        return record
