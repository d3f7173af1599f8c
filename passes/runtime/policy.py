"""A plan, arranged for the recorder to look up."""

from collections.abc import Container, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from ..introspect.grad_fns import names_a_mask
from ..ir.actions import KEEP, Choice
from ..ir.names import enclosing, is_passive, module_of, split_name
from ..ir.plan import Decision, Layout, PlanData
from ..ir.registry import Registry
from ..ir.transforms import Installed

ResultChoices = Mapping[int, Choice]


class Duties(NamedTuple):
    """What the recorder does while a scope's own code runs."""

    records: bool
    choices: Mapping[str, ResultChoices] | None
    """By op. None if its ops are not named."""
    may_hook: bool
    intercepts: bool
    is_watched: bool
    skipped: Container[str]


class Policy:
    def __init__(self, plan: PlanData, registry: Registry, installed: Sequence[Installed]) -> None:
        self.layout = layout = plan.layout
        self.choices: dict[str, dict[str, dict[int, Choice]]] = {}
        """By scope and op. An op that was traced and needs nothing done has an empty entry."""
        for scope, op, _ in map(split_name, layout.unneeded):
            self.choices.setdefault(scope, {})[op] = {}
        busy: set[str] = set()
        dropped = {}
        for decision, choice in registry.choices_in(plan).items():
            scope, op, position = split_name(decision.node)
            results = self.choices.setdefault(scope, {}).setdefault(op, {})
            if choice.action is not KEEP:
                results[position] = dropped[decision] = choice
                busy.add(scope)
        self.actions = list(dict.fromkeys(choice.action for choice in dropped.values()))
        self.keeps_all = not (busy or any(each.needs_recorder for each in installed))
        self.watched = {scope for action in self.actions for scope in action.scopes(plan)}
        """Module calls whose start the packers are told of."""
        self.recompute: ResultChoices = {
            0: Choice(next(a for a in registry.actions if a.only_replays))
        }
        self.unseen = self.recompute if any(action.replays for action in self.actions) else None
        """An op that the trace did not see is replayed, so that another branch holds little."""
        word = self.recompute[0].action.word
        self.unreplayable = {
            split_name(d.node)[:2] for d in plan.decisions if d.only and word not in d.only
        }
        # A parent's own ops stay watched too: an untraced branch there may belong to a busy block.
        parents = {outer for scope in busy for outer in enclosing(module_of(scope))}
        busy.update(layout.writers)
        self.idle = {s for s in self.choices if s not in busy and module_of(s) not in parents}
        """Traced scopes that need no recording: only hooks, while a dropped tensor is about."""
        wrapped = {path for each in installed for path in each.wrapped}
        inside = [p for p in layout.modules if wrapped and wrapped & {p, *enclosing(p)}]
        self.intercepted = set(layout.intercepted).union(*(e.intercepted for e in installed))
        loud = busy | self.watched | self.intercepted
        self.quiet = _quiet_modules(layout, [*self.choices, *inside], loud)
        """Blocks that are idle throughout, whose modules need not be followed."""
        self.from_graph = _from_graph(layout, dropped, self.choices)
        """By module and call, the results to drop once it has returned, by their `grad_fn`."""
        runs = () if plan.predicted_peak_bytes is None else layout.drop_together
        self.next_calls = dict(pair for run in runs for pair in pairwise(run))
        """For each call that leaves its drops to the next. An edited plan may lack the room."""
        self.routes: dict[str, dict[Any, Any]] = {}
        """By module call, where those were in its earlier graphs."""
        self.unhooked, self.writers = set(layout.unhooked), set(layout.writers)
        self.duties: tuple[dict[str, Duties], ...] = ({}, {})
        """By scope, for a forward that is on the traced path and for one that has left it."""

    def duties_in(self, scope: str, has_strayed: bool) -> Duties:
        path = module_of(scope)
        is_quiet = path in self.quiet and not has_strayed
        is_idle = is_quiet or (scope in self.idle and not has_strayed)
        choices = None if is_idle else self.choices.get(scope, {})
        if is_passive(scope):
            is_idle, choices = not (has_strayed or scope in self.writers), None
        self.duties[has_strayed][scope] = duties = Duties(
            records=not is_idle,
            choices=choices,
            may_hook=path not in self.unhooked,
            intercepts=path in self.intercepted,
            is_watched=scope in self.watched,
            skipped=self.quiet if is_quiet else (),
        )
        return duties


class Drop(NamedTuple):
    name: str
    choice: Choice
    nbytes: int
    """On the sample."""


Drops = dict[str, Drop]
"""By the `grad_fn` whose result it is."""


def _from_graph(
    layout: Layout, dropped: Mapping[Decision, Choice], traced: Iterable[str]
) -> dict[str, dict[str, Drops]]:
    """All traced calls of a module go one way, since only a followed one counts its parts' calls.

    An edited plan may drop a result that has no `grad_fn`. Its module then stays on the tape.
    """
    modules: dict[str, dict[str, Drops]] = {path: {path: {}} for path in layout.drop_on_return}

    def calls_around(scope: str) -> list[tuple[str, str]]:
        path = module_of(scope)
        return [(p, p + scope[len(path) :]) for p in (path, *enclosing(path)) if p in modules]

    on_tape, busy = set(), set()
    for decision, choice in dropped.items():
        name = decision.grad_fn
        for outer, call in calls_around(split_name(decision.node)[0]):
            if choice.action.replays and name and names_a_mask(name) == choice.action.packs:
                drop = Drop(decision.node, choice, decision.size_bytes)
                modules[outer].setdefault(call, {})[name] = drop
                busy.add(outer)
            else:
                on_tape.add(outer)
    for outer, call in (pair for scope in traced for pair in calls_around(scope)):
        if outer in busy:
            modules[outer].setdefault(call, {})
    return {path: calls for path, calls in modules.items() if path not in on_tape}


def _quiet_modules(layout: Layout, traced: Iterable[str], busy: set[str]) -> frozenset[str]:
    """Parameters that the trace did not reach mean a branch to watch for."""
    ran = set(map(module_of, traced))
    unreached = {path for path, kind in layout.modules.items() if " " in kind and path not in ran}
    watched = (*busy, *layout.unhooked, "")
    loud = {*map(module_of, watched), *unreached}
    loud |= {outer for path in loud for outer in enclosing(path)}
    blocks = {outer for path in ran for outer in enclosing(path)} - loud
    return frozenset(path for path in layout.modules if blocks & {path, *enclosing(path)})
