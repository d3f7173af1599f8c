"""Bring offloaded states to the device ahead of their use, and take them away after it.

That is only for speed: a state that is away is still valid. At most three loads are on the device:
the one in use, the next on its way in, and the last on its way out.
"""

from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor, UntypedStorage

from ...devices.base import Wait
from ...introspect.checksums import Checksum, Comparisons, checksum
from ...introspect.tensors import is_away
from ...ir.errors import PlannerError
from ...torch_compat.tensors import version_of
from .host_storage import Homes, Move


class Load(NamedTuple):
    read: Iterable[Tensor] = ()
    written: Iterable[Tensor] = ()


class _Trip:
    checksum: Checksum | None = None
    """Of a storage that came in only to be read, or is leaving. It must stay so."""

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
        self._comparisons = Comparisons(waits=True)
        self._at_home: list[tuple[Checksum, Wait, Checksum]] = []
        """For each recent arrival, the checksum of its home, the wait for that, and its own."""

    def advance(self, current: Load, following: Load, is_watched: bool = True) -> None:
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
            if storage not in self._arriving and is_away(storage):
                self._arriving[storage] = _Trip(tensor, self.homes.start_in(storage))
        read = {tensor.untyped_storage() for tensor in current.read}
        for storage in now:
            trip = self._arriving.pop(storage, None)
            if trip and trip.move and not trip.is_changed:
                self._here[storage] = trip
                at_home = self.homes.checksum_at_home(storage) if storage in early else None
                trip.move.finish()
                own = checksum(storage) if at_home or storage in read else None
                trip.move, trip.checksum = None, own if storage in read else None
                if at_home and own is not None:
                    self._at_home.append((*at_home, own))

    def send(self, tensor: Tensor) -> None:
        """Its copy starts a little later, so that the hooks after ours may still change it."""
        storage = tensor.untyped_storage()
        if not self.fetches:
            self.homes.send(storage)
        elif not (is_away(storage) or storage in self._here or storage in self._leaving):
            if storage.nbytes() + sum(s.nbytes() for s in self._waiting) > self._most_waiting:
                self._send_waiting()
            self._waiting[storage] = tensor

    def finish(self, is_watched: bool = True) -> None:
        """End a pass, with everything away."""
        self.advance(Load(), Load(), is_watched)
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
                if trip := self._leaving.get(storage):
                    trip.move = None
                self.homes.send(storage)
                del stranded[storage]

    def _compare_arrivals(self) -> None:
        while self._at_home:
            at_home, wait, own = self._at_home.pop()
            wait()
            self._comparisons.compare(at_home, own, _changed_unseen)

    def _send_waiting(self, is_watched: bool = True) -> None:
        for storage, trip in list(self._leaving.items()):
            if trip.move and not trip.is_changed:
                self._compare(storage, trip)
                trip.move.finish()
            trip.move = None
            self.homes.send(storage)
            del self._leaving[storage]
        for storage, tensor in list(self._waiting.items()):
            self._start_out(storage, tensor, is_watched)
            del self._waiting[storage]

    def _start_out(self, storage: UntypedStorage, tensor: Tensor, is_watched: bool) -> None:
        if not is_away(storage):
            trip = self._leaving[storage] = _Trip(tensor, self.homes.start_out(storage))
            trip.checksum = checksum(storage) if is_watched else None

    def _evict(self, storage: UntypedStorage, is_watched: bool) -> None:
        trip = self._here[storage]
        if trip.checksum is None or trip.is_changed:
            self._start_out(storage, trip.tensor, is_watched)
        else:
            self._compare(storage, trip)
            self.homes.drop(storage)
        del self._here[storage]

    def _compare(self, storage: UntypedStorage, trip: _Trip) -> None:
        if trip.checksum is not None:
            self._comparisons.compare(trip.checksum, checksum(storage), _changed_unseen)


def _changed_unseen() -> PlannerError:
    return PlannerError(
        "An offloaded weight or gradient was changed through .data or a raw pointer in the middle "
        "of a forward or backward, while it was being moved. Discard this step. Make that change "
        "between steps or under torch.no_grad(), or pin that block's states to keep."
    )
