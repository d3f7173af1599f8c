"""Actions that the user has fixed, by patterns over module paths and node names."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

from ..ir.actions import WORDS, Action
from ..ir.errors import PlannerError
from ..ir.graph import Trace, storages_in
from ..ir.names import module_of, split_name
from ..ir.states import OUTPUT, state_kind
from .problem import Lowered


def resolve_pins(
    pins: Mapping[str, str], trace: Trace, allowed: Collection[Action], states: Collection[str]
) -> dict[str, str]:
    """The action for each matching node. A module covers its children, and later patterns win."""
    if not isinstance(pins, Mapping):
        raise PlannerError(f"pin must map patterns to actions, not {pins!r}.")
    names = [s.name for s in storages_in(trace.graph) if s.made_by_step and s.name]
    names += [site.name for site in trace.losses if site.in_forward]
    names += states
    modules = {name: module_of(split_name(name)[0]) for name in names} if pins else {}
    actions: dict[str, str] = {}
    for given, wanted in pins.items():
        pattern, action = str(given), str(wanted).strip().lower()
        if action not in WORDS:
            raise PlannerError(f"Cannot pin {pattern!r} to {wanted!r}. Use {', '.join(WORDS)}.")
        is_allowed = action == "keep" or any(each.word == action for each in allowed)
        if not (is_allowed or (action == "offload" and states)):
            way_out = (
                "allow it, and give offload_dir on a CPU" if action == "offload" else "allow it"
            )
            raise PlannerError(f"{pattern!r} is pinned to {action}, which is forbidden: {way_out}.")
        matching = [
            name
            for name, module in modules.items()
            if fnmatchcase(name, pattern) or fnmatchcase(f"{module}.", f"{pattern}.*")
        ]
        if not matching:
            nearest = difflib.get_close_matches(pattern, sorted(set(modules.values())), n=1)
            guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise PlannerError(f"The pin {pattern!r} matches nothing that the step runs.{guess}")
        for name in matching:
            kind = state_kind(name)
            # An output leaves only where a pattern names nodes.
            is_meant = kind != OUTPUT or action == "keep" or ":" in pattern
            if is_meant and (action != "checkpoint" if kind else is_allowed):
                actions[name] = action
    return actions


def with_pins(lowered: Lowered, actions: Mapping[str, str]) -> Lowered:
    """A node that may not take its pinned action, or that nothing saves, is left to the solver."""
    nodes = list(lowered.problem.nodes)
    for number, (node, storage) in enumerate(zip(nodes, lowered.storages, strict=True)):
        word = actions.get(storage.name)
        if word and (node.releases or word == "keep"):
            pinned = tuple(action for action in node.allowed if action.word == word)
            nodes[number] = node._replace(allowed=pinned or node.allowed)
    return replace(lowered, problem=lowered.problem._replace(nodes=tuple(nodes)))
