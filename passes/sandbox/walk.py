"""Follow objects as far as some code can: into containers, and to the attributes that it names."""

import random
import sys
import types
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from ..introspect.objects import (
    ATOMS,
    attributes_of,
    entries_of,
    is_framework,
    is_framework_class,
    items_of,
    parts_of,
)
from ..introspect.reachable import names_in
from .iterators import is_opaque_iterator

# A longer list of strings is text, and no list of names.
_MOST_NAMES = 64
_SMALL = 1000
_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_CODE = (types.FunctionType, types.BuiltinFunctionType, types.ModuleType, type)


def imported_by(code: types.CodeType, namespace: dict[str, Any]) -> list[Any]:
    """The modules in its `import` statements that are loaded already."""
    package, names = namespace.get("__package__"), names_in(code).imports
    forms = (f for n in names for f in (n, n.partition(".")[0], f"{package}.{n}".rstrip(".")))
    return list(map(sys.modules.get, forms))


class Walk:
    """Names may be added at any time. What they lead to is visited then, and not before."""

    def __init__(self) -> None:
        self.names: set[object] = set()
        self.seen: dict[int, Any] = {}
        self._waiting: deque[tuple[Any, Any, Any]] = deque()
        self._unnamed: dict[object, list[tuple[Any, Any, Any]]] = defaultdict(list)

    def reached(self, holder: Any, key: Any, thing: Any) -> Any:
        """Called for each place. It returns what to go on with."""
        return thing

    def visit(self, thing: Any, contents: dict[Any, Any] | list[Any] | None, owner: Any) -> None:
        """Called once for each object. `owner` is the object whose `__dict__` it is, if any."""

    def add(self, *things: Any) -> None:
        self._waiting += ((None, None, thing) for thing in things)
        self._run()

    def add_code(self, code: types.CodeType, namespace: dict[str, Any]) -> None:
        """`namespace` are its globals."""
        names = names_in(code)
        self._name(names.used)
        if not is_framework(namespace):
            self._waiting += (
                (None, None, each) for each in (namespace, *imported_by(code, namespace))
            )
        self._run()

    def add_names(self, *names: object) -> None:
        """An attribute is also found by the name of its class, or by its id."""
        self._name(names)
        self._run()

    def _name(self, names: Iterable[object]) -> None:
        for name in set(names) - self.names:
            self.names.add(name)
            self._waiting += self._unnamed.pop(name, ())

    def _run(self) -> None:
        while self._waiting:
            holder, key, thing = self._waiting.popleft()
            if type(thing) not in ATOMS:
                thing = self.reached(holder, key, thing)
                if type(thing) not in ATOMS and id(thing) not in self.seen:
                    self._enter(thing)

    def _enter(self, thing: Any, owner: Any = None) -> None:
        self.seen[id(thing)], kind = thing, type(thing)
        if issubclass(kind, type) and not self._enters_class(thing):
            return
        entries = entries_of(thing)
        contents = items_of(thing) if entries is None else entries
        self.visit(thing, contents, owner)
        if entries:
            is_container = issubclass(kind, dict) and owner is None and "__name__" not in entries
            is_open = is_container or kind is types.CellType or self._is_open(owner)
            self._follow(thing, entries, is_open, owner is not None and "__name__" not in entries)
        elif contents and not (
            ATOMS.issuperset(map(type, contents)) and len(contents) > _MOST_NAMES
        ):
            self._follow(thing, dict(enumerate(contents)), True)
        if kind in (dict, list, tuple):
            return
        parts = thing.__bases__ if issubclass(kind, type) else (kind, *parts_of(thing))
        self._waiting += ((None, None, part) for part in parts)
        own = attributes_of(thing)
        is_closed = own is None or (issubclass(kind, types.ModuleType) and is_framework(own))
        if not is_closed and id(own) not in self.seen:
            self._enter(own, thing)

    def _is_open(self, owner: Any) -> bool:
        """Whether all of its attributes are followed, named or not."""
        return issubclass(type(owner), nn.Module)

    def _is_followed_unnamed(self, value: Any) -> bool:
        """An attribute's name may be computed, and no method need run for these to change."""
        kind = type(value)
        is_small = kind in (dict, list, deque, set, defaultdict, Counter) and len(value) <= _SMALL
        return is_small or issubclass(kind, _GENERATORS)

    def _enters_class(self, kind: type) -> bool:
        return not is_framework_class(kind)

    def _follow(
        self, holder: Any, entries: Mapping[Any, Any], is_open: bool, is_an_object: bool = False
    ) -> None:
        texts = []
        for key, value in entries.items():
            kind, place = type(value), (holder, key, value)
            if kind is str:
                texts.append(value)  # It may be given to `getattr`.
            elif kind in ATOMS:
                continue
            elif (
                is_open or key in self.names or (is_an_object and self._is_followed_unnamed(value))
            ):
                self._waiting.append(place)
            elif issubclass(kind, _CODE) or is_opaque_iterator(kind):
                self._unnamed[key].append(place)
            else:
                classes = [b.__name__ for b in kind.__mro__ if not is_framework_class(b)]
                if self.names.isdisjoint(classes):
                    for name in (key, id(value), *classes):
                        self._unnamed[name].append(place)
                else:
                    self._waiting.append(place)
        self._name(texts[:_MOST_NAMES])
