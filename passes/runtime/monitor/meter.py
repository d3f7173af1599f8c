"""How many bytes a running step has on its device."""

import weakref
from collections import deque
from collections.abc import Iterable

from torch import Tensor, UntypedStorage

from cost_models.call import TensorSpec

from ...devices.base import Device
from ...introspect.tensors import all_storages, is_bare, is_offloaded
from ...torch_compat.tensors import address_of, base_of, storage_address


class _Owner(weakref.ref[UntypedStorage | Tensor]):
    """A storage, or a tensor that keeps it alive."""

    __slots__ = ("address",)
    address: int


class LiveStorages:
    """Adds up the storages that it is shown, for as long as each lives. It keeps none alive."""

    def __init__(self, device: Device) -> None:
        self._device, self._total = device, 0
        self._sizes: dict[int, int] = {}
        self._owners: dict[int, list[_Owner]] = {}
        """Both go by address. Where the storage itself is followed, it is the last owner."""
        self._dead: deque[_Owner] = deque()

    @property
    def nbytes(self) -> int:
        self._forget_the_dead()
        return self._total

    def note(self, tensors: Iterable[Tensor]) -> None:
        self.note_storages(all_storages(tensors))

    def note_storages(self, storages: Iterable[UntypedStorage]) -> None:
        self._forget_the_dead()
        for storage in storages:
            if self._is_new(storage, address := address_of(storage)):
                self._follow(storage, address, _size(storage))

    def note_gradients(self, gradients: Iterable[Tensor]) -> None:
        """Autograd would not add into one whose storage has ever had a Python object."""
        for gradient in gradients:
            self._forget_the_dead()
            if not is_bare(base := base_of(gradient)):
                self.note([gradient])
            elif self._is_new(base, address := storage_address(base)):
                span = int(base.storage_offset()) + TensorSpec.of(base).span
                self._follow(base, address, max(span * base.itemsize, self._sizes.get(address, 0)))

    def _is_new(self, owner: UntypedStorage | Tensor, address: int) -> bool:
        if address not in self._owners:
            return self._device.holds(owner)
        last = self._owners[address][-1]()
        return not (last is owner or isinstance(last, UntypedStorage))

    def _follow(self, owner: UntypedStorage | Tensor, address: int, nbytes: int) -> None:
        reference = _Owner(owner, self._dead.append)
        reference.address = address
        self._owners.setdefault(address, []).append(reference)
        self._total += nbytes - self._sizes.get(address, 0)
        self._sizes[address] = nbytes

    def storages(self) -> list[UntypedStorage]:
        last = (owners[-1]() for owners in self._owners.values())
        return [owner for owner in last if isinstance(owner, UntypedStorage)]

    def recount(self) -> None:
        """FSDP shrinks a storage in place, and an offloaded state leaves while it lives."""
        self._forget_the_dead()
        self._sizes.update((address_of(storage), _size(storage)) for storage in self.storages())
        self._total = sum(self._sizes.values())

    def _forget_the_dead(self) -> None:
        while self._dead:
            dead = self._dead.pop()
            owners = self._owners[dead.address]
            owners[:] = (owner for owner in owners if owner is not dead)
            if not owners:
                del self._owners[dead.address]
                self._total -= self._sizes.pop(dead.address)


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
