"""Put stock `checkpoint` around whole modules, where single ops cannot be replayed.

No graph shows what that frees, so the step is traced again with it in place. That needs a search
of its own around the usual one, which is in `search.py`.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from ...ir.actions import KEEP, Resources
from ...ir.names import node_name
from ...ir.plan import Decision, Names, PlanData, Section
from ...ir.transforms import Transform
from ...lower import SearchSpace
from ...simulate import Solution
from ..host import store_of
from .estimates import ModuleEstimate
from .nodes import MODULE_CALL, WORDS, is_region, regions_in
from .runtime import CheckpointedModules
from .tracing import Traced, TracedRegions

if TYPE_CHECKING:
    from ...trace.autograd import TracedSaves
    from ...trace.observer import Observer

_REASONS = {
    True: "checkpointed whole, with its inputs on the host",
    False: "checkpointed whole",
    None: KEEP.reason,
}


class ModuleOptions(NamedTuple):
    estimates: list[ModuleEstimate]
    lists_blocks: bool
    """Blocks that are kept get a decision too, for a reviewer to change."""


class Randomness(Section):
    key: ClassVar = "module_checkpoint"

    drawing: Names = ()
    """The checkpointed modules that draw random numbers."""


class ModuleCheckpoint(Transform):
    section_type = Randomness

    def traced_in(self, solution: Solution) -> Traced:
        return solution.lowered.trace.matches[self]

    def matcher(self, observer: Observer, saves: TracedSaves, variant: Any) -> TracedRegions:
        return TracedRegions(variant or {}, observer, saves)

    def decisions(self, solution: Solution, space: SearchSpace) -> list[Decision]:
        (estimates, lists_blocks), regions = space.options[self], self.traced_in(solution).regions
        return [
            Decision(
                node=node_name(estimate.path, MODULE_CALL),
                module=estimate.path,
                action=WORDS[regions.get(estimate.path)],
                size_bytes=sum(storage.nbytes for storage in estimate.freed),
                recompute_flops=estimate.flops,
                reason=_REASONS[regions.get(estimate.path)],
            )
            for estimate in estimates
            if estimate.path in regions
            or (lists_blocks and estimate.is_block and estimate.inside.isdisjoint(regions))
        ]

    def section(self, solution: Solution) -> Randomness:
        return Randomness(drawing=tuple(self.traced_in(solution).drawing))

    def decisions_in(self, plan: PlanData) -> list[Decision]:
        return [decision for decision in plan.decisions if is_region(decision.node)]

    def label(self, decision: Decision) -> str:
        return "whole modules"

    def install(self, plan: PlanData, resources: Resources) -> CheckpointedModules:
        return CheckpointedModules(
            regions_in(plan),
            Randomness.of(plan).drawing,
            partial(store_of, plan, resources=resources),
        )


MODULE_CHECKPOINT = ModuleCheckpoint()
