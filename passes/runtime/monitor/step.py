"""One call of a planned model or function, from its start to the optimizer's step."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ...collector import overlook
from ...introspect.grad_fns import leaf_of, leaves_of
from ...introspect.graph_size import counted, most_unfolded, result_bytes
from ...introspect.modules import on_module_calls
from ...introspect.tensors import tensors_of_batch
from ...ir.graph import GraphSize
from ...ir.plan import PlanData
from ...torch_compat.autograd import (
    after_backward,
    autograd_nodes,
    backward_keeps_graph,
    current_backward,
    in_backward,
    next_sequence_number,
    ops_from,
    running_node,
    sequence_number,
)
from ...torch_compat.compiler import count_compiled, never_a_compiled_frame
from ...torch_compat.modes import Unobserved
from ..coverage import IS_COVERED
from ..tape import Tape
from .checked import CheckedSteps, Sizes
from .resident import Resident, gradients_of
from .saves import saved_shape, storages_held_by

if TYPE_CHECKING:
    from . import Monitor

# Resident bytes are compared, and the meter is recounted, in this many parts of the budget.
_PARTS = 1000


@dataclass
class StepRecord:
    """What one call has been seen to do so far."""

    plan: PlanData
    resident: Resident
    budget_bytes: int
    levels: Mapping[str, int] = field(default_factory=dict)
    allowance: int = 0
    """If a module starts by this much above its level, the forward drops all that follows."""
    size: GraphSize = field(default_factory=GraphSize)
    peak_bytes: int = 0
    """It stays 0 if the step is no larger than one that was measured."""
    has_fallen_back: bool = False
    graphs_in_backward: int = 0
    """The calls whose graphs were alive then, with this one."""
    backward_passes: int = 0
    retains_graph: bool = False
    """The loop's backward does. One that the call runs itself is part of the trace."""
    departures: Mapping[str, int] = field(default_factory=dict)
    """Its tape's."""

    @property
    def is_over(self) -> bool:
        return self.peak_bytes > self.budget_bytes

    @property
    def growth(self) -> float:
        """Of its tensors, against the sample's. More of them in a row make none larger."""
        now, then = self.size, GraphSize(*self.plan.layout.graph_size)
        if not (now.nodes and then.total_bytes):
            return 0.0
        return now.total_bytes / then.total_bytes * min(1, then.nodes / now.nodes)


class Graph:
    """Lives as long as one forward's autograd graph, whose last nodes hold it as a hook."""

    def __init__(self, step: Step, sizes: Sizes, first_node: int, is_returned: bool) -> None:
        self.step, self.sizes, self.first_node = step, sizes, first_node
        self.is_returned = is_returned
        """Otherwise its backward is part of the trace."""
        self.held_bytes, self.is_measured, self.backward = 0, False, -1
        self.is_whole = True
        """The backward of a derivative frees most of it, and need not pass its last nodes."""

    @never_a_compiled_frame
    def __call__(self, gradients: Any) -> None:
        if self.backward != (backward := current_backward()):
            self.backward = backward
            with Unobserved():
                self.step.before_backward(self)


class Step:
    """The autograd graph holds it, so it holds no node, and no tensor of that graph."""

    def __init__(
        self,
        monitor: Monitor,
        record: StepRecord,
        input_bytes: int,
        checked: CheckedSteps,
        on_change: Callable[[StepRecord], None] | None,
    ) -> None:
        self._monitor, self._meter = weakref.ref(monitor), monitor.meter
        self.record, self._checked, self._on_change = record, checked, on_change
        self._part = 1 + record.budget_bytes // _PARTS
        *nbytes, _, graphs = record.resident
        self._resident = [-(-n // self._part) for n in (*nbytes, input_bytes)]
        self._kind = graphs, monitor.last_graphs_in_backward
        self._graphs = monitor.graphs
        self.is_measured = False
        self._first_node, self._followed = next_sequence_number(), set[int]()
        self._newest = 0
        """The nodes that backward made before this number are followed already."""
        self._leaves: list[Tensor] = []
        """Those that have got gradients since the last sample."""
        self._tape: Callable[[], Tape | None] = lambda: None
        self._earlier_peak = self._allocators_peak()

    def begin_forward(self) -> None:
        self._first_node = next_sequence_number()

    def guarding(
        self, paths: Mapping[int, str], fall_back: Callable[[], None]
    ) -> AbstractContextManager[Any]:
        """Call `fall_back` once the forward has outgrown its plan, if the allocator can tell."""
        record, meter = self.record, self._meter
        if not (record.levels and meter.reads_the_allocator):
            return nullcontext()

        def check(module: nn.Module, args: Any) -> None:
            level = record.levels.get(paths.get(id(module), ""))
            is_due = torch.is_grad_enabled() and not in_backward()
            if level and is_due and meter.level() > level + record.allowance:
                record.levels, record.has_fallen_back = {}, True
                fall_back()

        return on_module_calls(check, lambda *_: None)

    def end_forward(self, output: Any, inputs: Any, tape: Tape | None, is_returned: bool) -> None:
        record, self._tape = self.record, weakref.ref(tape) if tape else self._tape
        record.departures = tape.departures if tape else {}
        with Unobserved():
            outputs = list(tensors_of_batch(output))
            roots = [tensor.grad_fn for tensor in outputs]
            nodes, edges = ops_from(roots, self._first_node)
            sizes, are_bounds = self._checked.reader.sizes(nodes, edges)
            unfolded = most_unfolded(nodes, self._meter.device.kind.is_host, saved_shape)
            record.size = record.size.plus(sizes, unfolded)
            rest = *self._resident, unfolded, sum(record.departures.values())
            own = Sizes((self._kind, len(sizes)), [*rest, *sizes], are_bounds)
            graph = Graph(self, own, self._first_node, is_returned)
            for place in {place for place in edges[: len(roots)] if place is not None}:
                nodes[place].register_prehook(graph)
            self._graphs.add(graph)
            overlook(len(edges), graph)  # Each may have made a Python object for its end.
            if self._needs_measuring(graph):
                if are_bounds:  # A step is remembered only by its true sizes.
                    graph.sizes = Sizes(own.kind, [*rest, *result_bytes(counted(nodes))])
                self._measure(graph, nodes, tensors_of_batch(inputs), outputs)
                self._add_what_cannot_be_seen(graph)
        self._report()

    def before_backward(self, graph: Graph) -> None:
        record, keeps_graph = self.record, backward_keeps_graph()
        if monitor := self._monitor():
            record.graphs_in_backward = max(record.graphs_in_backward, monitor.graphs_alive())
        if graph.is_returned:
            record.backward_passes += 1
            record.retains_graph |= keeps_graph
        if keeps_graph:
            graph.is_whole = not torch.is_grad_enabled()
            self._newest = next_sequence_number()
            kind = graph.sizes.kind, torch.is_grad_enabled()
            graph.sizes = graph.sizes._replace(kind=kind)
            if not graph.is_measured and self._needs_measuring(graph):
                self._measure(graph, ops_from([running_node()], graph.first_node)[0], (), [])
        else:
            self._graphs.discard(graph)
        measured = (graph.sizes, graph.held_bytes) if graph.is_measured else None
        after_backward(partial(self._after_backward, measured))

    def _after_backward(self, measured: tuple[Sizes, int] | None) -> None:
        if measured and (monitor := self._monitor()):
            with Unobserved():
                self.sample(gradients_of(monitor.tables.parameters()))
            self._checked.add(*measured)
        self._report()

    def before_update(self) -> None:
        """What has run since backward is no part of this step."""
        if not (in_backward() or IS_COVERED.get()):
            self._earlier_peak = self._allocators_peak()

    def after_update(self, tensors: Iterable[Tensor], temporary_bytes: int) -> None:
        if self.is_measured:
            self.sample(tensors, temporary_bytes)
        self._report()

    def _report(self) -> None:
        """If the allocator's own peak has risen in this step, the step has reached it."""
        if (peak := self._allocators_peak()) > self._earlier_peak:
            self.record.peak_bytes = max(self.record.peak_bytes, peak - self._meter.other_bytes)
        if self._on_change:
            self._on_change(self.record)

    def _allocators_peak(self) -> int:
        return self._meter.device.allocated().peak if self._meter.reads_its_peak else 0

    # Measuring

    def _needs_measuring(self, graph: Graph) -> bool:
        meter = self._meter
        if meter.reads_its_peak and (
            self._earlier_peak - meter.other_bytes <= self.record.budget_bytes
        ):
            return False  # If the step goes over, the allocator's peak will show it.
        graph.held_bytes = (held := self._checked.held_by(graph.sizes)) or 0
        return held is None

    def _measure(
        self, graph: Graph, nodes: list[Any], inputs: Iterable[Tensor], outputs: list[Tensor]
    ) -> None:
        meter, graph.is_measured, self.is_measured = self._meter, True, True
        if monitor := self._monitor():
            monitor.note_resident()
        meter.note(inputs)
        before = meter.nbytes
        self._follow(nodes)
        if tape := self._tape():
            tape.on_rebuilt = self.sample
        graph.held_bytes = meter.nbytes - before
        self.sample(outputs)

    def _follow(self, nodes: list[Any]) -> None:
        ops = (node for node in nodes if leaf_of(node) is None)
        new = [node for node in ops if sequence_number(node) not in self._followed]
        self._followed.update(map(sequence_number, new))
        self._meter.note_storages(storages_held_by(new))
        for node in new:
            if not count_compiled([node]):  # A hook would keep it from freeing gradients early.
                leaves = leaves_of(each for each, _ in node.next_functions)
                node.register_hook(partial(self._after_node, leaves))

    @never_a_compiled_frame
    def _after_node(self, leaves: list[Tensor], *gradients: tuple[Tensor | None, ...]) -> None:
        """Its saves, and the gradients on both of its sides, are all still there.

        `leaves` get theirs from it, as new tensors, before the next node runs.
        """
        with Unobserved():
            tensors = [tensor for side in gradients for tensor in side if tensor is not None]
            if torch.is_grad_enabled():  # Backward is making a graph of its own.
                self._follow(autograd_nodes(tensors, self._newest))
                self._newest = next_sequence_number()
            if not self._meter.reads_the_allocator:
                self._meter.note_gradients(tensors)
            self.sample(())
            self._leaves = leaves

    def sample(self, tensors: Iterable[Tensor], extra_bytes: int = 0) -> None:
        record, meter = self.record, self._meter
        if not meter.reads_the_allocator:
            meter.note([*tensors, *gradients_of(self._leaves)])
        self._leaves = []
        level = self._level() + extra_bytes
        goes_over = not record.is_over and level > record.budget_bytes
        if goes_over or level > record.peak_bytes + self._part:
            meter.recount()
            record.peak_bytes = max(record.peak_bytes, self._level() + extra_bytes)

    def _level(self) -> int:
        monitor = None if self._meter.reads_the_allocator else self._monitor()
        return self._meter.level() + (monitor.unmeasured_bytes() if monitor else 0)

    def _add_what_cannot_be_seen(self, graph: Graph) -> None:
        """Temporaries come and go between any two looks. They are the sample's, in proportion."""
        record, layout = self.record, self.record.plan.layout
        planned, growth = GraphSize(*layout.graph_size), record.growth
        in_forward, in_backward = (int(growth * nbytes) for nbytes in layout.transient_bytes)
        unfolded = record.size.unfolded_bytes - int(growth * planned.unfolded_bytes)
        # The loop may let go of earlier outputs and graphs when this one is returned.
        earlier = record.resident.outputs + sum(
            g.held_bytes for g in self._graphs if g is not graph
        )
        extra = max(in_forward + sum(record.departures.values()), in_backward - earlier)
        self.sample((), extra + (max(0, unfolded) if planned.nodes else 0))
