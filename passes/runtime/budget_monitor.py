"""Say when a step will go over its budget."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from ..devices.base import Device
from ..introspect.grad_fns import context_of, saved_by
from ..introspect.graph_size import graph_size_of
from ..introspect.tensors import all_storages, shape_of, tensors_of_batch
from ..introspect.user_code import Warner
from ..ir.graph import GraphSize
from ..ir.plan import PlanData
from ..ir.units import format_bytes
from ..torch_compat.autograd import autograd_nodes, next_sequence_number
from ..torch_compat.compiler import count_compiled
from ..torch_compat.modes import Unobserved
from .hooks import Dropped
from .tape import Tape

_TOLERANCE = 1.01
_MOST_PATHS = 4096
_WAY_OUT = "Plan again with the largest, padded batch as sample_input."
_LARGER = "Its batch is larger than the sample."
_OTHER_PATH = "Its batch takes another path or other sizes than the sample."
_COMPILED = "The compiled code saves more. Plan for a lower budget, or leave it uncompiled."
_LATE_FUNCTION = (
    "A function was compiled after the plan was made. The plan cannot reach into it, so the step "
    "may exceed the budget. Compile its module instead, or plan again now."
)


class BudgetMonitor:
    """Reads the finished autograd graph, so it needs no hooks and costs the ops nothing."""

    def __init__(self, plan: PlanData, sizes_vary: bool) -> None:
        self._plan, self._layout, self._sizes_vary = plan, plan.layout, sizes_vary
        self._passed: set[Hashable] = set()
        self._warner = Warner()
        self.way_out: str | None = _WAY_OUT
        """None if the step is known to exceed its budget."""

    def check(
        self,
        model: nn.Module,
        device: Device,
        inputs: Any,
        output: Any,
        first_node: int,
        tape: Tape | None,
        is_compiled: bool,
    ) -> None:
        if self.way_out is None or self._warner.has_warned_of("memory"):
            return
        if tape and tape.fallbacks:
            advice = "so the step may exceed the budget. Plan again with such a batch."
            self._warner.warn("memory", f"{tape.fallbacks[0]}, {advice}")
            return
        with Unobserved():
            shapes = tuple((shape_of(t), t.dtype) for t in tensors_of_batch(inputs))
        # The same shapes through as many ops hold as much as they did before.
        path = shapes, next_sequence_number() - first_node, tape and tape.length
        if path in self._passed and not self._sizes_vary:
            return
        if len(self._passed) < _MOST_PATHS:
            self._passed.add(path)
        elements = sum(math.prod(shape) for shape, _ in shapes)
        with Unobserved():
            outputs = list(tensors_of_batch(output))
            nodes = autograd_nodes(outputs, since=first_node)
            held = _held(model, device, [*outputs, *_saved_tensors(nodes)], tape)
            # A compiled graph is one node, whose size says nothing.
            graph_size = graph_size_of(
                [] if is_compiled else nodes, device.kind.is_host, _saved_shape
            )
        sampled = zip(shapes, self._plan.assumptions.inputs, strict=False)
        if all(f"[{'x'.join(map(str, shape))}]" in said for (shape, _), said in sampled):
            graph_size = graph_size._replace(
                widths=graph_size.widths[:1]
            )  # More ops in a row take no more.
        if not is_compiled and count_compiled(nodes) > self._layout.compiled_calls:
            self._warner.warn("memory", _LATE_FUNCTION)
        elif (peak := self._estimate(elements, held, graph_size)) > self._plan.budget_bytes:
            is_larger = elements > self._layout.input_elements
            cause = f"{_LARGER if is_larger else _OTHER_PATH} {self.way_out}"
            cause = _COMPILED if is_compiled and not is_larger else cause
            if tape and tape.refusal:
                cause = f"{tape.refusal}. Plan again with the settings that training uses."
            self._warner.warn(
                "memory",
                f"This step holds {format_bytes(held)} for backward, where the plan allowed for "
                f"{format_bytes(self._layout.held_bytes)}. It needs about {format_bytes(peak)} in "
                f"all, so it may exceed the budget. {cause}",
            )

    def _estimate(self, elements: int, held: int, graph_size: GraphSize) -> int:
        """All that depends on the batch is taken to grow as the part of it that grew most."""
        layout, peak = self._layout, self._plan.predicted_peak_bytes or self._plan.budget_bytes
        sizes = [(held, layout.held_bytes), *zip(graph_size.widths, layout.widths, strict=False)]
        growth = max(now / then if then else 0 for now, then in sizes)
        growth = min(growth, 1) if growth <= _TOLERANCE else growth
        growth = max(growth, elements / (layout.input_elements or math.inf))
        unfolded = max(0, graph_size.unfolded_bytes - growth * layout.unfolded_bytes) * bool(
            layout.widths
        )
        return int(peak + (growth - 1) * (layout.varying_bytes or peak) + unfolded)


def _saved_shape(saved: Any) -> Any:
    saved = saved[0] if type(saved) is tuple and saved else saved
    return saved.view[0] if isinstance(saved, Dropped) else getattr(saved, "shape", None)


def _held(model: nn.Module, device: Device, tensors: list[Tensor], tape: Tape | None) -> int:
    storages = set(all_storages(tensors))
    if tape:
        storages |= tape.held_storages()
    storages.difference_update(all_storages(model.parameters()))
    return sum(storage.nbytes() for storage in storages if device.holds(storage))


def _saved_tensors(nodes: list[Any]) -> Iterator[Tensor]:
    for node in nodes:
        yield from (t for t in context_of(node).values() if isinstance(t, Tensor))
        for saved in saved_by(node):
            if type(saved) is tuple and saved and isinstance(saved[0], Tensor):
                yield saved[0]
            elif isinstance(saved, Tensor):
                yield saved
