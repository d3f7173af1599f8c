"""Warn once when a forward leaves more behind than the plan allowed for."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from ..ops import storages_of
from ..torch_private import Unobserved, next_sequence_number, saved_by, sequence_number
from ..units import format_bytes
from ..workload import find_tensors
from .tape import Tape
from .warner import Warner

_TOLERANCE = 1.01
_MOST_PATHS = 4096
_WAY_OUT = "Plan again with the largest, padded batch as sample_input."
_LARGER = f"Its batch is larger than the sample. {_WAY_OUT}"
_OTHER_PATH = f"Its batch takes another path or other sizes than the sample. {_WAY_OUT}"
_COMPILED = "The compiled code saves more. Plan for a lower budget, or leave it uncompiled."


class Guard:
    """Reads the finished autograd graph, so it needs no hooks and costs the ops nothing."""

    def __init__(self, held_bytes: int, input_elements: int, sizes_vary: bool) -> None:
        self._held_bytes, self._input_elements = held_bytes, input_elements
        self._sizes_vary = sizes_vary
        self._passed: set[Hashable] = set()
        self._warner = Warner()

    def check(
        self,
        model: nn.Module,
        inputs: Any,
        output: Any,
        first_node: int,
        tape: Tape | None,
        is_compiled: bool,
    ) -> None:
        if self._warner.has_warned_of("memory"):
            return
        with Unobserved():
            shapes = tuple((t.shape, t.dtype) for t in find_tensors(inputs) if not t.is_nested)
        # The same shapes through as many ops hold as much as they did before.
        path = shapes, next_sequence_number() - first_node, tape and tape.length
        if path in self._passed and not self._sizes_vary:
            return
        if len(self._passed) < _MOST_PATHS:
            self._passed.add(path)
        is_larger = sum(shape.numel() for shape, _ in shapes) > self._input_elements
        if (held := _held(model, output, first_node, tape)) > _TOLERANCE * self._held_bytes:
            cause = _LARGER if is_larger else _COMPILED if is_compiled else _OTHER_PATH
            self._warner.warn(
                "memory",
                f"This step holds {format_bytes(held)} for backward, where the plan allowed for "
                f"{format_bytes(self._held_bytes)}, so it may exceed the budget. {cause}",
            )
        elif is_larger:
            self._warner.warn("memory", f"The step may exceed the budget. {_LARGER}")


def _held(model: nn.Module, output: Any, first_node: int, tape: Tape | None) -> int:
    with Unobserved():
        outputs = list(find_tensors(output))
        tensors = (*outputs, *_saved_tensors(outputs, first_node))
        storages = {storage for tensor in tensors for storage in storages_of(tensor)}
        if tape:
            storages |= tape.held_storages()
        storages.difference_update(s for p in model.parameters() for s in storages_of(p))
    return sum(storage.nbytes() for storage in storages)


def _saved_tensors(outputs: list[Tensor], first_node: int) -> Iterator[Tensor]:
    waiting: list[Any] = [tensor.grad_fn for tensor in outputs]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node in seen or sequence_number(node) < first_node:
            continue
        seen.add(node)
        waiting += [parent for parent, _ in node.next_functions]
        for saved in saved_by(node):
            if type(saved) is tuple and saved and isinstance(saved[0], Tensor):
                yield saved[0]
            elif isinstance(saved, Tensor):
                yield saved
