"""See through DDP, FSDP and `torch.compile`, so that one plan serves with or without them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from .errors import PlannerError
from .torch_private import Slot, compiled_slot, is_a, wrapped_by


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise PlannerError(f"model must be a torch.nn.Module, not {type(model).__name__}.")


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
