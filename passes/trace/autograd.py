"""Follow autograd through a traced step: what it saves, and when its nodes run."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cost_models.call import TensorSpec

from ..introspect.grad_fns import leaf_of
from ..introspect.tensors import is_plain, storages_of
from ..ir.graph import Op, Save, Storage
from ..sandbox.journal import unwatched
from ..sandbox.stand_ins import standing_in_for
from ..step.workload import gradients_restored
from ..torch_compat.autograd import (
    autograd_nodes,
    backward_keeps_graph,
    current_backward,
    sequence_number,
)
from ..torch_compat.compiler import count_compiled, never_a_compiled_frame
from ..torch_compat.modes import Unobserved, without_function_modes
from .executors import NeedsRealData
from .frugal import FrugalExecutor
from .graph_builder import GraphBuilder
from .observer import Observer


class NodeRun(NamedTuple):
    number: int
    """Its sequence number."""
    start: int
    end: int
    backward: int
    """The pass that ran it."""
    kind: str
    """Its class."""
    gradients: tuple[Storage, ...]
    """Those that it was given."""
    makes_a_graph: bool


class BackwardWatch:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._start = observer, 0
        self.leaves: list[Tensor] = []
        """The stand-ins that may get gradients."""
        self.nodes: dict[Any, None] = {}
        self.runs: list[NodeRun] = []
        self.accumulated: dict[int, int] = {}
        """The op index at which each leaf, by its id, got its gradient."""
        self._outliving: list[Tensor | None] = []
        """Gradients of other leaves."""
        self._freed: set[int] = set()

    def has_freed(self, outputs: Iterable[Tensor]) -> bool:
        """Whether a backward pass has let go of any part of their graph."""
        nodes = unwatched()(autograd_nodes)(outputs) if self._freed else ()
        return not self._freed.isdisjoint(map(sequence_number, nodes))

    @contextmanager
    def around(self, roots: list[Tensor]) -> Iterator[None]:
        observer, nodes = self._observer, unwatched()(autograd_nodes)(roots)
        takes_fakes = observer.has_only_dense_tensors and not count_compiled(nodes)
        if isinstance(observer.executor, FrugalExecutor) and not takes_fakes:
            raise NeedsRealData("compiled and sparse kernels take no fakes")
        self.nodes |= dict.fromkeys(nodes)
        ours, foreign, outer = set(map(id, self.leaves)), [], (self._start, observer.between_nodes)
        with ExitStack() as stack:
            for node in nodes:
                leaf = leaf_of(node)
                if leaf is None:
                    stack.enter_context(node.register_prehook(self._before))
                    after = partial(self._after, sequence_number(node), type(node).__name__)
                    stack.enter_context(node.register_hook(after))
                elif id(standing_in_for(leaf)) not in ours:
                    foreign.append(leaf)
            # Reentrant checkpoints and reversible layers reach weights outside the graph.
            leaves = [leaf for leaf in self.leaves if leaf.requires_grad and leaf.is_leaf]
            for leaf in leaves:
                stack.enter_context(leaf.register_post_accumulate_grad_hook(self._accumulated))
            stack.enter_context(gradients_restored(list(filter(self._was_there, foreign))))
            yield
            for leaf in (leaf for leaf in leaves if leaf.grad is not None):
                self.accumulated.setdefault(id(leaf), observer.builder.op_index - 1)
            self._outliving += [leaf.grad for leaf in foreign if self._was_there(leaf)]
        self._start, observer.between_nodes = outer

    def _was_there(self, leaf: Tensor) -> bool:
        """The step may go on to read the gradient of a leaf that it has made."""
        records = map(self._observer.builder.known, storages_of(leaf))
        return not any(record and record.made_by_step for record in records)

    def _before(self, gradients: Any) -> None:
        self._observer.between_nodes, self._start = False, self._observer.builder.op_index

    @unwatched()
    def _after(self, number: int, kind: str, made: Any, given: Any) -> None:
        builder, self._observer.between_nodes = self._observer.builder, True
        with without_function_modes():
            plain = (each for each in given if each is not None and is_plain(each))
            known = tuple(filter(None, (builder.known(each.untyped_storage()) for each in plain)))
        when = self._start, builder.op_index, current_backward()
        self.runs.append(NodeRun(number, *when, kind, known, torch.is_grad_enabled()))
        if not backward_keeps_graph():
            self._freed.add(number)

    def _accumulated(self, leaf: Tensor) -> None:
        self.accumulated[id(leaf)] = self._observer.builder.op_index


def sum_gradients_in_place(observer: Observer) -> None:
    """Autograd adds into the first gradient if nothing else holds it, but never under a mode."""
    for op_index, old in observer.sums:
        if old.freed == op_index + 1 and old.kind == "temporaries":
            old.freed = op_index


_SMALL_BYTES = 4096


def unpack(saved: Any) -> None:
    """The graph's marker for autograd asking for a saved tensor."""


class TracedSaves:
    def __init__(self, observer: Observer) -> None:
        self._observer = observer
        self._keeps_values = False

    @contextmanager
    def with_values(self) -> Iterator[None]:
        """For a region's inputs, since its second run must take the same branches."""
        before, self._keeps_values = self._keeps_values, True
        try:
            yield
        finally:
            self._keeps_values = before

    @never_a_compiled_frame
    def pack_on_host(self, tensor: Tensor) -> Any:
        """As `save_on_cpu` does. It also gets what a derivative in the forward saves."""
        packed = self.pack(tensor)
        if isinstance(packed, Packed) and packed.record.made_by_step:
            packed.record.saves.pop()
            packed.is_on_host = True
        return packed

    @never_a_compiled_frame
    def pack(self, tensor: Tensor) -> Any:
        """Let go of the tensor, so that its storage shows how long Python alone would hold it."""
        observer, builder = self._observer, self._observer.builder
        with unwatched(), without_function_modes():
            if not is_plain(tensor) or tensor.is_meta:
                return tensor.detach()
            record = builder.record_of(tensor)
            observer.legality.saved(tensor)
            save = Save(builder.op_index, builder.phase == "forward", order=observer.save_count)
            observer.save_count += 1
            record.saves.append(save)
            if not record.made_by_step:
                return Packed(builder, record, save, tensor, tensor.detach())
            # Backward may index with integers, or read a scalar.
            needs_values = not tensor.is_floating_point() or tensor.nbytes <= _SMALL_BYTES
            needs_values |= self._keeps_values
            copy = None
            if needs_values and observer.executor.has_values(tensor.data):
                with Unobserved():
                    copy = tensor.data.new_empty(0).set_(tensor.untyped_storage().clone())
            return Packed(builder, record, save, tensor, copy)

    @unwatched()
    def unpack(self, packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        observer, builder = self._observer, packed.builder
        record, save, spec, values = packed.record, packed.save, packed.spec, packed.values
        if not record.made_by_step:
            return values
        if packed.is_on_host:
            (record,) = builder.take("temporaries", [spec.dense_bytes])
        else:
            save.unpacked.append(builder.op_index)
            builder.append(unpack, Op(None, observer.scopes.current), [record])
        with without_function_modes():
            if values is None:
                tensor = observer.executor.blank(spec, packed.offset, packed.device)
            else:
                with Unobserved():
                    tensor = values.clone().as_strided(spec.shape, spec.stride, packed.offset).data
            if packed.is_on_host:
                builder.watch(tensor.untyped_storage(), record, record, "freed")
                return tensor
            # Autograd's copy may outlive the save itself.
            is_retained = builder.phase == "backward" and backward_keeps_graph()
            alias = Save(save.packed, save.in_forward, order=save.order, is_retained=is_retained)
            record.saves.append(alias)
            builder.watch(tensor.untyped_storage(), record, alias, "released")
        return tensor


class Packed:
    def __init__(
        self,
        builder: GraphBuilder,
        record: Storage,
        save: Save,
        tensor: Tensor,
        values: Tensor | None,
    ) -> None:
        self.builder, self.record, self.save, self.values = builder, record, save, values
        self.spec, self.offset = TensorSpec.of(tensor), tensor.storage_offset()
        self.device, self.is_on_host = tensor.device, False

    def __del__(self) -> None:
        if not self.builder.stopped:
            self.save.released = self.builder.op_index
