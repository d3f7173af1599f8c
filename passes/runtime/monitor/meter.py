"""How many bytes a running step has on its device."""

import weakref
from collections import deque
from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from ...devices.base import Device
from ...introspect.tensors import all_storages, is_offloaded
from ...torch_compat.tensors import address_of


class _Noted(weakref.ref[UntypedStorage]):
    __slots__ = ("address", "nbytes")
    address: int
    nbytes: int


class LiveStorages:
    """Adds up the storages that it is shown, for as long as each lives. It keeps none alive."""

    def __init__(self, device: Device) -> None:
        self._device, self._total = device, 0
        self._noted: dict[int, _Noted] = {}
        self._dead: deque[_Noted] = deque()

    @property
    def nbytes(self) -> int:
        self._forget_the_dead()
        return self._total

    def note(self, tensors: Iterable[Tensor]) -> None:
        self.note_storages(all_storages(tensors))

    def note_storages(self, storages: Iterable[UntypedStorage]) -> None:
        self._forget_the_dead()
        for storage in storages:
            if (address := address_of(storage)) not in self._noted and self._device.holds(storage):
                noted = self._noted[address] = _Noted(storage, self._dead.append)
                noted.address, noted.nbytes = address, _size(storage)
                self._total += noted.nbytes

    def storages(self) -> list[UntypedStorage]:
        return [storage for noted in self._noted.values() if (storage := noted()) is not None]

    def recount(self) -> None:
        """FSDP shrinks a storage in place, and an offloaded state leaves while it lives."""
        self._forget_the_dead()
        for noted in self._noted.values():
            noted.nbytes = 0 if (storage := noted()) is None else _size(storage)
        self._total = sum(noted.nbytes for noted in self._noted.values())

    def _forget_the_dead(self) -> None:
        while self._dead:
            self._total -= self._noted.pop(self._dead.pop().address).nbytes


def _size(storage: UntypedStorage) -> int:
    return 0 if is_offloaded(storage) else storage.nbytes()


class Meter(LiveStorages):
    """The CPU's allocator keeps no count, so there the level is what the meter has been shown."""

    def __init__(self, device: Device) -> None:
        super().__init__(device)
        self.device, self.reads_the_allocator = device, not device.kind.is_host
        self.other_bytes = 0
        """What the allocator has handed out that is no part of the step."""
        self._unexplained: int | None = None

    @property
    def reads_its_peak(self) -> bool:
        """Trials of kernels would be in it. They make do with what is free, so none counts."""
        return self.reads_the_allocator and not self.device.tries_kernels()

    def level(self) -> int:
        if self.reads_the_allocator:
            return self.device.allocated().now - self.other_bytes
        return self.nbytes

    def find_the_others(self, own_bytes: int, own: Iterable[Tensor], kept: LiveStorages) -> None:
        """Call between steps. `own_bytes` is a quick sum, which shows if `own` must be counted."""
        allocated = self.device.allocated().now
        unexplained = (allocated - own_bytes - kept.nbytes) >> 20
        if unexplained != self._unexplained:
            storages = filter(self.device.holds, {*all_storages(own), *kept.storages()})
            counted = sum(self.device.kind.allocated_bytes(_size(each)) for each in storages)
            self._unexplained, self.other_bytes = unexplained, max(0, allocated - counted)
