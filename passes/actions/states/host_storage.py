"""Move a storage's bytes to the host while it stays valid where it is.

Its pointer is swapped for a home: host memory that the device can address. Tensors keep their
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
from ...introspect.checksums import Checksum, checksum
from ...introspect.tensors import HOMES, as_bytes, is_away, is_bare, is_plain, viewing
from ...ir import PathLike
from ...ir.errors import PlannerError
from ...torch_compat.modes import Unobserved
from ...torch_compat.tensors import has_aliases, swap_memory
from .nodes import PAGE_BYTES

# CPU kernels may sum in an order that depends on the address, modulo this.
_ALIGNMENT = 64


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


class Homes:
    """Hands out homes, and takes each back when its storage dies."""

    def __init__(self, device: Device, directory: PathLike | None) -> None:
        self.device, self._directory = device, directory
        self.start_afresh()

    def start_afresh(self) -> None:
        """Give unused memory back to the system. What is in use follows when it dies."""
        self._memory: HostMemory = self.device.host_memory(self._directory)
        self._free: list[Bytes] = []
        self.process = os.getpid()

    def can_move(self, tensor: object) -> bool:
        if not (isinstance(tensor, Tensor) and is_bare(tensor) and self.device.holds(tensor)):
            return False
        return tensor.untyped_storage().nbytes() > PAGE_BYTES

    def send(self, storage: UntypedStorage, is_ours: bool = True) -> None:
        """Unless it `is_ours`, its block may be another stream's, which would reuse it at once."""
        if not is_away(storage):
            move = self.start_out(storage)
            if not is_ours:
                self.device.synchronize()
            move.finish()

    def checksum_at_home(self, storage: UntypedStorage) -> tuple[Checksum, Wait]:
        return self._memory.beside(partial(checksum, storage))

    def start_out(self, storage: UntypedStorage) -> Move:
        if len(HOMES.get(storage, ())) != storage.nbytes():
            HOMES[storage] = self._lease(storage.nbytes(), storage.data_ptr() % _ALIGNMENT)
        home = HOMES[storage]
        with Unobserved():
            wait = self._memory.copy_out(torch.from_numpy(home), as_bytes(storage))
            return Move(storage, self._memory.mapped(home), wait)

    def start_in(self, storage: UntypedStorage) -> Move:
        skew = storage.data_ptr() % _ALIGNMENT
        with Unobserved():
            target = UntypedStorage(storage.nbytes() + skew, device=storage.device)
            target = target[skew:] if skew else target
            wait = self._memory.copy_in(as_bytes(target), torch.from_numpy(HOMES[storage]))
        return Move(storage, target, wait)

    def drop(self, storage: UntypedStorage) -> None:
        """Free the device's copy of a storage that has not changed since it came in."""
        with Unobserved():
            swap_memory(storage, self._memory.mapped(HOMES[storage]))

    def bring_back(self, storage: UntypedStorage) -> None:
        """For good."""
        if is_away(storage):
            if self.device.kind.is_host and has_aliases(storage):  # One may be NumPy's.
                weakref.finalize(storage, len, HOMES[storage])
            self.start_in(storage).finish()
        HOMES.pop(storage, None)

    def adopted(self, source: UntypedStorage) -> UntypedStorage:
        """A copy of a host storage that counts as on the device, and was never there."""
        home = self._lease(source.nbytes(), 0)
        self.device.synchronize()  # Queued kernels may still use the home's last content.
        torch.from_numpy(home).copy_(as_bytes(source))
        storage = self._memory.mapped(home)
        HOMES[storage] = home
        return storage

    def _lease(self, nbytes: int, skew: int) -> Bytes:
        free = self._free
        fitting = (at for at, region in enumerate(free) if len(region) >= skew + nbytes)
        best = min(fitting, key=lambda at: len(free[at]), default=None)
        region = self._memory.reserve(skew + nbytes) if best is None else free.pop(best)
        home = region[skew : skew + nbytes]
        weakref.finalize(home, free.append, region)
        return home


def adopt_parameters(model: nn.Module, device: Device) -> None:
    """One storage at a time, so that the host holds only that one twice."""
    homes = Homes(device, None)
    twins: weakref.WeakKeyDictionary[UntypedStorage, UntypedStorage] = weakref.WeakKeyDictionary()
    for parameter in model.parameters():
        if is_plain(parameter) and parameter.is_cpu and parameter.nbytes > PAGE_BYTES:
            storage, gradient = parameter.untyped_storage(), parameter.grad
            if storage not in twins:
                twins[storage] = homes.adopted(storage)
            parameter.data = viewing(twins[storage], parameter)
            if gradient is not None:
                gradient.data = gradient.to(device.place)


def may_be_numpys(storage: UntypedStorage) -> bool:
    """An array would be left pointing at freed memory, if this storage moved."""
    is_marked = storage.device.type == "cpu" and not storage.resizable()
    return is_marked and storage not in HOMES and has_aliases(storage)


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
