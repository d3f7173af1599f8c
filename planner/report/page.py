"""One offline HTML page that explains a plan."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import jinja2

from passes.ir.graph import ops_of, storages_in
from passes.ir.plan import PlanData
from passes.ir.units import format_bytes
from passes.lower.fixed import freed_without_our_saves
from passes.simulate import Solution

from ..files.folding import fold
from . import charts
from .charts import Point
from .summary import headline

_LARGEST = 12


def render(plan: PlanData, solution: Solution, baseline: Solution, curve: Sequence[Point]) -> str:
    scale = plan.budget_bytes, int(1.08 * baseline.peak), baseline.lowered.trace.backward_start
    entries = ((d.node, [d.action, format_bytes(d.size_bytes), d.reason]) for d in plan.decisions)
    source = Path(__file__).with_suffix(".html").read_text(encoding="utf-8")
    return jinja2.Template(source, autoescape=True, trim_blocks=True).render(
        vars(charts),
        model=plan.layout.modules[""].partition(" ")[0],
        budget=format_bytes(plan.budget_bytes),
        facts=headline(plan),
        memory={
            f"{name}: {format_bytes(each.peak)}": charts.memory_chart(each.by_kind(), *scale)
            for name, each in (("Without a plan", baseline), ("With this plan", solution))
        },
        largest=list(_largest(solution)),
        cost=charts.cost_chart(curve, Point(solution.peak, solution.overhead)),
        decisions={
            block: [[node, *row] for node, row in nodes.items()]
            for block, nodes in fold(entries).items()
        },
    )


def _largest(solution: Solution) -> Iterator[list[str]]:
    lowered, op_index = solution.lowered, int(solution.profile.argmax())
    ops, storages = ops_of(lowered.trace.graph), storages_in(lowered.trace.graph)
    lifetimes = [
        s for s in solution.outcome.lifetimes if s.node >= 0 and s.start <= op_index < s.end
    ]
    there = [(lifetime.nbytes, lowered.storages[lifetime.node]) for lifetime in lifetimes]
    offloaded = {lowered.lasting.names[n] for n in solution.moved} if lowered.lasting else set()
    storages = [
        s for s in storages if s.group not in offloaded or (s.made_by_step and s.born == op_index)
    ]
    there += [(s.nbytes, s) for s in storages if s.born <= op_index < freed_without_our_saves(s)]
    for nbytes, storage in sorted(there, key=lambda pair: -pair[0])[:_LARGEST]:
        op = ops[storage.born] if storage.made_by_step else None
        unnamed = f"{op.call.name}, outside the forward" if op and op.call else "a constant"
        yield [format_bytes(nbytes), storage.kind, storage.name or unnamed, op.line if op else ""]
