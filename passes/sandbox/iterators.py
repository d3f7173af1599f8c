"""Let a traced step take items from an iterator, and leave all of them for the real one."""

import copy
import gc
import itertools
import operator
import sys
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from ..introspect.objects import ATOMS
from ..introspect.user_code import users_line
from ..ir.errors import PlannerError, StateLeak

_MODULES = ("builtins", "itertools", "_collections", "torch.utils.data.dataloader", __name__)
_WAY_OUT = "Take the item in the loop, and pass it to the step."

Take = Callable[[Iterator[Any]], tuple[Any, bool]]
"""Gives the next item, and whether making it changed anything else."""


def is_opaque_iterator(kind: type) -> bool:
    """One whose position is in no attribute that could be put back."""
    return kind.__module__ in _MODULES and issubclass(kind, Iterator)


class ReadAhead:
    """Stands for an iterator. After `rewound`, it gives the items that it was asked for again."""

    def __init__(self, source: Iterator[Any], take: Take) -> None:
        self._original, self._copy = source, _copy_of(source)
        self._take: Take | None = take
        self._taken: deque[Any] = deque()
        self.is_advanced = False

    def rewound(self) -> Iterator[Any]:
        self._take = None
        return self if self._taken else self._original

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._take is None:
            return self._taken.popleft() if self._taken else next(self._original)
        self.is_advanced = True
        if self._copy is not None:
            return next(self._copy)
        if sys.getrefcount(self._original) > 2:
            raise PlannerError(
                f"At {users_line()}, the step takes an item from an iterator that is also held "
                f"elsewhere, where planning would leave that item missing. {_WAY_OUT}"
            )
        item, has_effects = self._take(self._original)
        self._taken.append(item)
        if has_effects:
            raise StateLeak(
                f"At {users_line()}, the step takes an item from an iterator that draws random "
                f"numbers or changes other state, which cannot be taken back. {_WAY_OUT}"
            )
        return item

    def __getattr__(self, name: str) -> Any:
        if name in ("send", "throw", "close") and self._take:
            raise PlannerError(
                f"At {users_line()}, the step calls a generator's {name}(), which planning cannot "
                "take back. Call it in the loop, and pass its result to the step."
            )
        return getattr(object.__getattribute__(self, "_original"), name)


def position_of(iterator: Any, depth: int = 3) -> list[Any]:
    """Something that changes when it advances. It is all that such an iterator shows."""
    if isinstance(iterator, itertools.count):
        return [repr(iterator)]
    parts = [*gc.get_referents(iterator), *getattr(iterator, "__dict__", {}).values()]
    inner = (part for part in parts if depth and is_opaque_iterator(type(part)))
    own = [
        part if type(part) in ATOMS else id(part) for part in parts if type(part) is not FrameType
    ]
    return [operator.length_hint(iterator), *own, *(position_of(p, depth - 1) for p in inner)]


def _copy_of(source: Iterator[Any]) -> Iterator[Any] | None:
    """Other iterators' copies would share their position with the original."""
    if not (type(source).__name__.endswith("iterator") or isinstance(source, itertools.count)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return copy.copy(source) if type(source).__name__ != "callable_iterator" else None
    except TypeError:
        return None
