"""Mark what outlives a traced step: gradients, cached results, new weights, a retained graph."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..introspect.reachable import reachable
from ..introspect.tensors import find_tensors, is_plain, tensors_in, tensors_of_batch
from ..ir.graph import Storage, readers_of, storages_in
from ..sandbox.stand_ins import StandIns
from ..step.workload import Workload
from ..torch_compat.tensors import has_aliases
from .graph_builder import GraphBuilder


class Gradient(NamedTuple):
    """A dense one that outlives the step."""

    leaf: Tensor
    storage: Storage
    settled: int
    """The op index from which backward no longer writes to it."""


def note_gradients(
    builder: GraphBuilder,
    accumulated: Mapping[int, int],
    leaves: list[Tensor],
    accumulates: bool,
    lasting: set[int],
) -> list[Gradient]:
    """`accumulated` has the op index at which each leaf, by its id, got its gradient."""
    found = []
    for leaf in leaves:
        gradient, done = leaf.grad if leaf.is_leaf else None, accumulated.get(id(leaf))
        for record in builder.records_of(find_tensors(gradient)):
            record.kind = "gradients"
            if done is None:
                continue
            own = Gradient(leaf, record, done + 1)
            if accumulates or id(leaf) in lasting:
                # It is added to a gradient that has been there since the last micro-batch.
                own = Gradient(leaf, builder.hold("gradients", [record.nbytes])[0], 0)
                record.kind, record.freed = "temporaries", done + 1
            found += [own] if gradient is not None and is_plain(gradient) else []
    return found


def note_cached(builder: GraphBuilder, results: list[Any]) -> None:
    """What a memoised function made is there from the start of later steps, and made only once."""
    for tensor in filter(is_plain, tensors_in(results)):
        if (record := builder.known(tensor.untyped_storage())) and record.made_by_step:
            record.kind, record.born = "buffers", 0


def lasting_inputs(workload: Workload, stand_ins: StandIns) -> set[int]:
    """The ids of the stand-ins for those that the model or the loss also holds.

    Nothing clears their gradients.
    """
    inputs = {id(t) for t in tensors_of_batch((workload.args, workload.kwargs)) if t.requires_grad}
    held = reachable((workload.model, workload.loss_fn)) if inputs else ()
    return {id(stand_ins.of(thing)) for _, thing in held if id(thing) in inputs}


def note_rebound_weights(
    builder: GraphBuilder, originals: Mapping[Any, nn.Parameter], first: Mapping[Any, Storage]
) -> None:
    """A weight that was given other `data`, as by `module.to`, has let go of its `first`."""
    for stand_in, old in first.items():
        if old.rebound is not None and (new := builder.record_of(stand_in)) is not old:
            if new.made_by_step:
                new.kind = "parameters"
            if not has_aliases(originals[stand_in].untyped_storage()):
                old.freed = max([old.rebound, *(op.op_index + 1 for op in readers_of(old))])


def note_retained(builder: GraphBuilder) -> None:
    """A graph that backward has kept, and that is still alive, lasts through the update."""
    for storage in storages_in(builder.graph):
        if any(save.is_retained for save in storage.saves):
            for save in storage.saves:
                save.released = min(save.released, builder.op_index + 1)
