"""What to tell the user of a step that went over its budget."""

from collections.abc import Iterator

from ...introspect.user_code import Warner
from ...ir.graph import GraphSize
from ...ir.units import format_bytes
from .step import StepRecord

_OVER, _PILING = "over", "piling"
_MANY_GRAPHS = 8
_WORTH_A_WORD = 0.02
_FOR_A_FIXED_PLAN = (
    "A plan from optimize is fixed: plan again for such a step, or use planner.within, which "
    "would adapt."
)


def is_worth_watching(warner: Warner, graphs_alive: int) -> bool:
    """Not once it has warned, unless a leak of graphs may have begun."""
    is_leak_possible = graphs_alive and not warner.has_warned_of(_PILING)
    return bool(is_leak_possible) or not warner.has_warned_of(_OVER)


def warn_if_over(warner: Warner, record: StepRecord) -> None:
    graphs = record.resident.graphs
    if record.is_over and not warner.has_warned_of(_OVER):
        warner.warn(_OVER, over_budget(record, _FOR_A_FIXED_PLAN))
        if graphs > 1:
            warner.note(_PILING)
    elif graphs >= _MANY_GRAPHS and warner.has_warned_of(_OVER):
        warner.warn(_PILING, _graphs_pile_up(graphs))


def _graphs_pile_up(graphs: int) -> str:
    return (
        f"The graphs of {graphs} earlier forwards are still alive. If no backward needs them, "
        "keep tensor.detach() or loss.item(), and evaluate under torch.no_grad()."
    )


def over_budget(record: StepRecord, way_out: str) -> str:
    taken, budget = record.peak_bytes, record.budget_bytes
    over = f"This step takes at least {format_bytes(taken)}, "
    over += f"which is {format_bytes(taken - budget)} over its budget of {format_bytes(budget)}."
    return " ".join([over, *_differences(record), way_out])


def _differences(record: StepRecord) -> Iterator[str]:
    plan, resident = record.plan, record.resident
    planned, much = GraphSize(*plan.layout.graph_size), _WORTH_A_WORD * plan.budget_bytes
    if resident.graphs == 1:
        yield (
            "The graph of an earlier forward is still alive. If no backward needs it, delete "
            "that forward's output before the next call, or evaluate under torch.no_grad()."
        )
    elif resident.graphs:
        yield _graphs_pile_up(resident.graphs)
    if record.retains_graph:
        yield "Its backward keeps the graph, as with retain_graph or create_graph."
    if resident.gradients > much and not plan.assumptions.grad_accumulation:
        yield (
            "Gradients are resident during its forward. Call zero_grad() first, or plan with "
            "grad_accumulation=True."
        )
    yield from (f"{departure}." for departure in list(record.departures)[:1])
    if planned.nodes and record.size.nodes and record.size[:2] != planned[:2]:
        yield (
            f"Its forward makes {format_bytes(record.size.total_bytes)} in {record.size.nodes} "
            f"ops, where the planned one makes {format_bytes(planned.total_bytes)} in "
            f"{planned.nodes}."
        )
    others = {"buffers": resident.buffers, "earlier outputs": resident.outputs}
    listed = "".join(f", and {format_bytes(n)} of {kind}" for kind, n in others.items() if n > much)
    yield (
        f"It began with {format_bytes(resident.weights)} of weights, of which "
        f"{format_bytes(resident.trained)} are trained{listed}."
    )
