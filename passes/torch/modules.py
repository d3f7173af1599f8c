"""See through DDP, FSDP and `torch.compile`, so that one plan serves with or without them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..ir.errors import PlannerError
from ..ir.names import enclosing

_HOOKS: Any = torch.nn.modules.module


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise PlannerError(f"model must be a torch.nn.Module, not {type(model).__name__}.")


def refuse_lazy_modules(model: nn.Module) -> None:
    for path, module in model.named_modules():
        if any(
            map(nn.parameter.is_lazy, (*module._parameters.values(), *module._buffers.values()))
        ):
            raise PlannerError(
                f"{path or 'The model'} is a {type(module).__name__} whose lazy parameters have no "
                "size yet. Run one small batch through the model first."
            )


def unwrapped(module: nn.Module) -> nn.Module:
    inner = wrapped_by(module)
    return module if inner is None else unwrapped(inner)


def named_modules(model: nn.Module) -> dict[str, nn.Module]:
    """As torch names them, except that a wrapper takes no place in a path."""
    found: dict[int, tuple[str, nn.Module]] = {}
    waiting = [("", model)]
    while waiting:
        path, module = waiting.pop()
        if id(module := unwrapped(module)) not in found:
            found[id(module)] = path, module
            children = reversed(list(module.named_children()))
            waiting += [(f"{path}.{name}" if path else name, child) for name, child in children]
    return dict(found.values())


def module_paths(model: nn.Module) -> dict[int, str]:
    return {id(module): path for path, module in named_modules(model).items()}


def buffer_bytes(model: nn.Module) -> int:
    return sum(buffer.numel() * buffer.element_size() for buffer in model.buffers())


def present_modes(model: nn.Module) -> Callable[[], AbstractContextManager[None]]:
    """A way to go back, for a while, to the autocast and the training modes that hold now."""
    kinds = [kind for kind in ("cpu", "cuda") if kind == "cpu" or torch.cuda.is_initialized()]
    casts = [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds]
    modes = [(Slot(vars(m), "training", m.training), m.training) for m in model.modules()]  # type: ignore[arg-type]

    @contextmanager
    def again() -> Iterator[None]:
        with ExitStack() as stack, replaced(modes):  # type: ignore[arg-type]
            for cast in casts:
                stack.enter_context(torch.autocast(*cast))
            yield

    return again


def describe_precision(model: nn.Module) -> str:
    dtypes = sorted({str(p.dtype).removeprefix("torch.") for p in model.parameters()})
    return f"{' and '.join(dtypes) or 'no'} weights"


def blocks_of(model: nn.Module) -> dict[str, list[nn.Parameter]]:
    """Parameters by the block that they travel with: the outermost numbered module that holds at
    most a quarter of them, or else their own. A shared one goes with its first holder.
    """
    seen: set[int] = set()
    own: dict[str, list[nn.Parameter]] = {}
    sizes: Counter[str] = Counter()
    for path, module in named_modules(model).items():
        for parameter in module._parameters.values():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                own.setdefault(path, []).append(parameter)
    for path, parameters in own.items():
        sizes.update(dict.fromkeys({path, *enclosing(path)}, sum(p.numel() for p in parameters)))
    blocks: dict[str, list[nn.Parameter]] = {}
    for path, parameters in own.items():
        numbered = (p for p in [*enclosing(path)][::-1] if p.rpartition(".")[2].isdecimal())
        block = next((outer for outer in numbered if 4 * sizes[outer] <= sizes[""]), path)
        blocks.setdefault(block, []).extend(parameters)
    return blocks


def describe_modules(model: nn.Module) -> dict[str, str]:
    def describe(module: nn.Module) -> str:
        name = type(module).__name__
        shapes = ("x".join(map(str, p.shape)) or "1" for p in module.parameters(recurse=False))
        return " ".join([name.removeprefix("FSDP") if is_sharded(module) else name, *shapes])

    return {path: describe(module) for path, module in named_modules(model).items()}


def compiled_modules(model: nn.Module) -> list[tuple[str, Slot, Callable[..., Any]]]:
    """The path of each, the slot of its compiled call, and the same call uncompiled."""
    found = [(module, slots) for module in model.modules() if (slots := compiled_slot(module))]
    paths = module_paths(model) if found else {}
    return [(paths[id(unwrapped(module))], *slots) for module, slots in found]


def is_sharded(module: nn.Module) -> bool:
    return is_a(module, "FSDPModule")


@contextmanager
def replaced(changes: Iterable[tuple[Slot, Callable[..., Any]]]) -> Iterator[None]:
    """Put other functions in a wrapper's slots for a while."""
    before = []
    try:
        for (holder, key, _), function in changes:
            before.append((holder, key, holder.get(key)))
            holder[key] = function
        yield
    finally:
        for holder, key, function in reversed(before):
            if function is None:
                del holder[key]
            else:
                holder[key] = function


class GlobalHooks:
    """`after` runs on errors too. Keys are reused, since new ones make the compiler start over."""

    def __init__(self, before: Callable[..., Any], after: Callable[..., Any]) -> None:
        self._before, self._after = before, after

    def __enter__(self) -> None:
        claim = _HOOKS._global_forward_hooks_always_called.setdefault
        self._key = next(key for key in itertools.count(-1, -1) if claim(key, self) is self)
        self.restore()

    def __exit__(self, *exception: object) -> None:
        self.lift()
        del _HOOKS._global_forward_hooks_always_called[self._key]

    def lift(self) -> None:
        _HOOKS._global_forward_pre_hooks.pop(self._key, None)
        _HOOKS._global_forward_hooks.pop(self._key, None)

    def restore(self) -> None:
        _HOOKS._global_forward_hooks[self._key] = self._after
        _HOOKS._global_forward_pre_hooks[self._key] = self._before


def global_module_hooks() -> list[Any]:
    tables = (table for name, table in vars(_HOOKS).items() if name.startswith("_global_"))
    return [hook for table in tables if isinstance(table, dict) for hook in table.values()]


def call_slot(module: nn.Module) -> Slot:
    """A place for a function around the module's calls, which copies and pickles leave out."""
    return Slot(vars(module), "_compiled_call_impl", module._call_impl)


class Slot(NamedTuple):
    """Where a wrapper keeps a function that it calls during the forward."""

    holder: dict[Any, Any]
    key: Any
    function: Callable[..., Any]


def is_a(module: nn.Module, class_name: str) -> bool:
    """By name, since importing the compiler or FSDP takes seconds."""
    return class_name in _class_names(type(module))  # type: ignore[arg-type]


@functools.lru_cache(maxsize=1024)
def _class_names(kind: type) -> frozenset[str]:
    return frozenset(base.__name__ for base in kind.__mro__)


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
        return Slot(vars(module), "forward", module.forward), module._modules["_orig_mod"]  # type: ignore[return-value]
    call = module._compiled_call_impl
    if call is None or _stays_eager(module):
        return None
    return Slot(vars(module), "_compiled_call_impl", call), module._call_impl


def _stays_eager(module: nn.Module) -> bool:
    """Before 2.14, compiling in place finds no frame to start from in torch's own layers."""
    if hasattr(torch._dynamo.eval_frame.OptimizedModule, "_should_wrap_module_call_impl"):
        return False
    return all(type(m).__module__.startswith("torch.nn.") for m in module.modules())


compiled_in_place: Callable[[nn.Module], Any] = operator.attrgetter("_compiled_call_impl")
