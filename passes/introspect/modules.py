"""See through DDP, FSDP and `torch.compile`, so that one plan serves with or without them."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from ..ir.errors import PlannerError
from ..ir.names import enclosing
from ..patches import Slot, replaced
from ..torch_compat.compiler import never_a_compiled_frame
from ..torch_compat.modules import (
    GlobalHooks,
    buffers_of,
    compiled_slot,
    is_sharded,
    parameters_of,
    wrapped_by,
)


def check_is_module(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise PlannerError(f"model must be a torch.nn.Module, not {type(model).__name__}.")


def refuse_lazy_modules(model: nn.Module) -> None:
    for path, module in model.named_modules():
        tensors = *parameters_of(module).values(), *buffers_of(module).values()
        if any(map(nn.parameter.is_lazy, tensors)):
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
        for parameter in parameters_of(module).values():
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


def on_module_calls(before: Callable[..., Any], after: Callable[..., Any]) -> GlobalHooks:
    """Forward hooks for every module that this thread calls in eager code."""
    thread = threading.get_ident()

    @never_a_compiled_frame
    def enter(module: nn.Module, args: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            before(module, args)

    @never_a_compiled_frame
    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and threading.get_ident() == thread:
            after(module, output)

    return GlobalHooks(enter, leave)
