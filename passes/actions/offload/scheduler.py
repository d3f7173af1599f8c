"""When offloaded storages leave the device and come back.

At most `window` bytes are in flight. Going out, the oldest copy is waited for and its source freed
once newer ones overfill the window. Coming in, each fetch starts as many of the next ones in the
plan's order as fit. Neither depends on how fast copies really are, so the simulator knows the peak.
"""

from __future__ import annotations

import weakref
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from torch import UntypedStorage

from ...devices.base import Store, Wait
from ...devices.extents import HostIsFull
from ...ir.actions import Packed, Packer
from ...ir.errors import PlannerError


class _Copy:
    """Holds a device storage for as long as a copy may touch it, whatever interrupts the step."""

    def __init__(self, storage: UntypedStorage, wait: Wait | None = None) -> None:
        self.storage, self.wait = storage, wait

    def finish(self) -> UntypedStorage:
        if self.wait:
            self.wait()
            self.wait = None
        return self.storage

    def __del__(self) -> None:
        with suppress(PlannerError):
            self.finish()


class Scheduler(Packer):
    """Serves one forward and its backward."""

    def __init__(self, store: Store, window: int, order: Mapping[str, int]) -> None:
        self.store, self._window, self._order = store, window, order
        self._leaving: deque[_Copy] = deque()
        self._leaving_bytes = 0
        self._by_rank: dict[int, weakref.ref[Offloaded]] = {}
        self._ahead: weakref.WeakSet[Offloaded] = weakref.WeakSet()

    def pack(self, name: str, storage: UntypedStorage) -> Packed:
        copy = _Copy(storage)
        try:
            buffer, copy.wait = self.store.copy_out(storage)
        except HostIsFull:
            return _OnDevice(storage)
        offloaded = Offloaded(self, buffer, storage, self._order.get(name))
        if offloaded.rank is not None:
            self._by_rank[offloaded.rank] = weakref.ref(offloaded)
        self._leaving.append(copy)
        self._leaving_bytes += offloaded.nbytes
        self.drain(self._window)
        return offloaded

    def drain(self, down_to: int = 0) -> None:
        while self._leaving_bytes > down_to:
            self._leaving_bytes -= self._leaving[0].storage.nbytes()
            self._leaving.popleft().finish()

    def finish(self) -> None:
        self.drain()

    def on_scope(self, scope: str) -> None:
        """The last copies should be done by now, so their sources can be freed."""
        if len(self._by_rank) == len(self._order):
            self.drain()

    def before_write(self, storage: UntypedStorage) -> None:
        if any(copy.storage is storage for copy in self._leaving):
            self.drain()

    def close(self) -> None:
        """After an error, any copies that are left end without raising another."""
        self._leaving.clear()
        self._leaving_bytes = 0

    def prefetch_after(self, fetched: Offloaded) -> None:
        self._ahead.discard(fetched)
        if fetched.rank is None:
            return
        room = self._window - sum(offloaded.nbytes for offloaded in self._ahead)
        for rank in range(fetched.rank + 1, len(self._order)):
            offloaded = self._by_rank[rank]() if rank in self._by_rank else None
            if offloaded and offloaded not in self._ahead:
                room -= offloaded.nbytes
                if room < 0:
                    return
                offloaded.start()
                self._ahead.add(offloaded)


class _OnDevice:
    """For what `host_budget` has no room for. The forward and replays may overwrite their own."""

    def __init__(self, storage: UntypedStorage) -> None:
        self._storage = storage.clone()

    def unpack(self) -> UntypedStorage:
        return self._storage.clone()


class Offloaded:
    def __init__(
        self, scheduler: Scheduler, buffer: Any, storage: UntypedStorage, rank: int | None
    ) -> None:
        self._arriving: _Copy | None = None
        self._scheduler, self._buffer, self.rank = scheduler, buffer, rank
        self.nbytes = storage.nbytes()

    def start(self) -> _Copy:
        if self._arriving is None:
            self._scheduler.drain()  # The forward may itself take a derivative.
            self._arriving = _Copy(*self._scheduler.store.copy_in(self._buffer))
        return self._arriving

    def unpack(self) -> UntypedStorage:
        copy, self._arriving = self.start(), None
        self._scheduler.prefetch_after(self)
        return copy.finish()
