"""Lift each forward of a step out as a problem of its own. They share only the timeline."""

from collections.abc import Iterator
from dataclasses import replace

from ..ir.graph import ops_of
from ..ir.problem import Problem
from .problem import Lowered


def by_forward(lowered: Lowered) -> Iterator[tuple[Lowered, list[int]]]:
    """Each comes with the whole problem's number for each of its nodes."""
    trace, whole = lowered.trace, lowered.problem
    if len(trace.forwards) == 1:
        yield lowered, list(range(len(whole.nodes)))
        return
    ops, node_of = ops_of(trace.graph), {s: number for number, s in enumerate(lowered.storages)}
    starts = [forward.op_indices.start for forward in trace.forwards[1:]]
    for forward, following in zip(trace.forwards, [*starts, whole.op_count], strict=True):
        own = forward.op_indices
        touched = {s for op in ops[own.start : own.stop] for s in (*op.reads, *op.makes)}
        nodes = sorted(node_of[storage] for storage in touched if storage in node_of)
        problem = _part(whole, nodes, own)
        end = max([following, *(t for node in problem.nodes for t in node.releases)])
        yield (
            replace(
                lowered,
                trace=replace(trace, forwards=[forward]),
                problem=problem._replace(op_count=end),
                storages=[lowered.storages[number] for number in nodes],
                why_kept=[lowered.why_kept[number] for number in nodes],
            ),
            nodes,
        )


def _part(whole: Problem, nodes: list[int], op_indices: range) -> Problem:
    node_at = {number: at for at, number in enumerate(nodes)}
    values = [number for number, value in enumerate(whole.values) if value.node in node_at]
    ops = [number for number, op in enumerate(whole.ops) if op.op_index in op_indices]
    value_at, op_at = ({number: at for at, number in enumerate(own)} for own in (values, ops))
    return whole._replace(
        nodes=tuple(whole.nodes[number].renumbered(value_at) for number in nodes),
        values=tuple(
            value._replace(node=node_at[value.node], op=op_at.get(value.op, -1))
            for value in map(whole.values.__getitem__, values)
        ),
        ops=tuple(whole.ops[number].renumbered(value_at) for number in ops),
    )
