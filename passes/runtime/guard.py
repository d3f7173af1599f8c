"""Warn once when a forward leaves more behind than the plan allowed for."""

from __future__ import annotations

import warnings
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from ..errors import PlanWarning
from ..ops import storages_of
from ..torch_private import Unobserved, next_sequence_number, saved_by, sequence_number
from ..units import format_bytes
from ..workload import find_tensors
from .tape import Tape

_TOLERANCE = 1.01
_MOST_PATHS = 4096


class Guard:
    """Reads the finished autograd graph, so it needs no hooks and costs the ops nothing."""

    def __init__(self, held_bytes: int, input_elements: int, sizes_vary: bool) -> None:
        self._held_bytes, self._input_elements = held_bytes, input_elements
        self._sizes_vary = sizes_vary
        self._passed: set[Hashable] = set()
        self._warned = self._compilation_noted = False

    def check(
        self, model: nn.Module, inputs: Any, output: Any, first_node: int, tape: Tape | None
    ) -> None:
        if self._warned:
            return
        with Unobserved():
            shapes = tuple((t.shape, t.dtype) for t in find_tensors(inputs) if not t.is_nested)
        # The same shapes through as many ops hold as much as they did before.
        path = shapes, next_sequence_number() - first_node, tape and tape.length
        if path in self._passed and not self._sizes_vary:
            return
        if len(self._passed) < _MOST_PATHS:
            self._passed.add(path)
        elements = sum(shape.numel() for shape, _ in shapes)
        if (held := _held(model, output, first_node, tape)) > _TOLERANCE * self._held_bytes:
            larger = elements > self._input_elements
            cause = "is larger than" if larger else "takes another path or other sizes than"
            self._warn(
                f"This step holds {format_bytes(held)} for backward, where the plan allowed for "
                f"{format_bytes(self._held_bytes)}, so it may exceed the budget. Its batch {cause} "
                "the sample. Plan again with the largest, padded batch as sample_input."
            )
        elif elements > self._input_elements:
            self._warn(
                "This batch is larger than the plan's sample, so the step may exceed the budget. "
                "Plan again with the largest batch as sample_input."
            )

    def warn_of_bypass(self) -> None:
        if not self._warned:
            self._warn(
                "The model runs inside torch.func, or inside saved-tensor hooks such as "
                "checkpoint or save_on_cpu. These exclude the plan's own hooks, so this forward "
                "is exact but saves no memory through the plan."
            )

    def warn_of_compilation(self) -> None:
        if not self._compilation_noted:
            self._compilation_noted = True
            warnings.warn(
                "A planned model runs eagerly inside torch.compile, so that its plan holds. To "
                "use both, compile its blocks and then plan.",
                PlanWarning,
                stacklevel=2,
            )

    def _warn(self, message: str) -> None:
        self._warned = True
        warnings.warn(message, PlanWarning, stacklevel=_CALLER_OF_THE_MODEL)


# Past `_warn`, `check`, the planned forward, and the two frames of `Module.__call__`.
_CALLER_OF_THE_MODEL = 6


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
