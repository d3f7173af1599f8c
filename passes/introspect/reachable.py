"""What a callable holds, found without running it."""

import dis
import functools
import itertools
import types
from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils.data import Dataset

from .objects import (
    ATOMS,
    UNSET,
    attributes_of,
    contents_of,
    is_framework,
    is_plumbing,
    parts_of,
    value_at,
)

# A model may refer to its trainer, and through that to a whole dataset.
_MAX_DEPTH = 8
_MAX_ITEMS = 100_000
_NOT_ENTERED = (Tensor, Dataset, type, types.ModuleType)
ANY_KEY = "[]"
_AFTER_A_KEY = ("STORE_SUBSCR", "COPY")  # As in `table["key"] = 1` and `table["key"] += 1`.
_STORES = {f"{verb}_{kind}" for verb in ("STORE", "DELETE") for kind in ("ATTR", "GLOBAL", "DEREF")}


class Place(NamedTuple):
    holder: Any
    key: Any
    name: object
    """As the user's code calls it."""

    def get(self) -> Any:
        return value_at(self.holder, self.key)


class Names(NamedTuple):
    """Those in a function's own code."""

    used: frozenset[str]
    """Of globals, attributes and imports, and each string that could be one."""
    stored: frozenset[str]
    """Those that it may assign to, and `ANY_KEY` if it computes some."""
    assigned: frozenset[str]
    """Those among them that it spells out."""
    globals: frozenset[str]
    imports: frozenset[str]


@functools.lru_cache(maxsize=1 << 14)
def names_in(code: types.CodeType) -> Names:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    targets = frozenset(step.argval for step in steps if step.opname in _STORES)
    pairs = itertools.pairwise(steps)
    keys = {a.argval for a, b in pairs if a.opname == "LOAD_CONST" and b.opname in _AFTER_A_KEY}
    keys = {key for key in keys if isinstance(key, str)}
    stored = assigned = targets - (set(code.co_cellvars) - set(code.co_names)) | keys
    texts = {c for c in code.co_consts if isinstance(c, str) and c.isidentifier()}
    if "setattr" in code.co_names or any(step.opname == "STORE_SUBSCR" for step in steps):
        stored |= {*texts, ANY_KEY}
    loaded, imports = (
        frozenset(step.argval for step in steps if step.opname in kinds)
        for kinds in (("LOAD_GLOBAL", "STORE_GLOBAL", "LOAD_NAME"), ("IMPORT_NAME",))
    )
    used = frozenset({code.co_name, *code.co_names, *texts})
    return Names(used, stored, assigned, loaded, imports)


def codes_in(code: types.CodeType) -> list[types.CodeType]:
    """It, and its comprehensions and inner functions."""
    inner = (each for each in code.co_consts if isinstance(each, types.CodeType))
    return [code, *(own for each in inner for own in codes_in(each))]


def reachable(root: Any, enters_modules: bool = True) -> Iterator[tuple[Place, Any]]:
    """Each place, with what is in it. Only functions of one file are followed through globals."""
    seen: dict[int, Any] = {}
    waiting = deque([([root], 0)])
    while waiting:
        thing, depth = waiting.popleft()
        if id(thing) in seen:
            continue
        seen[id(thing)] = thing
        for place, value in _places_in(thing):
            if (kind := type(value)) in ATOMS:
                continue
            yield place, value
            if issubclass(kind, nn.Module):
                waiting += [(value, 0)] * enters_modules
            elif depth <= _MAX_DEPTH and not (issubclass(kind, _NOT_ENTERED) or is_plumbing(kind)):
                waiting.append((value, depth + 1))


def _places_in(thing: Any) -> Iterator[tuple[Place, Any]]:
    kind, parts = type(thing), parts_of(thing)
    if kind is types.FunctionType:
        yield from _variables_of(thing)
        parts = parts[-2:]
    for at, part in enumerate(parts):
        yield Place(parts, at, "self" if kind is types.MethodType else None), part
    for holder in (thing, attributes_of(thing)):
        if len(held := contents_of(holder)) <= _MAX_ITEMS:
            yield from ((Place(holder, key, key), value) for key, value in held.items())


def _variables_of(function: types.FunctionType) -> Iterator[tuple[Place, Any]]:
    namespace, code = function.__globals__, function.__code__
    names = (
        () if is_framework(namespace) else {n for c in codes_in(code) for n in names_in(c).globals}
    )
    for name in sorted(name for name in names if name in namespace):
        value = namespace[name]
        if type(value) is not types.FunctionType or value.__globals__ is namespace:
            yield Place(namespace, name, name), value
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        place = Place(cell, "cell_contents", name)
        yield place, place.get()


def has_state(function: Any) -> bool:
    """Whether a function assigns outside itself, or names anything mutable."""
    if not isinstance(function, types.FunctionType):
        return False
    constants = (*ATOMS, tuple, frozenset, types.ModuleType)
    values = (value for _, value in _variables_of(function) if value is not UNSET)
    is_constant = all(callable(value) or isinstance(value, constants) for value in values)
    return bool(names_in(function.__code__).assigned) or not is_constant
