"""What an object held before a step ran, and how to give it that again."""

import array
import functools
import gc
import io
import operator
import os
import pickle
import queue
import random
import types
from collections.abc import Callable, Container
from typing import Any, Protocol

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from ..introspect.objects import ATOMS, UNSET, assign, entries_of, items_of, refill
from ..ir.errors import StateLeak
from ..torch_compat.modes import Unobserved

_LARGEST_COPY = 256 << 20
_FILES = (io.TextIOWrapper, io.BufferedReader, io.FileIO, io.StringIO, io.BytesIO)
_LRU_CACHE = type(functools.cache(int))
# `rng.py` looks after these.
_GLOBAL_GENERATORS = [draw.__self__ for draw in (random.random, np.random.rand)]  # type: ignore[attr-defined]


class Record(Protocol):
    thing: Any
    before: Any

    def read(self) -> Any: ...

    def differs(self, first: Any, second: Any) -> bool: ...

    def restore(self) -> None: ...


def _are_same(first: Any, second: Any) -> bool:
    return first is second or (
        type(first) in ATOMS and type(first) is type(second) and first == second
    )


class Entries:
    """Of a dict, a class, a cell or slots. `owner` is the object whose attributes they are."""

    def __init__(self, thing: Any, before: dict[Any, Any], owner: Any) -> None:
        self.thing, self.before, self.owner = thing, before, owner

    def read(self) -> dict[Any, Any]:
        return entries_of(self.thing) or {}

    def differs(self, first: dict[Any, Any], second: dict[Any, Any]) -> bool:
        if len(first) != len(second):
            return True
        pairs = (first, second), (first.values(), second.values())
        return not all(all(map(operator.is_, *p)) or all(map(_are_same, *p)) for p in pairs)

    def changed_keys(self, first: dict[Any, Any], second: dict[Any, Any]) -> list[Any]:
        keys = {**first, **second}
        return [k for k in keys if not _are_same(first.get(k, UNSET), second.get(k, UNSET))]

    def restore(self, but: Container[Any] = ()) -> None:
        for key in self.changed_keys(self.before, self.read()):
            if key not in but:
                assign(self.thing, key, self.before.get(key, UNSET))
        is_ordered = issubclass(type(self.thing), dict) and "__name__" not in self.before
        if is_ordered and not but and self.differs(self.before, self.read()):
            for key, value in self.before.items():
                assign(self.thing, key, UNSET)
                assign(self.thing, key, value)


class Items:
    """Of a list, a deque or a set."""

    def __init__(self, thing: Any, before: list[Any]) -> None:
        self.thing, self.before = thing, before

    def read(self) -> list[Any]:
        return items_of(self.thing) or []

    def differs(self, first: list[Any], second: list[Any]) -> bool:
        return len(first) != len(second) or not all(map(operator.is_, first, second))

    def restore(self) -> None:
        refill(self.thing, self.before)


class QueuedItems(Items):
    """A `SimpleQueue` shows its items only by giving them up."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing
        self.before = self.read()

    def read(self) -> list[Any]:
        return self._exchange(None)

    def restore(self) -> None:
        self._exchange(self.before)

    def _exchange(self, others: list[Any] | None) -> list[Any]:
        items = [self.thing.get() for _ in range(self.thing.qsize())]
        for item in items if others is None else others:
            self.thing.put(item)
        return items


class CachedResults(Items):
    """The keys of a `functools.lru_cache`. Only the collector is shown its table."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing
        tables = [part for part in gc.get_referents(thing) if type(part) is dict]
        self._table = [table for table in tables if table is not vars(thing)][-1]
        self.before = self.read()

    def read(self) -> list[Any]:
        return list(self._table)

    def results(self) -> list[Any]:
        return [*self._table.values(), *gc.get_referents(self.thing)]

    def restore(self) -> None:
        if not self.before:
            self.thing.cache_clear()
        kept = set(map(id, self.before))
        for key in (key for key in self.read() if id(key) not in kept):
            del self._table[key]  # A bounded cache is prepared to find an entry gone.


class State:
    """Of a generator or a buffer."""

    def __init__(self, thing: Any, read: Callable[[], Any], write: Callable[[Any], object]) -> None:
        self.thing, self.read, self._write, self.before = thing, read, write, read()

    def differs(self, first: Any, second: Any) -> bool:
        return first != second

    def restore(self) -> None:
        self._write(self.before)


class Unrestorable(State):
    """A change shows, but cannot be undone."""

    def __init__(self, thing: Any, read: Callable[[], Any], change: str) -> None:
        super().__init__(thing, read, id)
        self.change = change

    def restore(self, when: str = "") -> None:
        raise StateLeak(
            f"The step {self.change}{when}, which planning cannot take back. Do that in the loop, "
            "outside the planned step."
        )


def record_of(thing: Any, contents: dict[Any, Any] | list[Any] | None, owner: Any) -> Record | None:
    """None if it cannot change."""
    kind = type(thing)
    if isinstance(contents, dict):
        return Entries(thing, contents, owner)
    if contents is not None:
        return None if issubclass(kind, (tuple, frozenset)) else Items(thing, contents)
    if kind is types.FunctionType or any(thing is shared for shared in _GLOBAL_GENERATORS):
        return None
    if kind is _LRU_CACHE:
        return CachedResults(thing)
    if thing is os.environ:
        return State(thing, thing.copy, _set_environment)
    if kind is queue.SimpleQueue:
        return QueuedItems(thing)
    if kind is np.random.SeedSequence:
        return Unrestorable(thing, lambda: thing.n_children_spawned, "spawns from a SeedSequence")
    if issubclass(kind, np.ndarray) and _is_too_large(thing):
        change = f"writes to a NumPy array of shape {thing.shape}, too large to copy"
        return Unrestorable(thing, lambda: xxh3_64_intdigest(_bytes_of(thing)), change)
    accessors = _generator(thing) or _buffer(thing) or _file(thing)
    return State(thing, *accessors) if accessors else None


def _set_environment(before: dict[str, str]) -> None:
    for name in os.environ.keys() - before.keys():
        del os.environ[name]
    os.environ.update(before)


Accessors = tuple[Callable[[], Any], Callable[[Any], object]]


def _generator(thing: Any) -> Accessors | None:
    kind = type(thing)
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return thing.getstate, thing.setstate
    if issubclass(kind, torch.Generator):
        if any(
            thing is shared for shared in (torch.default_generator, *torch.cuda.default_generators)
        ):
            return None
        return _pickled(lambda: _quietly(thing.get_state), lambda s: thing.set_state(_tensor(s)))
    if issubclass(kind, np.random.RandomState):
        return _pickled(lambda: thing.get_state(legacy=False), thing.set_state)
    if issubclass(kind, (np.random.Generator, np.random.BitGenerator)):
        bits = getattr(thing, "bit_generator", thing)
        return _pickled(lambda: bits.state, functools.partial(setattr, bits, "state"))
    return None


def _pickled(read: Callable[[], Any], write: Callable[[Any], object]) -> Accessors:
    return lambda: pickle.dumps(read()), lambda state: write(pickle.loads(state))


def _quietly(get_state: Callable[[], torch.Tensor]) -> bytes:
    with Unobserved():
        return get_state().numpy().tobytes()


def _tensor(state: bytes) -> torch.Tensor:
    with Unobserved():
        return torch.frombuffer(bytearray(state), dtype=torch.uint8)


def _buffer(thing: Any) -> Accessors | None:
    kind = type(thing)
    if issubclass(kind, (bytearray, array.array)):
        return lambda: thing[:], functools.partial(thing.__setitem__, slice(None))
    if not (issubclass(kind, np.ndarray) and _is_in_memory(thing)):
        return None
    plain = np.asarray(thing)
    if plain.dtype.hasobject:
        return lambda: _ById(plain.copy()), lambda state: np.copyto(plain, state.objects)
    return plain.tobytes, lambda state: np.copyto(
        plain, np.ndarray(plain.shape, plain.dtype, state)
    )


def _is_in_memory(array: np.ndarray[Any, Any]) -> bool:
    return array.flags.writeable and not isinstance(array, np.memmap)


def _is_too_large(array: np.ndarray[Any, Any]) -> bool:
    return _is_in_memory(array) and array.nbytes > _LARGEST_COPY and not array.dtype.hasobject


def _bytes_of(array: np.ndarray[Any, Any]) -> memoryview:
    return np.asarray(array).ravel("K").view(np.uint8).data


def _file(thing: Any) -> Accessors | None:
    """Where it is being read. What is written to a file is a log, and stays."""
    if type(thing) not in _FILES or thing.closed or not thing.seekable():
        return None
    is_in_memory = hasattr(thing, "getvalue")
    if thing.writable() and not is_in_memory:
        return None

    def position() -> tuple[int, int] | None:
        try:
            return thing.tell(), is_in_memory and len(thing.getvalue())
        except (OSError, ValueError):  # A text file does not tell while it is iterated over.
            return None

    def seek(before: tuple[int, int] | None) -> None:
        if before and not thing.closed and before[1] == (position() or before)[1]:
            thing.seek(before[0])

    return position, seek


class _ById:
    def __init__(self, objects: np.ndarray[Any, Any]) -> None:
        self.objects = objects

    def __ne__(self, other: Any) -> bool:
        return self.objects.tobytes() != other.objects.tobytes()
