"""Which modules are tried for a script, and how far each has come."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import Tensor, nn

from ...ir.names import enclosing, module_of
from ...torch.modules import children_of
from ...torch.repeats.guard import Guard
from ...torch.repeats.signature import Traits
from ..policy import Policy
from .script import Script

_LOG = logging.getLogger("planner")
# Checking a call costs about as much as recording this many ops.
_FEWEST_OPS = 6
_SIGNATURES_PER_SCOPE = 4
_MOST_SETBACKS = 3
_PERFORMANCES_THAT_REPAY = 16


@dataclass(eq=False)
class Part:
    """The calls of one scope that have the same arguments and settings."""

    signature: object
    traits: Traits
    calls: int = 0
    proof: tuple[Guard, Traits] | None = None
    """With the traits of the arguments and the module's tensors together."""
    script: Script | None = None
    performances: int = 0

    def forget(self) -> None:
        self.proof, self.script, self.calls, self.performances = None, None, 0, 0

    def proven_for(self, arguments: list[Tensor]) -> list[Tensor] | None:
        """If the proof holds for this call, its arguments and then the module's tensors."""
        if self.proof is None or (own := self.proof[0].tensors()) is None:
            return None
        return tensors if self.proof[1].describe(tensors := arguments + own) else None


@dataclass(eq=False)
class Block:
    path: str
    module: nn.Module
    parts: dict[str, list[Part]] = field(default_factory=lambda: defaultdict(list))
    """By scope, the latest first."""
    setbacks: int = 0
    is_given_up: bool = False
    patience: int = 1
    """How often a signature must have come before it is worth a proof."""

    def latest(self, scope: str) -> Part | None:
        return parts[0] if (parts := self.parts[scope]) else None

    def part_for(self, scope: str, signature: object, arguments: list[Tensor]) -> Part:
        parts = self.parts[scope]
        for part in parts:
            if part.signature == signature and part.traits.describe(arguments):
                break
        else:
            part = Part(signature, Traits(arguments))
        if not parts or parts[0] is not part:
            parts[:] = [part, *(other for other in parts if other is not part)]
        if len(parts) > _SIGNATURES_PER_SCOPE:
            oldest = parts.pop()
            if oldest.proof and oldest.performances < _PERFORMANCES_THAT_REPAY:
                self.patience *= 2
        part.calls += 1
        return part

    def performed(self, part: Part) -> None:
        part.performances += 1
        if part.performances == _PERFORMANCES_THAT_REPAY:
            self.setbacks = 0


class Blocks:
    """At first the repeated layers and what stands beside them. One that fails leaves its parts."""

    def __init__(self, root: nn.Module, policy: Policy, paths: Mapping[int, str]) -> None:
        layout = policy.layout
        self._paths, self._quiet, self._roomy = paths, policy.quiet, set(layout.roomy)
        self._ops: Counter[str] = Counter()
        for scope, ops in policy.choices.items():
            self._ops.update(dict.fromkeys(_and_around(module_of(scope)), len(ops)))
        watched = (*layout.intercepted, *layout.unhooked, module_of(layout.drain_at or ""))
        self._too_wide = {outer for path in watched for outer in _and_around(path)}
        self._too_wide |= {
            outer
            for path in filter(_is_numbered, paths.values())
            for outer in enclosing(path)
            if not any(map(_is_numbered, _and_around(outer)))
        }
        self.current = list(self._inside(root, ""))

    def set_back(self, block: Block, reason: object) -> None:
        block.setbacks += 1
        if block.setbacks >= _MOST_SETBACKS and not block.is_given_up:
            self.give_up(block, reason)

    def give_up(self, block: Block, reason: object) -> None:
        _LOG.debug("%r gets no script: %s.", block.path, reason)
        block.is_given_up = True
        others = (other for other in self.current if other is not block)
        self.current = [*others, *self._inside(block.module, block.path)]

    def _inside(self, module: nn.Module, outer: str) -> Iterator[Block]:
        for child in dict.fromkeys(children_of(module).values()):
            path = self._paths.get(id(child), "")
            is_worth_it = path not in self._quiet and self._ops[path] >= _FEWEST_OPS
            is_own = path and path.rpartition(".")[0] == outer
            # A forward of its own may be another plan's, which would take ours for a compiler.
            if is_worth_it and is_own and "forward" not in vars(child):
                is_roomy = not self._roomy.isdisjoint(_and_around(path))
                is_called = type(child).forward is not nn.Module.forward
                if is_roomy and is_called and path not in self._too_wide:
                    yield Block(path, child)
                else:
                    yield from self._inside(child, path)


def _and_around(path: str) -> list[str]:
    return [path, *enclosing(path)]


def _is_numbered(path: str) -> bool:
    return path.rpartition(".")[2].isdecimal()
