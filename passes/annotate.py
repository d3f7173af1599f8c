"""Write a cost into each op of the graph, and size its storages as the allocator will."""

import functools

from torch import fx

from cost_models import CostModel
from cost_models.call import Call
from cost_models.devices import DeviceKind
from cost_models.flops import flops

from .devices.cpu_shortcuts import replayed_as
from .ir.graph import Cost, op_nodes, storages_in


def annotate(graph: fx.Graph, model: CostModel, kind: DeviceKind) -> None:
    @functools.cache
    def price(call: Call) -> tuple[Cost, tuple[int, ...]]:
        cheaper, held = replayed_as(call) if kind.is_host else (call, 0)
        scratch, sizes = model.footprint(call)
        cost = Cost(0, flops(call), model.seconds(call), scratch, model.seconds(cheaper), held)
        return cost, sizes

    for node in op_nodes(graph):
        op = node.meta["op"]
        cost, sizes = price(op.call) if op.call else (Cost(), ())
        # Results can be larger than fake tensors say.
        unexplained = max(0, sum(sizes) - sum(storage.nbytes for storage in op.makes))
        if len(sizes) == len(op.makes):
            for storage, nbytes in zip(op.makes, sizes, strict=True):
                storage.nbytes, unexplained = max(storage.nbytes, nbytes), 0
        made = sum(kind.allocated_bytes(storage.nbytes) for storage in op.makes)
        scratch = max(cost.scratch_bytes + unexplained, op.scratch_bytes) + op.rng_bytes
        node.meta["cost"] = cost._replace(bytes=made, scratch_bytes=scratch)
    for storage in storages_in(graph):
        storage.requested_bytes = storage.nbytes
        storage.nbytes = kind.allocated_bytes(storage.nbytes)
