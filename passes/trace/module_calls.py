"""The module calls of a trace: when each ran, and what its own autograd graph can make again."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..introspect.grad_fns import by_name, call_of, note, takes_a_note
from ..introspect.modules import on_module_calls
from ..introspect.tensors import find_tensors
from ..ir.graph import GradFn, ModuleCall
from ..sandbox.journal import unwatched
from ..step.checkpointing import survives_the_host
from ..torch_compat.autograd import autograd_nodes, next_sequence_number, saves_of, sequence_number
from ..torch_compat.modes import without_function_modes
from .autograd import Packed
from .observer import Observer


@contextmanager
def module_calls(observer: Observer) -> Iterator[list[ModuleCall]]:
    """Those that autograd records, in the order of their starts."""
    paths, builder = observer.scopes.paths, observer.builder
    calls: list[ModuleCall] = []
    running: list[tuple[nn.Module, int, int, int]] = []

    def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
        if paths.get(id(module)) and torch.is_grad_enabled() and builder.phase == "forward":
            with without_function_modes():
                given = [arg for arg in args if isinstance(arg, Tensor)]
                known = survives_the_host(args) and [
                    builder.known(t.untyped_storage()) for t in given
                ]
            parent, op_indices = (
                running[-1][1] if running else -1,
                range(builder.op_index, builder.op_index),
            )
            running.append((module, len(calls), next_sequence_number(), observer.save_count))
            movable = tuple(filter(None, known or ()))
            calls.append(
                ModuleCall(paths[id(module)], type(module).__name__, op_indices, parent, movable)
            )

    def leave(module: nn.Module, output: Any) -> None:
        if running and running[-1][0] is module:
            _, at, first_node, first_save = running.pop()
            if builder.backward_op > calls[at].op_indices.start:  # It calls backward itself.
                return
            if takes_a_note(module):
                note(module.forward, output, lambda: "what the run will note")
            calls[at] = calls[at]._replace(
                op_indices=range(calls[at].op_indices.start, builder.op_index),
                grad_fns=_grad_fns(output, first_node, observer.save_count - first_save),
            )

    with on_module_calls(enter, leave):
        yield calls


@unwatched()
def _grad_fns(output: Any, first_node: int, saves: int) -> dict[int, GradFn] | None:
    with without_function_modes():
        nodes = autograd_nodes(find_tensors(output), first_node)
    if sum(_traced(save) is not None for save in saves_of(nodes)) != saves:
        return None
    return {
        sequence_number(node): GradFn(name, call_of(node, _traced, first_node) is not None)
        for name, node in by_name(nodes).items()
    }


def _traced(save: Any) -> Packed | None:
    return save.data if isinstance(save.data, Packed) else None
