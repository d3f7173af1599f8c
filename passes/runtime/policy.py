"""A plan, arranged for the recorder to look up."""

from collections.abc import Iterable, Mapping

from ..ir.actions import RECOMPUTE, Choice
from ..ir.names import enclosing, module_of, split_name
from ..ir.plan import Decision, Layout, PlanData
from .interceptor import Slicing

ResultChoices = Mapping[int, Choice]


class Policy:
    def __init__(self, plan: PlanData) -> None:
        self.layout = layout = plan.layout
        self.choices: dict[str, dict[str, dict[int, Choice]]] = {}
        """By scope and op. An op that was traced and needs nothing done has an empty entry."""
        self.slicings: dict[str, Slicing] = {}
        for scope, op, _ in map(split_name, layout.unneeded):
            self.choices.setdefault(scope, {})[op] = {}
        busy = set()
        for decision in plan.activations:
            if decision.node not in layout.losses:
                scope, op, position = split_name(decision.node)
                results = self.choices.setdefault(scope, {}).setdefault(op, {})
                if decision.action != "keep":
                    results[position] = decision.choice
                    busy.add(scope)
            elif decision.action == "checkpoint":
                self.slicings[decision.node] = Slicing(
                    decision.slice_rows, *layout.losses[decision.node]
                )
        self.deferred = {node for loss, node in layout.upcasts.items() if loss in self.slicings}
        busy.update(split_name(node)[0] for node in self.deferred)  # Their ops must be counted.
        self.keeps_all = not (busy or self.slicings)
        # A parent's own ops stay watched too: an untraced branch there may belong to a busy block.
        parents = {outer for scope in busy for outer in enclosing(module_of(scope))}
        busy.update(layout.writers)
        self.idle = {s for s in self.choices if s not in busy and module_of(s) not in parents}
        """Traced scopes that need no recording: only hooks, while a dropped tensor is about."""
        self.quiet = _quiet_modules(layout, [*self.choices, *_in_regions(plan)], busy)
        """Blocks that are idle throughout, whose modules need not be followed."""
        self.from_graph = _from_graph(plan)
        """By module call, the results to drop once it has returned, by their `grad_fn`."""
        self.unhooked, self.intercepted = set(layout.unhooked), set(layout.intercepted)
        self.writers = set(layout.writers)
        self.fetch_order = {node: rank for rank, node in enumerate(layout.fetch_order)}
        recomputed = [decision for decision in plan.activations if decision.action == "checkpoint"]
        self.recomputes = len(recomputed) > len(self.slicings)


def _from_graph(plan: PlanData) -> dict[str, dict[str, Decision]]:
    """An edited plan may drop a result that has no `grad_fn`. Its module then stays on the tape."""
    calls: dict[str, dict[str, Decision]] = {path: {} for path in plan.layout.roomy}
    on_tape = set()
    for decision in (each for each in plan.activations if each.action != "keep"):
        scope = split_name(decision.node)[0]
        path = module_of(scope)
        for outer in (each for each in (path, *enclosing(path)) if each in calls):
            if decision.grad_fn and decision.choice.action is RECOMPUTE:
                calls.setdefault(outer + scope[len(path) :], {})[decision.grad_fn] = decision
            else:
                on_tape.add(outer)
    return {call: drops for call, drops in calls.items() if module_of(call) not in on_tape}


def _in_regions(plan: PlanData) -> list[str]:
    regions = plan.regions.keys()
    return [path for path in plan.layout.modules if regions and regions & {path, *enclosing(path)}]


def _quiet_modules(layout: Layout, traced: Iterable[str], busy: set[str]) -> frozenset[str]:
    """Parameters that the trace did not reach mean a branch to watch for."""
    ran = set(map(module_of, traced))
    unreached = {path for path, kind in layout.modules.items() if " " in kind and path not in ran}
    watched = (*busy, *layout.intercepted, *layout.unhooked, layout.drain_at or "")
    loud = {*map(module_of, watched), *unreached}
    loud |= {outer for path in loud for outer in enclosing(path)}
    blocks = {outer for path in ran for outer in enclosing(path)} - loud
    return frozenset(path for path in layout.modules if blocks & {path, *enclosing(path)})
