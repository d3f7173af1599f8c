"""The module calls of a trace: when each ran, and what its own autograd graph can make again."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..ir.graph import ModuleCall
from ..torch.autograd import autograd_nodes, next_sequence_number, sequence_number
from ..torch.checkpointing import survives_the_host
from ..torch.compiler import never_a_compiled_frame
from ..torch.modes import without_function_modes
from ..torch.modules import GlobalHooks, module_paths
from ..torch.sandbox.journal import unwatched
from ..torch.saves import call_of, saves_of, with_recipes
from ..torch.tensors import find_tensors
from .autograd import Packed
from .observer import Observer


@contextmanager
def module_calls(model: nn.Module, observer: Observer) -> Iterator[list[ModuleCall]]:
    """Those that autograd records, in the order of their starts."""
    paths, ledger, thread = module_paths(model), observer.ledger, threading.get_ident()
    calls: list[ModuleCall] = []
    running: list[tuple[nn.Module, int, int, int]] = []

    @never_a_compiled_frame
    def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != thread:
            return
        if paths.get(id(module)) and torch.is_grad_enabled():
            with without_function_modes():
                given = [arg for arg in args if isinstance(arg, Tensor)]
                known = survives_the_host(args) and [
                    ledger.known(t.untyped_storage()) for t in given
                ]
            parent, ticks = running[-1][1] if running else -1, range(ledger.tick, ledger.tick)
            running.append((module, len(calls), next_sequence_number(), observer.save_count))
            movable = tuple(filter(None, known or ()))
            calls.append(
                ModuleCall(paths[id(module)], type(module).__name__, ticks, parent, movable)
            )

    @never_a_compiled_frame
    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and running and running[-1][0] is module:
            _, at, first_node, first_save = running.pop()
            calls[at] = calls[at]._replace(
                ticks=range(calls[at].ticks.start, ledger.tick),
                grad_fns=_grad_fns(output, first_node, observer.save_count - first_save),
            )

    with GlobalHooks(enter, leave):
        yield calls


@unwatched()
def _grad_fns(output: Any, first_node: int, saves: int) -> dict[int, str] | None:
    with without_function_modes():
        nodes = autograd_nodes(find_tensors(output), first_node)
    if sum(map(_is_traced, saves_of(nodes))) != saves:
        return None
    named = with_recipes(nodes).items()
    return {sequence_number(node): name for name, node in named if call_of(node, _is_traced)}


def _is_traced(save: Any) -> bool:
    return isinstance(save.data, Packed)
