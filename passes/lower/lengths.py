"""The sizes of a step at any length between those of two traces.

Two values of a polynomial with integer coefficients differ by a multiple of their distance. If that
is a prime, a size that is padded, capped or strided almost never does. Such a size is not shrunk.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from cost_models.devices import DeviceKind

from ..ir.graph import NEVER, GraphSize, Op, Storage, Trace, ops_of
from ..ir.problem import Node
from .fixed import Profiles, freed_without_our_saves
from .problem import Lowered

_LEAST_DISTANCE = 17

Requested = dict[tuple[int, int], tuple[int, int]]
"""By an op index and bytes that are allocated there, those that are requested in both traces."""


def is_a_telling_distance(distance: int) -> bool:
    """Whether traces that are this far apart show which sizes are polynomials."""
    factors = range(2, math.isqrt(max(0, distance)) + 1)
    return distance >= _LEAST_DISTANCE and all(distance % factor for factor in factors)


@dataclass(frozen=True)
class LengthModel:
    length: int
    other_length: int
    """The shorter. Below it nothing is known: the step may pad, or take another path."""
    storages: Requested
    scratch: Requested
    kind: DeviceKind

    def _bytes_at(self, length: int, own: int, other: int) -> int | None:
        """An upper bound, if the bytes in the two traces are those of a polynomial."""
        distance = self.length - self.other_length
        if own <= other or (own - other) % distance or not own % distance:
            return None
        if own * self.other_length**2 == other * self.length**2:
            return -(-own * length**2 // self.length**2)
        # A polynomial that curves upwards lies below the line between two of its points.
        return own - (own - other) * (self.length - length) // distance

    def shortened(self, lowered: Lowered, length: int) -> Lowered:
        """`lowered` is of the first trace, in any variant. What a variant has changed stays."""

        def at(sizes: Requested, op_index: int, nbytes: int) -> int:
            requested = self._bytes_at(length, *sizes.get((op_index, nbytes), (0, 0)))
            return nbytes if requested is None else self.kind.allocated_bytes(requested)

        problem, share = lowered.problem, length / self.length
        nbytes: dict[Storage, int] = {}
        spared = Profiles(problem.op_count)
        for op in ops_of(lowered.trace.graph):
            if scratch := op.node.meta["cost"].scratch_bytes:
                less = scratch - at(self.scratch, op.op_index, scratch)
                spared.hold("temporaries", less, op.op_index, op.op_index + 1)
            for storage in op.makes:
                # What outlives the step is counted twice, and the last step may have been longer.
                if (end := freed_without_our_saves(storage)) < NEVER and not storage.group:
                    nbytes[storage] = at(self.storages, op.op_index, storage.nbytes)
                    spared.hold(storage.kind, storage.nbytes - nbytes[storage], storage.born, end)
        pairs = zip(problem.nodes, lowered.storages, strict=True)
        nodes = tuple(_resized(node, nbytes.get(storage, node.nbytes)) for node, storage in pairs)
        ops = tuple(
            op._replace(
                seconds=share * op.seconds,
                scratch_bytes=at(self.scratch, op.op_index, op.scratch_bytes),
            )
            for op in problem.ops
        )
        less_by_kind = spared.by_kind()
        count, *sizes = lowered.trace.graph_size
        graph_size = GraphSize(count, *(math.ceil(share * size) for size in sizes))
        return replace(
            lowered,
            trace=replace(lowered.trace, graph_size=graph_size),
            problem=problem._replace(nodes=nodes, ops=ops),
            fixed={kind: own - less_by_kind.get(kind, 0) for kind, own in lowered.fixed.items()},
            clock=(share * lowered.clock).astype(np.int64),
        )


def _resized(node: Node, nbytes: int) -> Node:
    if nbytes == node.nbytes:
        return node
    share = nbytes / node.nbytes
    costs = tuple(
        cost._replace(link_seconds=(share * cost.link_seconds[0], share * cost.link_seconds[1]))
        for cost in node.packed_costs
    )
    return node._replace(nbytes=nbytes, packed_costs=costs)


def length_model(
    trace: Trace, length: int, other: Trace, other_length: int, kind: DeviceKind
) -> LengthModel | None:
    """None unless both ran the same ops, at lengths that tell polynomials from other sizes."""
    if not is_a_telling_distance(length - other_length) or trace.compiled_calls:
        return None
    ops, others = ops_of(trace.graph), ops_of(other.graph)
    if list(map(_outline, ops)) != list(map(_outline, others)):
        return None
    storages, scratch = Requested(), Requested()
    for op, twin in zip(ops, others, strict=True):
        own, theirs = (each.node.meta["cost"].scratch_bytes for each in (op, twin))
        scratch[op.op_index, own] = own, theirs
        for storage, other_storage in zip(op.makes, twin.makes, strict=True):
            key = op.op_index, storage.nbytes
            pair = storage.requested_bytes, other_storage.requested_bytes
            is_known = storage.max_bytes is None and storages.get(key, pair) == pair
            storages[key] = pair if is_known else (0, 0)
    return LengthModel(length, other_length, storages, scratch, kind)


def _outline(op: Op) -> tuple[object, ...]:
    return op.call and op.call.name, op.scope, [storage.freed for storage in op.makes]
