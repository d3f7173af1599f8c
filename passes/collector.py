"""Keep Python's cycle collector off our many small objects, which form no cycle."""

import gc
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from .patches import Patch
from .torch_compat.compiler import never_a_compiled_frame


@Patch
@contextmanager
def collector_paused() -> Iterator[None]:
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def young_objects() -> int:
    """How many more have been made than freed since the last collection."""
    return gc.get_count()[0]


class _Allowance:
    """What has been added to the collector's first threshold."""

    def __init__(self) -> None:
        self._lock, self._objects = threading.RLock(), 0
        self._threshold = self._users_threshold = 0

    @never_a_compiled_frame
    def add(self, objects: int) -> None:
        with self._lock:
            if (threshold := gc.get_threshold()[0]) != self._threshold:
                self._users_threshold = threshold
            self._objects += objects
            # A threshold of zero has switched the collector off.
            self._threshold = self._users_threshold and self._users_threshold + self._objects
            gc.set_threshold(self._threshold)


_ALLOWANCE = _Allowance()


def overlook(objects: int, owner: object) -> None:
    """While `owner` lives, that many young objects do not start a collection."""
    if objects > 0:
        _ALLOWANCE.add(objects)
        weakref.finalize(owner, _ALLOWANCE.add, -objects).atexit = False
