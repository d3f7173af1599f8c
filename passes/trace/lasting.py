"""Mark what outlives a traced step: gradients, cached results and inputs that the model holds."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from ..introspect.reachable import reachable
from ..introspect.tensors import find_tensors, is_plain, tensors_in, tensors_of_batch
from ..ir.graph import Storage
from ..sandbox.stand_ins import StandIns
from ..step.workload import Workload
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
