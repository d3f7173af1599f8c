"""Mark what outlives a traced step: weights, gradients and outputs."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from ..introspect.reachable import reachable
from ..introspect.tensors import find_tensors, is_plain, tensors_in, tensors_of_batch
from ..ir.names import node_name, numbered
from ..ir.states import GRADIENTS, OUTPUT, WEIGHTS
from ..sandbox.stand_ins import StandIns
from ..step.workload import Workload
from .ledger import Ledger


def note_gradients(
    ledger: Ledger,
    accumulated: Mapping[int, int],
    leaves: list[Tensor],
    accumulates: bool,
    lasting: set[int],
    blocks: Mapping[Any, str],
) -> None:
    """`accumulated` has the tick at which each leaf, by its id, got its gradient."""
    for leaf in leaves:
        gradient = leaf.grad if leaf.is_leaf else None
        is_state = leaf in blocks and gradient is not None and is_plain(gradient)
        state = node_name(blocks[leaf], GRADIENTS) if is_state else ""
        for record in ledger.records_of(find_tensors(gradient)):
            record.kind, done = "gradients", accumulated.get(id(leaf))
            if done is not None and (accumulates or id(leaf) in lasting):
                # It is added to a gradient that has been there since the last micro-batch.
                ledger.hold("gradients", [record.nbytes])[0].state = state
                record.kind, record.freed = "temporaries", done + 1
            elif done is not None:
                record.state, record.settled = state, done + 1


def note_states(ledger: Ledger, blocks: Mapping[Any, str], output: Any) -> None:
    for parameter in filter(is_plain, blocks):
        record = ledger.record_of(parameter)
        record.state = record.state or node_name(blocks[parameter], WEIGHTS)
    for count, tensor in enumerate(find_tensors(output), 1):
        if is_plain(tensor) and tensor.grad_fn:
            record = ledger.record_of(tensor)
            if record.made_by_step and record.name and not record.no_recompute:
                record.state = record.state or node_name("", numbered(OUTPUT, count, "#"))


def note_cached(ledger: Ledger, results: list[Any]) -> None:
    """What a memoised function made is there from the start of later steps, and made only once."""
    for tensor in filter(is_plain, tensors_in(results)):
        if (record := ledger.known(tensor.untyped_storage())) and record.made_by_step:
            record.kind, record.born = "buffers", 0


def lasting_inputs(workload: Workload, stand_ins: StandIns) -> set[int]:
    """The ids of the stand-ins for those that the model or the loss also holds.

    Nothing clears their gradients.
    """
    inputs = {id(t) for t in tensors_of_batch((workload.args, workload.kwargs)) if t.requires_grad}
    held = reachable((workload.model, workload.loss_fn)) if inputs else ()
    return {id(stand_ins.of(thing)) for _, thing in held if id(thing) in inputs}
