"""A module's tables and hooks, and the wrappers of DDP and `torch.compile`."""

import itertools
import operator
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..patches import Slot, attribute_set
from . import PLANNING, Private, needs
from .compiler import check_compiler_is_supported, starts_in_torchs_own_layers

_HOOKS: Any = torch.nn.modules.module


class GlobalHooks:
    """`after` runs on errors too."""

    _active: ClassVar[list["GlobalHooks"]] = []

    def __init__(self, before: Callable[..., Any], after: Callable[..., Any]) -> None:
        self._before, self._after = before, after

    def __enter__(self) -> None:
        with needs(PLANNING):
            claim = _HOOKS._global_forward_hooks_always_called.setdefault
        self._key = next(key for key in itertools.count(-1, -1) if claim(key, self) is self)
        self._thread = threading.get_ident()
        self._active.append(self)
        self.restore()

    def __exit__(self, *exception: object) -> None:
        self.lift()
        self._active.remove(self)
        del _HOOKS._global_forward_hooks_always_called[self._key]

    @classmethod
    def _own(cls) -> list["GlobalHooks"]:
        """Those that this thread has on now."""
        own = (each for each in list(cls._active) if each._thread == threading.get_ident())
        return [each for each in own if each._key in _HOOKS._global_forward_hooks]

    @classmethod
    @contextmanager
    def lifted(cls) -> Iterator[None]:
        for each in (own := cls._own()):
            each.lift()
        try:
            yield
        finally:
            for each in own:
                each.restore()

    @classmethod
    def around(
        cls, module: nn.Module, call: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        """Run them as if `call` were the module's forward."""
        own, output = cls._own(), None
        for each in own:
            each._before(module, args)
        try:
            return (output := call(*args, **kwargs))
        finally:
            for each in own:
                each._after(module, args, output)

    def lift(self) -> None:
        _HOOKS._global_forward_pre_hooks.pop(self._key, None)
        _HOOKS._global_forward_hooks.pop(self._key, None)

    def restore(self) -> None:
        _HOOKS._global_forward_hooks[self._key] = self._after
        _HOOKS._global_forward_pre_hooks[self._key] = self._before


@contextmanager
def no_warning_of_our_hooks() -> Iterator[None]:
    """A compiled module warns of global hooks, which would run twice. Ours allow for that."""

    def has_others() -> bool:
        with GlobalHooks.lifted():
            return not all(isinstance(hook, GlobalHooks) for hook in global_module_hooks())

    with attribute_set(_HOOKS, "_has_any_global_hook", has_others):
        yield


def global_module_hooks() -> list[Any]:
    tables = (table for name, table in vars(_HOOKS).items() if name.startswith("_global_"))
    return [hook for table in tables if isinstance(table, dict) for hook in table.values()]


def call_slot(module: nn.Module) -> Slot:
    """A place for a function around the module's calls, which copies and pickles leave out."""
    return Slot(vars(module), "_compiled_call_impl", module._call_impl)


def forward_slot(module: nn.Module) -> Slot:
    """A place for a function around its `forward`, inside its hooks."""
    return Slot(vars(module), "forward", module.forward)


def is_a(module: nn.Module, class_name: str) -> bool:
    """By name, since importing the compiler or FSDP takes seconds."""
    return any(base.__name__ == class_name for base in type(module).__mro__)


def is_sharded(module: nn.Module) -> bool:
    return is_a(module, "FSDPModule")


def children_of(module: nn.Module) -> dict[str, Any]:
    return module._modules


def parameters_of(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def buffers_of(module: nn.Module) -> dict[str, Any]:
    return module._buffers


def forward_hooks_of(module: nn.Module) -> tuple[Any, ...]:
    return *module._forward_pre_hooks.values(), *module._forward_hooks.values()


def wrapped_by(module: nn.Module) -> nn.Module | None:
    if isinstance(module, DistributedDataParallel):
        return module.module
    return module._modules["_orig_mod"] if is_a(module, "OptimizedModule") else None


def compiled_slot(module: nn.Module) -> tuple[Slot, Callable[..., Any]] | None:
    """Where a module that was compiled keeps its compiled call, and the same call uncompiled."""
    if is_a(module, "OptimizedModule"):
        check_compiler_is_supported()
        return Slot(vars(module), "forward", module.forward), module._modules["_orig_mod"]  # type: ignore[return-value]
    call = module._compiled_call_impl
    if call is None or _stays_eager(module):
        return None
    check_compiler_is_supported()
    return Slot(vars(module), "_compiled_call_impl", call), module._call_impl


def _stays_eager(module: nn.Module) -> bool:
    if starts_in_torchs_own_layers():
        return False
    return all(type(m).__module__.startswith("torch.nn.") for m in module.modules())


def is_compiled_in_place(module: nn.Module) -> bool:
    return module._compiled_call_impl is not None


compiled_in_place: Callable[[nn.Module], Any] = operator.attrgetter("_compiled_call_impl")


active_ddp: Callable[[], DistributedDataParallel | None] = Private(
    "torch.nn.parallel:DistributedDataParallel"
)._get_active_ddp_module


@needs("DDP")
def ddp_slots(ddp: DistributedDataParallel) -> tuple[Slot, Slot]:
    """What it runs before its module, and after."""
    before, after = (
        Slot(vars(ddp), key, getattr(ddp, key)) for key in ("_pre_forward", "_post_forward")
    )
    return before, after
