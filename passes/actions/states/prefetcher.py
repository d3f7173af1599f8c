"""Bring offloaded states to the device ahead of their use, and offload them again after it.

That is only for speed: an offloaded state can still be used. At most three blocks are on the
device: one being copied in, one running, and one being copied out.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from ...devices.base import Wait
from ...introspect.checksums import Checksum, Comparisons, checksum
from ...introspect.tensors import is_offloaded
from ...ir.errors import PlannerError
from ...torch_compat.tensors import version_of
from .host_storage import HostPool, Move


class WorkingSet(NamedTuple):
    read: Iterable[Tensor] = ()
    written: Iterable[Tensor] = ()


class _Transfer:
    checksum: Checksum | None = None
    """Of a storage that came in only to be read, or is leaving. It must stay so."""

    def __init__(self, tensor: Tensor, move: Move | None = None) -> None:
        self.tensor, self.version, self.move = tensor, version_of(tensor), move

    @property
    def is_changed(self) -> bool:
        return version_of(self.tensor) != self.version


class WeightPrefetcher:
    def __init__(self, host_pool: HostPool, fetches: bool, most_waiting: int) -> None:
        """Without `fetches`, kernels work on the host's memory, and nothing waits to leave."""
        self.host_pool, self.fetches, self._most_waiting = host_pool, fetches, most_waiting
        self._arriving: dict[UntypedStorage, _Transfer] = {}
        self._here: dict[UntypedStorage, _Transfer] = {}
        self._waiting: dict[UntypedStorage, Tensor] = {}
        self._leaving: dict[UntypedStorage, _Transfer] = {}
        self._comparisons = Comparisons(waits=True)
        self._on_host: list[tuple[Checksum, Wait, Checksum]] = []
        """For each recent arrival: its host copy's checksum, the wait for that, and its own."""

    def advance(self, current: WorkingSet, following: WorkingSet, is_watched: bool = True) -> None:
        """If it `is_watched`, a write that no version shows is an error, as it may be lost."""
        if not self.fetches:
            return
        now, then = (
            {t.untyped_storage(): t for part in load for t in part} for load in (current, following)
        )
        self._compare_arrivals()
        self._send_waiting(is_watched)
        for storage in self._here.keys() - now - then.keys():
            self._evict(storage, is_watched)
        early = set(self._arriving) if is_watched else set()
        for storage in self._arriving.keys() - now - then.keys():
            del self._arriving[storage]
        for storage, tensor in (now | then).items():
            if storage not in self._arriving and is_offloaded(storage):
                self._arriving[storage] = _Transfer(tensor, self.host_pool.start_in(storage))
        read = {tensor.untyped_storage() for tensor in current.read}
        for storage in now:
            transfer = self._arriving.pop(storage, None)
            if transfer and transfer.move and not transfer.is_changed:
                self._here[storage] = transfer
                on_host = self.host_pool.checksum_on_host(storage) if storage in early else None
                transfer.move.finish()
                own = checksum(storage) if on_host or storage in read else None
                transfer.move, transfer.checksum = None, own if storage in read else None
                if on_host and own is not None:
                    self._on_host.append((*on_host, own))

    def send(self, tensor: Tensor) -> None:
        """Its copy starts a little later, so that the hooks after ours may still change it."""
        storage = tensor.untyped_storage()
        if not self.fetches:
            self.host_pool.send(storage)
        elif not (is_offloaded(storage) or storage in self._here or storage in self._leaving):
            if storage.nbytes() + sum(s.nbytes() for s in self._waiting) > self._most_waiting:
                self._send_waiting()
            self._waiting[storage] = tensor

    def finish(self, is_watched: bool = True) -> None:
        """End a pass, with everything offloaded."""
        self.advance(WorkingSet(), WorkingSet(), is_watched)
        self._send_waiting(is_watched)

    def check(self) -> None:
        """It stalls a GPU's queue, so call it once for each step."""
        self._comparisons.conclude()

    def recover(self) -> None:
        """After a pass that was cut short, anything may have changed since."""
        self._compare_arrivals()
        self._arriving.clear()
        for stranded in (self._leaving, self._here, self._waiting):
            for storage in list(stranded):
                if transfer := self._leaving.get(storage):
                    transfer.move = None
                self.host_pool.send(storage)
                del stranded[storage]

    def _compare_arrivals(self) -> None:
        while self._on_host:
            on_host, wait, own = self._on_host.pop()
            wait()
            self._comparisons.compare(on_host, own, _changed_unseen)

    def _send_waiting(self, is_watched: bool = True) -> None:
        for storage, transfer in list(self._leaving.items()):
            if transfer.move and not transfer.is_changed:
                self._compare(storage, transfer)
                transfer.move.finish()
            transfer.move = None
            self.host_pool.send(storage)
            del self._leaving[storage]
        for storage, tensor in list(self._waiting.items()):
            self._start_out(storage, tensor, is_watched)
            del self._waiting[storage]

    def _start_out(self, storage: UntypedStorage, tensor: Tensor, is_watched: bool) -> None:
        if not is_offloaded(storage):
            transfer = self._leaving[storage] = _Transfer(tensor, self.host_pool.start_out(storage))
            transfer.checksum = checksum(storage) if is_watched else None

    def _evict(self, storage: UntypedStorage, is_watched: bool) -> None:
        transfer = self._here[storage]
        if transfer.checksum is None or transfer.is_changed:
            self._start_out(storage, transfer.tensor, is_watched)
        else:
            self._compare(storage, transfer)
            self.host_pool.drop(storage)
        del self._here[storage]

    def _compare(self, storage: UntypedStorage, transfer: _Transfer) -> None:
        if transfer.checksum is not None:
            self._comparisons.compare(transfer.checksum, checksum(storage), _changed_unseen)


def _changed_unseen() -> PlannerError:
    return PlannerError(
        "An offloaded weight or gradient was changed through .data or a raw pointer in the middle "
        "of a forward or backward, while it was being moved. Discard this step. Make that change "
        "between steps or under torch.no_grad(), or pin that block's states to keep."
    )
