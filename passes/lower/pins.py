"""Actions that the user has fixed, by patterns over module paths and node names."""

import difflib
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from ..introspect.user_code import warn
from ..ir.actions import KEEP
from ..ir.errors import PlannerError
from ..ir.graph import storages_in
from ..ir.names import module_in
from ..ir.transforms import Pinnable
from .problem import Lowered

if TYPE_CHECKING:
    from . import SearchSpace


class Inherited(dict[str, str]):
    """The pins of an earlier plan. What they name may have gone into a compiled graph since."""


def resolve_pins(pins: Mapping[str, str], space: "SearchSpace") -> dict[str, str]:
    """The action for each matching node. A module covers its children, and later patterns win."""
    if not isinstance(pins, Mapping):
        raise PlannerError(f"pin must map patterns to actions, not {pins!r}.")
    if not pins:
        return {}
    registry, words = space.registry, space.allowed_words
    made = (s.name for s in storages_in(space.trace.graph) if s.made_by_step and s.name)
    nodes = [Pinnable(name, words) for name in made]
    nodes += [node for transform in registry.transforms for node in transform.pinnable(space)]
    modules = [module_in(node.name) for node in nodes]
    actions: dict[str, str] = {}
    for given, wanted in pins.items():
        pattern, word = str(given), str(wanted).strip().lower()
        if word not in registry.words:
            raise PlannerError(
                f"Cannot pin {pattern!r} to {wanted!r}. Use {', '.join(registry.words)}."
            )
        if not (word in words or any(word in node.words for node in nodes)):
            how = next(action.how_to_allow for action in registry.actions if action.word == word)
            raise PlannerError(f"{pattern!r} is pinned to {word}, which is forbidden: {how}.")
        matching = [
            node
            for node, module in zip(nodes, modules, strict=True)
            if fnmatchcase(node.name, pattern) or fnmatchcase(f"{module}.", f"{pattern}.*")
        ]
        if not matching and isinstance(pins, Inherited):
            warn(f"The pin {pattern!r} no longer holds, since what it names is now compiled code.")
        elif not matching:
            nearest = difflib.get_close_matches(pattern, sorted(set(modules)), n=1)
            guess = f" Did you mean {nearest[0]!r}?" if nearest else ""
            raise PlannerError(f"The pin {pattern!r} matches nothing that the step runs.{guess}")
        for node in (node for node in matching if word in node.words):
            if word == KEEP.word or ":" in pattern or not node.by_name_only:
                actions[node.name] = word
    return actions


def with_pins(lowered: Lowered, actions: Mapping[str, str]) -> Lowered:
    """A node that may not take its pinned action is left to the solver.

    One that nothing saves is held only if a replay starts from it, so it cannot be made to replay.
    """
    nodes = list(lowered.problem.nodes)
    for number, (node, storage) in enumerate(zip(nodes, lowered.storages, strict=True)):
        word = actions.get(storage.name)
        pinned = tuple(action for action in node.allowed if action.word == word)
        if pinned and (node.releases or not pinned[0].replays):
            nodes[number] = node._replace(allowed=pinned)
    return replace(lowered, problem=lowered.problem._replace(nodes=tuple(nodes)))
