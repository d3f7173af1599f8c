"""Share out the host's memory, or a file, so that no more is ever taken than `host_budget`."""

import math
import weakref
from collections import deque
from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

Chunk = TypeVar("Chunk")


class HostIsFull(Exception):
    """The tensor has to stay on the device."""


class Pool(Protocol):
    def release_unused(self) -> None: ...


class HostBudget:
    """What the pools of activations and outputs have taken, for all plans of one step."""

    def __init__(self, limit: float = math.inf) -> None:
        self._limit, self._set_aside, self.taken = limit, 0, 0
        self.pools: weakref.WeakSet[Pool] = weakref.WeakSet()
        """Those that can give memory back."""

    def set_aside(self, nbytes: int) -> None:
        """For the states, which have no other place to be."""
        self._set_aside = nbytes
        self.has_room(0)

    def has_room(self, nbytes: int) -> bool:
        """If need be, it makes that room out of what the pools hold unused."""
        room = self._limit - self._set_aside - nbytes
        for pool in list(self.pools) if self.taken > room else ():
            pool.release_unused()
        return self.taken <= room

    def charge(self, owner: object, nbytes: int) -> None:
        """For as long as `owner` lives."""
        self.taken += nbytes
        weakref.finalize(owner, self._refund, nbytes).atexit = False

    def _refund(self, nbytes: int) -> None:
        self.taken -= nbytes


class Extent(NamedTuple):
    chunk: int
    start: int
    stop: int


class Lease(Generic[Chunk]):
    """Dropping it gives its extents back."""

    def __init__(self, parts: list[tuple[Chunk, slice, slice]], nbytes: int) -> None:
        self.parts, self.nbytes = parts, nbytes
        """Each is a chunk, a place in it, and the bytes of the storage that go there."""


class ExtentPool(Generic[Chunk]):
    """It grows by just what is missing. A lease may be in parts, so no gap is ever too small."""

    def __init__(self, new_chunk: Callable[[int, int], Chunk], budget: HostBudget) -> None:
        """`new_chunk` is given the pool's size so far, and the chunk's."""
        self._new_chunk, self._budget = new_chunk, budget
        self._chunks: dict[int, tuple[Chunk, int]] = {}
        self._free: list[Extent] = []
        self._returned: deque[list[Extent]] = deque()
        """Finalizers may run at any time, so they only append here."""

    @property
    def nbytes(self) -> int:
        return sum(size for _, size in self._chunks.values())

    def lease(self, nbytes: int) -> Lease[Chunk]:
        self._merge()
        extents = self._take(nbytes)
        if missing := nbytes - sum(stop - start for _, start, stop in extents):
            try:
                extents.append(self._grow(missing))
            except BaseException:
                self._returned.append(extents)
                raise
        parts, done = [], 0
        for chunk, start, stop in extents:
            own = slice(done, done := done + stop - start)
            parts.append((self._chunks[chunk][0], slice(start, stop), own))
        lease = Lease(parts, nbytes)
        weakref.finalize(lease, self._returned.append, extents).atexit = False
        return lease

    def release_unused(self) -> None:
        self._merge()
        for extent in [e for e in self._free if e.stop - e.start == self._chunks[e.chunk][1]]:
            self._free.remove(extent)
            del self._chunks[extent.chunk]

    def _take(self, nbytes: int) -> list[Extent]:
        """The smallest gap that suffices, or else the largest, and so on."""
        taken = []
        while nbytes and self._free:
            sizes = [stop - start for _, start, stop in self._free]
            size = min((size for size in sizes if size >= nbytes), default=max(sizes))
            chunk, start, stop = self._free.pop(sizes.index(size))
            taken.append(Extent(chunk, start, start + min(size, nbytes)))
            self._free += [Extent(chunk, start + nbytes, stop)] * (size > nbytes)
            nbytes -= min(size, nbytes)
        return taken

    def _grow(self, nbytes: int) -> Extent:
        if not self._budget.has_room(nbytes):
            raise HostIsFull
        self._budget.charge(chunk := self._new_chunk(self.nbytes, nbytes), nbytes)
        self._chunks[id(chunk)] = chunk, nbytes
        return Extent(id(chunk), 0, nbytes)

    def _merge(self) -> None:
        if not self._returned:
            return
        while self._returned:
            self._free += self._returned.pop()
        merged: list[Extent] = []
        for extent in sorted(self._free):
            if merged and (merged[-1].chunk, merged[-1].stop) == extent[:2]:
                extent = extent._replace(start=merged.pop().start)
            merged.append(extent)
        self._free = merged
