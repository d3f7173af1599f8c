"""Read and write what any Python object holds, without running code of its class.

So looking never imports, loads or computes anything, however lazy the object is.
"""

import contextvars
import functools
import os
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from ..ir import Result
from ..torch_compat.tensors import script_attributes
from .tensors import slots_of
from .user_code import OUR_FOLDERS

UNSET: Any = object()
ATOMS = frozenset({types.NoneType, bool, int, float, complex, str, bytes, torch.dtype})
SEQUENCES = (list, deque, set, tuple, frozenset)

_FOLDERS = {
    "torch": os.path.dirname(torch.__file__),
    "numpy": os.path.dirname(np.__file__),
    "triton": "",
    **OUR_FOLDERS,
    **dict.fromkeys(sys.stdlib_module_names, os.path.dirname(os.__file__)),
}
# Their objects belong to the process: locks, files, loggers, pools, and an installed plan's own.
_PLUMBING = (
    *("_thread.", "threading.", "logging.", "concurrent.", "asyncio.", "multiprocessing."),
    *("socket.", "selectors.", "subprocess.", "importlib.", "_frozen_importlib"),
    *("triton.", "torch._dynamo.", "torch._inductor.", "torch._ops.", "torch._subclasses."),
    "torch._functorch._aot_autograd.",
    *("torch.utils.data.dataloader.", "torch.utils.tensorboard."),
    *(f"{name}." for name in OUR_FOLDERS),
)


def _per_class(function: Callable[[type], Result]) -> Callable[[type], Result]:
    """A cache that keeps no class alive, since a local one may hold a model."""
    known: dict[int, Result] = {}

    def cached(kind: type) -> Result:
        if id(kind) not in known:
            known[id(kind)] = function(kind)
            weakref.finalize(kind, known.pop, id(kind)).atexit = False
        return known[id(kind)]

    return cached


def is_framework(namespace: Mapping[str, Any]) -> bool:
    """Whether these are the globals of Python, torch, NumPy, Triton or this project."""
    name, file = namespace.get("__name__"), namespace.get("__file__")
    if isinstance(name, str) and name.startswith("torch._inductor."):  # Also what it generates.
        return True
    folder = _FOLDERS.get(name.partition(".")[0]) if isinstance(name, str) else None
    return folder is not None and (not isinstance(file, str) or file.startswith(folder))


@_per_class
def is_framework_class(kind: type) -> bool:
    namespace = sys.modules.get(str(vars(kind).get("__module__", "builtins")))
    return is_framework(attributes_of(namespace) or {})


@_per_class
def is_plumbing(kind: type) -> bool:
    namespaces = (f"{base.__module__}." for base in kind.__mro__ if is_framework_class(base))
    is_state = issubclass(kind, torch.nn.Module) or "_local" in (b.__name__ for b in kind.__mro__)
    return not is_state and any(namespace.startswith(_PLUMBING) for namespace in namespaces)


def attributes_of(thing: Any) -> dict[str, Any] | None:
    """Its `__dict__` itself."""
    try:
        own = _getattribute(type(thing))(thing, "__dict__")
    except (AttributeError, TypeError):
        return None
    return own if type(own) is dict else None


@_per_class
def _getattribute(kind: type) -> Callable[[Any, str], Any]:
    """A thread-local object has a `__dict__` for each thread, which only its base class finds."""
    base: Any = next((b for b in kind.__mro__ if b.__module__ == "_thread"), object)
    return base.__getattribute__


def entries_of(thing: Any) -> dict[Any, Any] | None:
    """A copy of what a dict, a class, a cell or an object's slots hold by key."""
    kind = type(thing)
    if kind is dict:
        return thing.copy()
    if issubclass(kind, dict):
        return dict(_base_of(thing).items(thing)) if dict.__len__(thing) else {}
    if issubclass(kind, type):
        return dict(vars(thing))
    if kind is contextvars.ContextVar:
        return {"value": thing.get(UNSET)}
    if kind is torch.ScriptModule:
        return script_attributes(thing)
    if not (slots := _slots(kind)):
        return None
    found = {}
    for name, slot in slots.items():
        with suppress(AttributeError, ValueError):
            found[name] = slot.__get__(thing)
    return found


def value_at(thing: Any, key: Any) -> Any:
    """In `entries_of(thing)`, or in a sequence."""
    if issubclass(type(thing), dict):
        return dict.get(thing, key, UNSET)
    if issubclass(type(thing), (list, tuple)):
        is_there = key < _base_of(thing).__len__(thing)
        return _base_of(thing).__getitem__(thing, key) if is_there else UNSET
    return contents_of(thing).get(key, UNSET)


def contents_of(thing: Any) -> dict[Any, Any]:
    """Its entries, or else its items by position."""
    return entries_of(thing) or dict(enumerate(items_of(thing) or ()))


def assign(thing: Any, key: Any, value: Any) -> None:
    """To `entries_of(thing)`, or to a list. `UNSET` deletes."""
    kind = type(thing)
    if issubclass(kind, (dict, list)):
        if value is UNSET:
            _base_of(thing).pop(thing, key, None)
        else:
            _base_of(thing).__setitem__(thing, key, value)
    elif issubclass(kind, type):
        type.__delattr__(thing, key) if value is UNSET else type.__setattr__(thing, key, value)
    elif kind is contextvars.ContextVar:
        thing.set(None if value is UNSET else value)
    elif kind is torch.ScriptModule:
        thing.setattr(key, value)
    else:
        slot = _slots(kind)[key]
        slot.__delete__(thing) if value is UNSET else slot.__set__(thing, value)


def items_of(thing: Any) -> list[Any] | None:
    is_sequence = issubclass(type(thing), SEQUENCES)
    return list(_base_of(thing).__iter__(thing)) if is_sequence else None


def refill(thing: Any, items: Iterable[Any]) -> None:
    """A list, a deque or a set."""
    base = _base_of(thing)
    base.clear(thing)
    (base.update if base is set else base.extend)(thing, items)


def parts_of(thing: Any) -> list[Any]:
    """What a callable holds for good."""
    kind = type(thing)
    if kind is types.FunctionType:
        return [*(thing.__closure__ or ()), thing.__defaults__, thing.__kwdefaults__]
    if kind in (types.MethodType, types.BuiltinMethodType, types.MethodWrapperType):
        return [thing.__self__, getattr(thing, "__func__", None)]
    if kind in (staticmethod, classmethod):
        return [thing.__func__]
    if kind is property:
        return [thing.fget, thing.fset]
    return [thing.func, thing.args, thing.keywords] if issubclass(kind, functools.partial) else []


def _base_of(thing: Any) -> Any:
    kind = type(thing)
    return next(base for base in (OrderedDict, dict, *SEQUENCES) if issubclass(kind, base))


@_per_class
def _slots(kind: type) -> dict[str, Any]:
    if kind is types.CellType:
        return {"cell_contents": vars(kind)["cell_contents"]}
    return {slot.__name__: slot for slot in slots_of(kind)}
