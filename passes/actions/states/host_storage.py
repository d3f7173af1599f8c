"""Move a storage's bytes to the host while it stays valid where it is.

Its pointer is swapped for one to host memory that the device can address. Tensors keep their
identity, device and views, and kernels give the same bits. The swap is one call, made after the
copy, so whatever interrupts a move leaves the storage whole.
"""

from __future__ import annotations

import os
import weakref
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, UntypedStorage, nn

from ...devices.base import Bytes, Device, HostMemory, Wait
from ...devices.extents import HostBudget, HostIsFull
from ...introspect.checksums import Checksum, checksum
from ...introspect.tensors import HOST_STORAGE, as_bytes, is_bare, is_offloaded, is_plain, viewing
from ...ir import PathLike
from ...ir.errors import PlannerError
from ...torch_compat.modes import Unobserved
from ...torch_compat.tensors import has_aliases, swap_memory
from .nodes import PAGE_BYTES

# CPU kernels may sum in an order that depends on the address, modulo this.
_ALIGNMENT = 64
WAITING: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
"""These are on the host for a while, wherever a plan would put them."""


def can_move(tensor: object, device: Device) -> bool:
    if not (isinstance(tensor, Tensor) and is_bare(tensor) and device.holds(tensor)):
        return False
    return tensor.untyped_storage().nbytes() > PAGE_BYTES


class Move:
    """A copy under way. Dropped unfinished, it changes nothing."""

    def __init__(self, storage: UntypedStorage, target: UntypedStorage, wait: Wait) -> None:
        self.storage, self._target, self._wait = storage, target, wait

    def finish(self) -> None:
        self._wait()
        swap_memory(self.storage, self._target)

    def __del__(self) -> None:
        with suppress(PlannerError):
            self._wait()  # Neither side may be freed under the copy.


class HostPool:
    """Hands out host memory, and takes it back when its storage dies."""

    def __init__(
        self, device: Device, directory: PathLike | None, budget: HostBudget | None = None
    ) -> None:
        """With a `budget`, it raises `HostIsFull` rather than pass it."""
        self.device, self._directory, self._budget = device, directory, budget
        self._free: list[Bytes] = []
        self.release_unused()
        if budget:
            budget.pools.add(self)

    def release_unused(self) -> None:
        """Give unused memory back to the system. What is in use follows when it dies."""
        self._memory: HostMemory = self.device.host_memory(self._directory)
        self._free.clear()
        self._free = []
        self.process = os.getpid()

    def can_move(self, tensor: object) -> bool:
        return can_move(tensor, self.device)

    def send(self, storage: UntypedStorage, is_ours: bool = True) -> None:
        """Unless it `is_ours`, its block may be another stream's, which would reuse it at once."""
        if not is_offloaded(storage):
            move = self.start_out(storage)
            if not is_ours:
                self.device.synchronize()
            move.finish()

    def checksum_on_host(self, storage: UntypedStorage) -> tuple[Checksum, Wait]:
        return self._memory.beside(partial(checksum, storage))

    def start_out(self, storage: UntypedStorage) -> Move:
        if len(HOST_STORAGE.get(storage, ())) != storage.nbytes():
            HOST_STORAGE[storage] = self._lease(storage.nbytes(), storage.data_ptr() % _ALIGNMENT)
        host_array = HOST_STORAGE[storage]
        with Unobserved():
            wait = self._memory.copy_out(torch.from_numpy(host_array), as_bytes(storage))
            return Move(storage, self._memory.mapped(host_array), wait)

    def start_in(self, storage: UntypedStorage) -> Move:
        skew = storage.data_ptr() % _ALIGNMENT
        with Unobserved():
            target = UntypedStorage(storage.nbytes() + skew, device=storage.device)
            target = target[skew:] if skew else target
            wait = self._memory.copy_in(as_bytes(target), torch.from_numpy(HOST_STORAGE[storage]))
        return Move(storage, target, wait)

    def drop(self, storage: UntypedStorage) -> None:
        """Free the device's copy of a storage that has not changed since it came in."""
        with Unobserved():
            swap_memory(storage, self._memory.mapped(HOST_STORAGE[storage]))

    def bring_back(self, storage: UntypedStorage) -> None:
        """For good."""
        if is_offloaded(storage):
            if self.device.kind.is_host and has_aliases(storage):  # One may be NumPy's.
                weakref.finalize(storage, len, HOST_STORAGE[storage])
            self.start_in(storage).finish()
        HOST_STORAGE.pop(storage, None)

    def adopted(self, source: UntypedStorage) -> UntypedStorage:
        """A copy of a host storage that counts as on the device, and was never there."""
        host_array = self._lease(source.nbytes(), 0)
        self.device.synchronize()  # Queued kernels may still use its last content.
        torch.from_numpy(host_array).copy_(as_bytes(source))
        storage = self._memory.mapped(host_array)
        HOST_STORAGE[storage] = host_array
        return storage

    def _lease(self, nbytes: int, skew: int) -> Bytes:
        free = self._free
        fitting = (at for at, region in enumerate(free) if len(region) >= skew + nbytes)
        best = min(fitting, key=lambda at: len(free[at]), default=None)
        region = self._reserve(skew + nbytes) if best is None else free.pop(best)
        host_array = region[skew : skew + nbytes]
        weakref.finalize(host_array, self._free.append, region)
        return host_array

    def _reserve(self, nbytes: int) -> Bytes:
        if self._budget and not self._budget.has_room(nbytes):
            raise HostIsFull
        region = self._memory.reserve(nbytes)
        if self._budget:
            self._budget.charge(region, nbytes)
        return region


def adopt_parameters(model: nn.Module, device: Device) -> None:
    """One storage at a time, so that the host holds only that one twice."""
    host_pool = HostPool(device, None)
    twins: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()
    for parameter in model.parameters():
        if is_plain(parameter) and parameter.is_cpu and parameter.nbytes > PAGE_BYTES:
            storage, gradient = parameter.untyped_storage(), parameter.grad
            if storage not in twins:
                twins[storage] = host_pool.adopted(storage)
            parameter.data = viewing(twins[storage], parameter)
            if gradient is not None:
                gradient.data = gradient.to(device.place)


def may_be_numpys(storage: UntypedStorage) -> bool:
    """An array would be left pointing at freed memory, if this storage moved."""
    is_marked = storage.device.type == "cpu" and not storage.resizable()
    return is_marked and storage not in HOST_STORAGE and has_aliases(storage)


def refuse_shared_memory(name: str, tensor: Tensor) -> None:
    if tensor.is_cpu and is_bare(tensor) and tensor.is_shared():
        raise PlannerError(
            f"{name} is in shared memory, and other processes would no longer see it once it is "
            "offloaded. Leave out offload_states, or do not call share_memory()."
        )


def on_several_streams(module: str) -> PlannerError:
    return PlannerError(
        f"{module or 'The root'} runs on a CUDA stream of its own, and offloaded states are copied "
        "for the step's stream only. Leave out offload_states, or keep to one stream."
    )
