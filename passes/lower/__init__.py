"""From the annotated graph to the problem that the solver sees."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cost_models.hardware import Hardware
from cost_models.optimizer import OptimizerMemory

from ..ir.actions import KEEP, SavedTensorAction, Technique
from ..ir.graph import Trace
from ..ir.registry import Registry
from .pins import with_pins
from .problem import Lowered, lower


@dataclass(frozen=True)
class SearchSpace:
    """A traced step, and all that limits its plans."""

    trace: Trace
    hardware: Hardware
    optimizer: OptimizerMemory
    registry: Registry
    allowed: frozenset[SavedTensorAction]
    """Besides keeping."""
    host_budget: int | None
    pins: Mapping[str, str] = field(default_factory=dict)
    """The user's actions, by node."""
    options: Mapping[Technique, Any] = field(default_factory=dict)
    """What each was told for this step, if anything."""
    other_graphs: int = 0
    """How many more calls hold what this one does, through its forward and backward."""

    @property
    def allowed_words(self) -> set[str]:
        return {action.word for action in (KEEP, *self.allowed)}

    def lowered(self, variants: Mapping[Technique, Any]) -> Lowered:
        """A technique that is not given a variant leaves the problem as it is."""
        space = self
        for technique, variant in variants.items():
            space = technique.change(space, variant)
        step = space.trace, space.hardware, space.optimizer
        lowered = with_pins(lower(*step, self.registry.actions, space.allowed), self.pins)
        for technique, variant in variants.items():
            lowered = technique.lower(lowered, space, variant)
        return replace(lowered, variants=variants, other_graphs=self.other_graphs)
