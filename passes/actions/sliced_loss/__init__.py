"""Cross-entropy, recomputed a slice of rows at a time with the same bits.

Its rows are independent until the final reduction. So each slice gives the log-probabilities of
its labels, and torch's own kernel reduces those once, in its own order.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from ...ir.actions import KEEP, Resources, Variant
from ...ir.errors import PlannerError, plan_mismatch
from ...ir.graph import Trace
from ...ir.names import module_in
from ...ir.plan import Count, Decision, PlanData, Section
from ...ir.transforms import Pinnable, Transform
from ...ir.units import format_bytes
from ...lower import SearchSpace
from ...simulate import Solution, evaluate
from .cost import Slices, saved_bytes, slice_sizes, with_sliced_losses
from .kernel import default_rows
from .match import LABEL
from .runtime import SlicedLosses, Slicing
from .sites import LossSite, LossSites

if TYPE_CHECKING:
    from ...trace.autograd import TracedSaves
    from ...trace.observer import Observer

_SLICED = "checkpoint"
# Shares of the peak: a loss that saves less is not worth a second solve, or a note.
_WORTH_SLICING, _WORTH_A_NOTE = 0.005, 0.03


class Losses(Section):
    key: ClassVar = "sliced_loss"

    sliceable: dict[str, tuple[Count, Count]] = {}  # noqa: RUF012
    """The classes of each loss that can be sliced, and the ops before it that a slice redoes."""
    upcasts: dict[str, str] = {}  # noqa: RUF012
    """By loss, the float32 copy of its logits that is never made while the loss is sliced."""


class LossSlicing(Transform):
    feature, is_graded, section_type = "a sliced loss", True, Losses
    fields: ClassVar = {"slice_rows": (Count | None, None)}

    def sites(self, trace: Trace) -> list[LossSite]:
        return trace.matches[self]

    def matcher(self, observer: Observer, saves: TracedSaves, variant: Any) -> LossSites:
        return LossSites(observer)

    def pinnable(self, space: SearchSpace) -> list[Pinnable]:
        sites = self.sites(space.trace)
        return [Pinnable(site.name, space.allowed_words) for site in sites if site.in_forward]

    def variants(self, space: SearchSpace, baseline: Solution) -> list[Variant]:
        """Just the losses that are pinned, then all in coarse slices, then all in fine ones."""
        trace, pins, least = space.trace, space.pins, _WORTH_SLICING * baseline.peak
        sizes = {
            site.name: slice_sizes(trace, site, space.hardware)
            for site in (self.sites(trace) if _SLICED in space.allowed_words else ())
            if site.in_forward and not site.refusal and pins.get(site.name) != KEEP.word
            if saved_bytes(trace, site) >= least or pins.get(site.name) == _SLICED
        }
        pinned = (
            Slices(name, rows[0]) for name, rows in sizes.items() if pins.get(name) == _SLICED
        )
        grades = dict.fromkeys(zip(*sizes.values(), strict=True))
        return [Variant(tuple(pinned)), *(Variant(tuple(map(Slices, sizes, r))) for r in grades)]

    def variant_in(self, plan: PlanData, space: SearchSpace) -> tuple[Slices, ...]:
        sites, upcasts = {s.name: s for s in self.sites(space.trace)}, Losses.of(plan).upcasts
        if unknown := [d.node for d in self.decisions_in(plan) if d.node not in sites]:
            raise plan_mismatch(f"The plan decides {unknown[0]}, which the step does not make")
        found = []
        for decision in (d for d in plan.decisions if d.node in sites and d.action == _SLICED):
            if (site := sites[decision.node]).refusal:
                raise PlannerError(f"{site.name} cannot be sliced, since {site.refusal}.")
            rows = decision.details.get("slice_rows") or default_rows(site.shape[0])
            found.append(Slices(site.name, rows, site.name in upcasts))
        return tuple(found)

    def change(self, space: SearchSpace, variant: tuple[Slices, ...]) -> SearchSpace:
        trace = space.trace
        if variant and variant not in trace.rewritten:
            sites, hardware = self.sites(trace), space.hardware
            trace.rewritten[variant] = with_sliced_losses(trace, sites, variant, hardware)
        return replace(space, trace=trace.rewritten[variant]) if variant else space

    def decisions(self, solution: Solution, space: SearchSpace) -> list[Decision]:
        rows = {each.site: each.rows for each in solution.lowered.variants.get(self, ())}

        def decision(site: LossSite) -> Decision:
            reason = f"not sliced, since {site.refusal}" if site.refusal else KEEP.reason
            own: dict[str, Any] = {"action": KEEP.word, "reason": reason}
            if site.name in rows:
                reason = "its rows are independent, so it is rebuilt a slice at a time"
                own = {"action": _SLICED, "reason": reason, "slice_rows": rows[site.name]}
            return Decision(
                node=site.name,
                module=module_in(site.name),
                size_bytes=saved_bytes(space.trace, site),
                recompute_flops=math.prod(site.shape),
                only=(KEEP.word,) if site.refusal else (KEEP.word, _SLICED),
                **own,
            )

        return [decision(s) for s in self.sites(space.trace) if s.in_forward and s.backwards]

    def section(self, solution: Solution) -> Losses:
        sites = [s for s in self.sites(solution.lowered.trace) if s.in_forward and not s.refusal]
        spared = {s.site for s in solution.lowered.variants.get(self, ()) if s.spares_upcast}
        return Losses(
            sliceable={site.name: (site.shape[1], len(site.redone)) for site in sites},
            upcasts={
                site.name: site.upcast for site in sites if site.upcast and site.name in spared
            },
        )

    def decisions_in(self, plan: PlanData) -> list[Decision]:
        sliceable = Losses.of(plan).sliceable
        return [decision for decision in plan.decisions if decision.node in sliceable]

    def label(self, decision: Decision) -> str | None:
        return f"{LABEL} in slices" if decision.action == _SLICED else None

    def advice(self, space: SearchSpace, solution: Solution, baseline: Solution) -> list[str]:
        trace, notes, worth = space.trace, [], _WORTH_A_NOTE * solution.peak
        outside = (site for site in self.sites(trace) if not (site.in_forward or site.refusal))
        if slices := tuple(Slices(site.name, default_rows(site.shape[0])) for site in outside):
            lowered = space.lowered({self: slices})
            saving = baseline.peak - evaluate(lowered, lowered.problem.keep_all()).peak
            if saving >= worth:
                notes.append(
                    f"Slicing loss_fn's cross-entropy would save about {format_bytes(saving)}, "
                    "with the same bits: plan and train with planner.sliced_loss(loss_fn)."
                )
        for site in self.sites(trace):
            if site.refusal and saved_bytes(trace, site) >= worth:
                notes.append(f"{site.name} is left alone, since {site.refusal}.")
        return notes

    def install(self, plan: PlanData, resources: Resources) -> SlicedLosses:
        losses = Losses.of(plan)
        slicings = {
            d.node: Slicing(d.details.get("slice_rows"), *losses.sliceable[d.node])
            for d in self.decisions_in(plan)
            if d.action == _SLICED
        }
        return SlicedLosses(slicings, losses.upcasts)


SLICED_LOSS = LossSlicing()
