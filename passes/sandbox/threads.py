"""Tell a step's writes from those of other threads, which must not be undone."""

import gc
import queue
import sys
import threading
import types
from collections import Counter
from collections.abc import Callable, Container, Iterator
from concurrent.futures import ThreadPoolExecutor
from traceback import walk_stack
from typing import Any

import numpy as np
from torch import Tensor

from ..introspect.objects import ATOMS, UNSET, assign, is_framework
from ..introspect.reachable import ANY_KEY, codes_in, names_in
from ..ir import Result
from ..ir.errors import StateLeak
from ..torch_compat.tensors import FakeTensor
from .records import Entries, Items, Record
from .walk import Walk, imported_by

ADDS = {"append", "appendleft", "extend", "extendleft", "insert", "add", "update", "setdefault"}
ADDS |= {"put", "put_nowait"}
CHANGES = ADDS | {"pop", "popleft", "popitem", "remove", "discard", "clear", "get", "get_nowait"}

_MOST_CALLS = 3
_DATA = (Tensor, np.ndarray, int, float, tuple, list, dict)


class OtherThreads(Walk):
    """What the code on their stacks can get at, and the functions that it names."""

    def __init__(self) -> None:
        super().__init__()
        self.stored: set[str] = set()
        """What their own code may assign to."""
        self.read: set[str] = set()
        self._namespaces: dict[int, object] = {}
        self._functions: list[tuple[types.CodeType, dict[str, Any]]] = []
        for frame in _frames_of_others():
            self._functions.append((frame.f_code, frame.f_globals))
            self.add(*list(frame.f_locals.values()) if frame.f_code.co_name != "<module>" else ())
        for _ in range(1 + _MOST_CALLS):
            functions, self._functions = self._functions, []
            for code, namespace in (
                (c, namespace) for outer, namespace in functions for c in codes_in(outer)
            ):
                names = names_in(code)
                self.add_names(*names.used)
                if not is_framework(namespace):
                    self.read |= names.used | set(code.co_freevars)
                    self.stored |= names.stored | ({ANY_KEY} if CHANGES & names.used else set())
                    self.add(
                        *(namespace.get(name) for name in names.globals),
                        *imported_by(code, namespace),
                    )
                    self._namespaces[id(namespace)] = namespace

    def reaches(self, thing: Any) -> bool:
        return id(thing) in self.seen or id(thing) in self._namespaces

    def reached(self, holder: Any, key: Any, thing: Any) -> Any:
        is_a_namespace = type(thing) is types.ModuleType or (
            type(thing) is dict and "__name__" in thing
        )
        if is_a_namespace and not (holder is None or type(holder) is types.CellType):
            return None  # A notebook's own threads hold the user's variables, and leave them alone.
        if type(thing) is types.FunctionType and id(thing) not in self.seen:
            self._functions.append((thing.__code__, thing.__globals__))
        elif type(thing) is queue.SimpleQueue:  # Such as a pool's jobs.
            self._waiting += ((None, None, part) for part in gc.get_referents(thing))
        return thing

    def _is_open(self, owner: Any) -> bool:
        return False

    def _is_followed_unnamed(self, value: Any) -> bool:
        return False

    def _enters_class(self, kind: type) -> bool:
        return True  # They may get at a model through torch's own methods.


def _frames_of_others() -> Iterator[types.FrameType]:
    """Not of one that only waits for ours."""
    for thread, top in sys._current_frames().items():  # noqa: SLF001
        frames = [] if thread == threading.get_ident() else [f for f, _ in walk_stack(top)]
        if not any(frame.f_code is on_a_new_thread.__code__ for frame in frames):
            yield from frames


def on_a_new_thread(work: Callable[[], Result]) -> Result:
    """It starts without the caller's autocast, modes, profiler and cuDNN algorithms."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(work).result()


def undo_call(record: Record, before: Any, after: Any) -> None:
    """Take back what one method call did to a container that other threads change too."""
    thing = record.thing
    if isinstance(record, Entries):
        for key in record.changed_keys(before, after):
            assign(thing, key, before.get(key, UNSET))
        return
    for _, item in _beyond(after, before):
        places = [at for at, other in enumerate(record.read()) if other is item]
        if places and isinstance(thing, set):
            thing.discard(item)
        elif places:
            del thing[places[-1]]
        elif isinstance(item, _DATA):  # Anything else is taken for a line of a log.
            raise shared_write(f"hands a {type(item).__name__} to another thread")
    for at, item in _beyond(before, after):
        if isinstance(thing, set):
            thing.add(item)
        elif len(thing) != getattr(thing, "maxlen", None):
            thing.insert(at, item)


def _beyond(items: list[Any], others: list[Any]) -> list[tuple[int, Any]]:
    extra = Counter(map(id, items)) - Counter(map(id, others))
    found = []
    for at, item in enumerate(items):
        if extra[id(item)] > 0:
            extra[id(item)] -= 1
            found.append((at, item))
    return found


def restore_own(
    record: Record, assigned: Container[object], ours: Container[object], theirs: Container[object]
) -> bool:
    """For what other threads reach too. Returns whether the step had changed it.

    The step assigns the names in `assigned`, and perhaps those in `ours`.
    """
    if not isinstance(record, Entries):
        is_ours = isinstance(record, Items) and ANY_KEY not in theirs
        if is_ours:
            record.restore()
        return is_ours
    now, is_cell = record.read(), type(record.thing) is types.CellType
    is_table = record.owner is None and "__name__" not in now and ANY_KEY not in theirs
    changed, left, contested = record.changed_keys(record.before, now), [], []
    for key in changed:
        name = record.owner if is_cell else key if type(key) in ATOMS else None
        is_ours = name in ours or is_table or type(now.get(key)) is FakeTensor
        if name in assigned and name in theirs:
            contested.append(name)
        if not is_ours or name in theirs:
            left.append(key)
    record.restore(but=left)
    if contested:
        raise shared_write(f"assigns to `{contested[0]}`, and another thread may do so too")
    return len(left) < len(changed)


def shared_write(what: str) -> StateLeak:
    return StateLeak(
        f"The step {what}, which planning cannot take back. Do that in the loop, outside the "
        "planned step, or plan before that thread starts."
    )
