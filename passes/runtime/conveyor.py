"""Bring offloaded states to the device ahead of their use, and take them away after it.

That is only for speed: a state that is away is still valid. At most three loads are on the device:
the one in use, the next on its way in, and the last on its way out.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ..ir.errors import PlannerError
from ..torch.homes import Homes, Move
from ..torch.modes import Unobserved
from ..torch.tensors import as_bytes, is_away, version_of


class Load(NamedTuple):
    read: Iterable[Tensor] = ()
    written: Iterable[Tensor] = ()


class _Trip:
    checksum: Tensor | None = None
    """Set for a storage that came in only to be read."""

    def __init__(self, tensor: Tensor, move: Move | None = None) -> None:
        self.tensor, self.version, self.move = tensor, version_of(tensor), move

    @property
    def is_changed(self) -> bool:
        return version_of(self.tensor) != self.version


class Conveyor:
    def __init__(self, homes: Homes, fetches: bool, most_waiting: int) -> None:
        """Without `fetches`, kernels work on the host's memory, and nothing waits to leave."""
        self.homes, self.fetches, self._most_waiting = homes, fetches, most_waiting
        self._arriving: dict[UntypedStorage, _Trip] = {}
        self._here: dict[UntypedStorage, _Trip] = {}
        self._waiting: dict[UntypedStorage, Tensor] = {}
        self._leaving: dict[UntypedStorage, _Trip] = {}
        self._unseen_writes: Tensor | None = None

    def advance(self, current: Load, following: Load) -> None:
        if not self.fetches:
            return
        now, then = (
            {t.untyped_storage(): t for part in load for t in part} for load in (current, following)
        )
        self._send_waiting()
        for storage in self._here.keys() - now - then.keys():
            self._evict(storage)
        for storage in self._arriving.keys() - now - then.keys():
            del self._arriving[storage]
        for storage, tensor in (now | then).items():
            if storage not in self._arriving and is_away(storage):
                self._arriving[storage] = _Trip(tensor, self.homes.start_in(storage))
        read = {tensor.untyped_storage() for tensor in current.read}
        for storage in now:
            trip = self._arriving.pop(storage, None)
            if trip and trip.move and not trip.is_changed:
                self._here[storage] = trip
                trip.move.finish()
                trip.move, trip.checksum = None, _checksum(storage) if storage in read else None

    def send(self, tensor: Tensor) -> None:
        """Its copy starts a little later, so that the hooks after ours may still change it."""
        storage = tensor.untyped_storage()
        if not self.fetches:
            self.homes.send(storage)
        elif not (is_away(storage) or storage in self._here or storage in self._leaving):
            if storage.nbytes() + sum(s.nbytes() for s in self._waiting) > self._most_waiting:
                self._send_waiting()
            self._waiting[storage] = tensor

    def finish(self) -> None:
        """End a pass, with everything away."""
        self.advance(Load(), Load())
        self._send_waiting()

    def check(self) -> None:
        """It stalls a GPU's queue, so call it once for each step."""
        count, self._unseen_writes = self._unseen_writes, None
        if count is not None and int(count):
            raise PlannerError(
                "An offloaded weight was changed through .data or a raw pointer in the middle of "
                "a forward or backward, and that change is lost. Make it between steps or under "
                "torch.no_grad(), or pin that block's weights to keep."
            )

    def recover(self) -> None:
        """After a pass that was cut short, anything may have changed since."""
        self._arriving.clear()
        for stranded in (self._leaving, self._here, self._waiting):
            for storage in list(stranded):
                if trip := self._leaving.get(storage):
                    trip.move = None
                self.homes.send(storage)
                del stranded[storage]

    def _send_waiting(self) -> None:
        for storage, trip in list(self._leaving.items()):
            if trip.move and not trip.is_changed:
                trip.move.finish()
            trip.move = None
            self.homes.send(storage)
            del self._leaving[storage]
        for storage, tensor in list(self._waiting.items()):
            self._start_out(storage, tensor)
            del self._waiting[storage]

    def _start_out(self, storage: UntypedStorage, tensor: Tensor) -> None:
        if not is_away(storage):
            self._leaving[storage] = _Trip(tensor, self.homes.start_out(storage))

    def _evict(self, storage: UntypedStorage) -> None:
        trip = self._here[storage]
        if trip.checksum is None or trip.is_changed:
            self._start_out(storage, trip.tensor)
        else:
            with Unobserved():
                differs = (trip.checksum != _checksum(storage)).long()
                earlier = self._unseen_writes
                self._unseen_writes = differs if earlier is None else differs + earlier
            self.homes.drop(storage)
        del self._here[storage]


def _checksum(storage: UntypedStorage) -> Tensor:
    words = (torch.int64, torch.int32, torch.int16, torch.uint8)
    dtype = next(word for word in words if storage.nbytes() % word.itemsize == 0)
    with Unobserved():
        return as_bytes(storage).view(dtype).sum(dtype=dtype)
