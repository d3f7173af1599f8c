"""Everything mutable that a step's code can get at, and the places in which it is held."""

import dis
import functools
import inspect
import random
import sys
import sysconfig
import types
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from . import C
from .tensors import slots_of

# A model may refer to its trainer, and through that to a whole dataset.
_MAX_DEPTH = 8
_MAX_ITEMS = 100_000
CONTAINERS = (dict, list, set, deque)
_GENERATORS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_CONSTANTS = (types.ModuleType, types.NoneType, int, float, str, tuple, torch.dtype)
_LIBRARIES = sys.stdlib_module_names - {"types", "collections", "argparse"}
# An installed plan's pools must go on matching what is really in use.
_OURS = (
    *(f"{__name__.partition('.')[0]}.{p}" for p in ("runtime", "trace", "torch.devices")),
    "planner.",
)
_INSTALLED = tuple(sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))

# `draws.py` looks after these two.
_GLOBAL_GENERATORS = [draw.__self__ for draw in (random.random, np.random.rand)]  # type: ignore[attr-defined]

UNSET = object()


class Place(NamedTuple):
    """An entry, a slot, a cell, a global or a class attribute."""

    get: Callable[[], Any]
    put: Callable[[Any], object]
    is_assigned: bool = True
    """False for a global that the code only reads."""
    name: object = None


def reachable(root: Any, enters_modules: bool = True) -> Iterator[Any]:
    seen: dict[int, Any] = {}
    waiting = deque([(root, 0)])
    while waiting:
        thing, depth = waiting.popleft()
        if thing is None or isinstance(thing, (str, int, float, Tensor)) or id(thing) in seen:
            continue
        if isinstance(thing, (*CONTAINERS, tuple)) and len(thing) > _MAX_ITEMS:
            continue
        seen[id(thing)] = thing
        yield thing
        depth = 0 if isinstance(thing, nn.Module) else depth
        if depth <= _MAX_DEPTH and (enters_modules or not isinstance(thing, nn.Module)):
            waiting.extend((part, depth + 1) for part in _parts(thing))


def places_in(thing: Any) -> list[Place]:
    if isinstance(thing, (dict, list)):
        keys = range(len(thing)) if isinstance(thing, list) else list(thing)
        return [
            Place(partial(thing.__getitem__, key), partial(thing.__setitem__, key), name=key)
            for key in keys
        ]
    if isinstance(thing, C.ScriptModule):
        own = C._jit_debug_module_iterators(thing)["named_attributes"]
        names = (name for name, value in own if not isinstance(value, C.ScriptModule))
        return [Place(partial(thing.getattr, n), partial(thing.setattr, n)) for n in names]
    if isinstance(thing, types.CellType):
        return [_attribute(thing, "cell_contents")]
    if isinstance(thing, types.FunctionType):
        read, assigned = _globals_of(thing.__code__)
        holder = _Names(thing)
        return [_attribute(holder, name, name in assigned) for name in read | assigned]
    if isinstance(thing, type):
        own = (name for name, value in vars(thing).items() if not hasattr(value, "__get__"))
        return [_attribute(thing, n) for n in own if _is_users(thing) and not n.startswith("__")]
    slots = slots_of(type(thing)) if _is_followed(thing) else ()  # type: ignore[arg-type]
    return [_attribute(thing, slot.__name__) for slot in slots]


class _Names:
    """A function's globals, as attributes."""

    def __init__(self, function: types.FunctionType) -> None:
        self.__dict__ = function.__globals__


def _attribute(holder: Any, name: str, is_assigned: bool = True) -> Place:
    base: Any = type if isinstance(holder, type) else object  # Past a frozen class's own rules.

    def get() -> Any:
        try:
            return base.__getattribute__(holder, name)
        except (AttributeError, ValueError):
            return UNSET

    def put(value: Any) -> None:
        if value is UNSET:
            base.__delattr__(holder, name)
        else:
            base.__setattr__(holder, name, value)

    return Place(get, put, is_assigned, name)


def _parts(thing: Any) -> list[Any]:
    if isinstance(thing, dict):
        return list(thing.values())
    if isinstance(thing, (*CONTAINERS, tuple)):
        return list(thing)
    if isinstance(thing, (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType)):
        owner = thing.__self__
        is_global = any(owner is shared for shared in _GLOBAL_GENERATORS)
        return [] if is_global else [owner, getattr(thing, "__func__", None)]
    if isinstance(thing, partial):
        return [thing.func, thing.args, thing.keywords]
    held = [place.get() for place in places_in(thing)]
    if isinstance(thing, types.FunctionType):
        if thing.__code__.co_filename.startswith(_INSTALLED) or _is_ours(thing):
            held = [value for value in held if isinstance(value, (*CONTAINERS, *_GENERATORS))]
        return [*(thing.__closure__ or ()), *(thing.__defaults__ or ()), vars(thing), *held]
    if isinstance(thing, type):
        return [*vars(thing).values(), *thing.__bases__] if _is_users(thing) else []
    if not _is_followed(thing):
        return held
    forward = (
        inspect.getattr_static(type(thing), "forward") if isinstance(thing, nn.Module) else None
    )
    return [getattr(thing, "__dict__", None), type(thing), forward, *held]


def has_state(function: Any) -> bool:
    """Whether a function of the user's gets at anything mutable, by its closure or its globals."""
    if not isinstance(function, types.FunctionType):
        return False
    if function.__code__.co_filename.startswith(_INSTALLED):
        return False
    places = [*places_in(function), *(p for c in function.__closure__ or () for p in places_in(c))]
    steps = {step.opname for step in dis.get_instructions(function)}
    assigns = "STORE_GLOBAL" in steps or ("STORE_DEREF" in steps and bool(function.__closure__))
    values = (value for place in places if (value := place.get()) is not UNSET)
    return assigns or not all(callable(v) or isinstance(v, _CONSTANTS) for v in values)


def _is_followed(thing: Any) -> bool:
    """Loggers, queues, locks and loaders belong to other threads too."""
    home = str(type(thing).__module__)
    is_shared = home.partition(".")[0] in _LIBRARIES or home.startswith("torch.utils.data")
    return issubclass(type(thing), nn.Module) or not (
        is_shared or home.startswith(_OURS) or isinstance(thing, (Dataset, types.ModuleType))
    )


def _is_ours(thing: Any) -> bool:
    return str(thing.__module__).partition(".")[0] in ("passes", "planner", "cost_models")


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or ""
    is_library = kind.__module__.partition(".")[0] in sys.stdlib_module_names
    return not (is_library or file.startswith(_INSTALLED) or _is_ours(kind))


@functools.lru_cache(maxsize=4096)
def _globals_of(code: types.CodeType) -> tuple[set[str], set[str]]:
    """Those that it reads, and those that it assigns."""
    steps = list(dis.get_instructions(code))
    read, assigned = (
        {step.argval for step in steps if step.opname == name}
        for name in ("LOAD_GLOBAL", "STORE_GLOBAL")
    )
    for inner in (c for c in code.co_consts if isinstance(c, types.CodeType)):
        read |= _globals_of(inner)[0]
        assigned |= _globals_of(inner)[1]
    return read, assigned
