"""Work that treats its rows apart need not hold them all.

Its ops are deferred, and run a few rows at a time when something needs their result. A loss is
computed in such slices with the same bits. With `exact=False`, its head and other row-wise modules
are computed in tiles too, which sums their weights' gradients in another order.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from cost_models.call import Call
from cost_models.hardware import Hardware

from ...devices import device_at
from ...introspect.ops import OPS
from ...ir.actions import KEEP, Resources, Variant
from ...ir.errors import PlannerError, plan_mismatch
from ...ir.graph import Trace, calls_in
from ...ir.names import module_in, split_name
from ...ir.plan import Decision, Frozen, Names, PlanData, Rows, Section
from ...ir.transforms import Pinnable, Transform
from ...ir.units import format_bytes
from ...lower import SearchSpace
from ...simulate import Solution, evaluate
from .cost import with_rows_deferred
from .forms import forms_of
from .likelihood import unreduced
from .matcher import RowsMatcher
from .nodes import HEAD, TILES
from .runtime import InstalledRows
from .sites import Candidate, Sites
from .steps import Site
from .wrapper import SLICES

if TYPE_CHECKING:
    from ...trace.autograd import TracedSaves
    from ...trace.observer import Observer

_DEFERRED = "checkpoint"
# Shares of the peak: a loss that saves less is not worth a second solve, or a note.
_WORTH_SLICING, _WORTH_A_NOTE = 0.005, 0.03
_USUAL_ROWS = 256
_COARSE, _FINE = 0, 1


class Loss(Frozen):
    width: Rows
    starts: Names
    """The ops from which it is deferred, each as `module:op`."""
    whole: Names = ()
    """The ops that need all of its rows at once."""
    head: str = ""
    """The decision on its head."""
    head_starts: Names = ()


class Losses(Section):
    key: ClassVar = "rows"

    losses: dict[str, Loss] = {}  # noqa: RUF012


class Chosen(NamedTuple):
    """A variant."""

    rows: tuple[tuple[str, int], ...] = ()
    """For each decision that defers, the rows in a slice or a tile."""
    losses: tuple[tuple[str, Loss], ...] = ()

    def __bool__(self) -> bool:
        return bool(self.rows)

    def loss_sites(self) -> list[tuple[Site, frozenset[str]]]:
        rows, found = dict(self.rows), []
        for name, loss in self.losses:
            if own := rows.get(loss.head) or rows.get(name):
                is_tiled = loss.head in rows
                site = Site(own, not is_tiled, loss.width, whole=frozenset(loss.whole))
                found.append((site, frozenset(loss.starts + loss.head_starts * is_tiled)))
        return found

    def tiles(self) -> dict[str, int]:
        return {module_in(name): rows for name, rows in self.rows if _op_in(name) == TILES}


def _op_in(node: str) -> str:
    return split_name(node)[1].partition("#")[0]


def _is_tiled(node: str) -> bool:
    return _op_in(node) in (HEAD, TILES)


def _losses_of(sites: Sites, with_heads: bool) -> dict[str, Loss]:
    found = {}
    for each in (each for each in sites.losses if each.in_forward):
        head = sites.heads.get(each.width) if with_heads else None
        found[each.loss.name] = Loss(
            width=each.width,
            starts=tuple(each.starts),
            whole=tuple(each.whole),
            head=head.name if head else "",
            head_starts=tuple(each.head_starts if head else ()),
        )
    return found


class RowDeferral(Transform):
    """Its option in a `SearchSpace` is whether tiles are allowed."""

    is_graded, section_type = True, Losses
    fields: ClassVar = {"slice_rows": (Rows | None, None), "tile_rows": (Rows | None, None)}

    def matcher(self, observer: Observer, saves: TracedSaves, variant: Any) -> RowsMatcher:
        return RowsMatcher(observer, saves)

    def sites(self, trace: Trace, hardware: Hardware) -> Sites:
        found = trace.matches[self]
        if Sites not in found.cache:
            found.cache[Sites] = Sites(trace, found, hardware)
        sites: Sites = found.cache[Sites]
        return sites

    def smaller_calls(
        self, trace: Trace, hardware: Hardware, may_tile: bool
    ) -> dict[Call, Callable[[int], Call]]:
        """Those that a plan may never run whole, each with a way to divide its rows."""
        widths = set(Sites(trace, trace.matches[self], hardware).widths)
        found: dict[Call, Callable[[int], Call]] = {}
        for call in calls_in(trace.graph) if widths or may_tile else ():
            sizes = (size for spec in (*call.inputs, *call.outputs) for size in spec.shape[1:])
            is_in_a_loss = not (widths.isdisjoint(sizes) or OPS[call.op].is_heavy)
            if may_tile or is_in_a_loss:
                device = device_at(hardware.device)
                if forms := forms_of(unreduced(call, device, False) or call, device, False):
                    found[call] = max(forms, key=lambda form: form.rows).divided
        return found

    def _candidates(self, space: SearchSpace) -> list[list[Candidate]]:
        """The losses, their heads, the modules with wide tensors inside, and the others."""
        sites = self.sites(space.trace, space.hardware)
        losses = [each.loss for each in sites.losses if each.in_forward]
        if not space.options.get(self):
            return [losses]
        modules = sites.modules.values()
        by_width = ([m for m in modules if m.is_wide == is_wide] for is_wide in (True, False))
        return [losses, list(sites.heads.values()), *by_width]

    def pinnable(self, space: SearchSpace) -> list[Pinnable]:
        names = (each.name for group in self._candidates(space) for each in group)
        return [Pinnable(name, space.allowed_words, _is_tiled(name)) for name in names]

    def variants(self, space: SearchSpace, baseline: Solution) -> list[Variant]:
        """Just what is pinned, and then one kind more each time, in coarse slices and fine ones."""
        pins, least = space.pins, _WORTH_SLICING * baseline.peak
        sites, may_tile = self.sites(space.trace, space.hardware), bool(space.options.get(self))
        losses = tuple(_losses_of(sites, may_tile).items())
        groups = [
            [each for each in group if not each.refusal and pins.get(each.name) != KEEP.word]
            for group in (self._candidates(space) if _DEFERRED in space.allowed_words else ())
        ]
        pinned = [each for group in groups for each in group if pins.get(each.name) == _DEFERRED]

        def chosen(candidates: list[Candidate], grade: int) -> Chosen:
            return Chosen(
                tuple({each.name: each.rows[grade] for each in candidates}.items()), losses
            )

        found, so_far = {chosen(pinned, _COARSE): False}, list(pinned)
        for number, group in enumerate(groups):
            so_far += [each for each in group if number or each.saved_bytes >= least]
            found.setdefault(chosen(so_far, _COARSE), False)
            if number in (0, len(groups) - 1):
                found.setdefault(chosen(so_far, _FINE), True)
        return [Variant(own, is_a_last_resort=is_fine) for own, is_fine in found.items()]

    def _chosen_in(self, plan: PlanData) -> Chosen:
        rows = []
        for decision in (d for d in self.decisions_in(plan) if d.action == _DEFERRED):
            if _is_tiled(decision.node) and plan.assumptions.exact:
                raise PlannerError(
                    f"{decision.node} is tiled, which changes rounding, and the plan is an exact "
                    "one. Set its action to keep, or add `exact: false` to the assumptions."
                )
            given = decision.details.get("tile_rows") or decision.details.get("slice_rows")
            rows.append((decision.node, given or _USUAL_ROWS))
        return Chosen(tuple(rows), tuple(Losses.of(plan).losses.items()))

    def variant_in(self, plan: PlanData, space: SearchSpace) -> Chosen:
        chosen, sites = self._chosen_in(plan), self.sites(space.trace, space.hardware)
        by_width = {each.width: each.loss for each in sites.losses if each.in_forward}
        for name, loss in (each for each in chosen.losses if each[0] in dict(chosen.rows)):
            if loss.width not in by_width:
                raise plan_mismatch(f"The plan decides {name}, which the step does not make")
            if refusal := by_width[loss.width].refusal:
                raise PlannerError(f"{name} cannot be sliced, since {refusal}.")
        for path in chosen.tiles().keys() - sites.modules.keys() if chosen.tiles() else ():
            raise PlannerError(f"{path} cannot be tiled, since it does not treat its rows apart.")
        return chosen

    def change(self, space: SearchSpace, variant: Chosen) -> SearchSpace:
        trace = space.trace
        if variant and variant not in trace.rewritten:
            sites, losses = self.sites(trace, space.hardware), variant.loss_sites()
            tiles = [call for each in variant.tiles().items() for call in sites.tiles(*each)]
            changed = with_rows_deferred(trace, sites.follow(losses, tiles), space.hardware)
            watched = {module_in(start) for _, starts in losses for start in starts}
            changed.intercepted = sorted(watched.union(trace.intercepted))
            trace.rewritten[variant] = changed
        return replace(space, trace=trace.rewritten[variant]) if variant else space

    def decisions(self, solution: Solution, space: SearchSpace) -> list[Decision]:
        """Tiles are listed, even if they are kept, only in a plan that has some."""
        rows = dict(solution.lowered.variants.get(self, Chosen()).rows)
        groups = self._candidates(space)[: None if any(map(_is_tiled, rows)) else 1]

        def decision(candidate: Candidate) -> Decision:
            name, refusal = candidate.name, candidate.refusal
            own: dict[str, Any] = {"action": KEEP.word, "reason": KEEP.reason}
            if refusal:
                own["reason"] = f"not sliced, since {refusal}"
            elif name in rows and _is_tiled(name):
                reason = "its rows are independent, so it is computed a tile at a time"
                own = {"action": _DEFERRED, "reason": reason, "tile_rows": rows[name]}
            elif name in rows:
                reason = "its rows are independent, so it is rebuilt a slice at a time"
                own = {"action": _DEFERRED, "reason": reason, "slice_rows": rows[name]}
            return Decision(
                node=name,
                module=module_in(name),
                size_bytes=candidate.saved_bytes,
                recompute_flops=candidate.flops,
                only=(KEEP.word,) if refusal else (KEEP.word, _DEFERRED),
                **own,
            )

        return [decision(candidate) for group in groups for candidate in group]

    def section(self, solution: Solution) -> Losses:
        rows = solution.lowered.variants.get(self, Chosen()).rows
        sites = solution.lowered.trace.matches[self].cache[Sites]
        return Losses(losses=_losses_of(sites, any(_is_tiled(name) for name, _ in rows)))

    def decisions_in(self, plan: PlanData) -> list[Decision]:
        losses = Losses.of(plan).losses
        return [d for d in plan.decisions if d.node in losses or _is_tiled(d.node)]

    def label(self, decision: Decision) -> str | None:
        op = _op_in(decision.node)
        if decision.action != _DEFERRED:
            return None
        return {HEAD: "the head in tiles", TILES: "modules in tiles"}.get(op, f"{op} in slices")

    def assumptions(self, plan: PlanData) -> list[str]:
        tiled = (d.module for d in self.decisions_in(plan) if "tile_rows" in d.details)
        names = list(dict.fromkeys(path.rpartition(".")[2] or "the head" for path in tiled))
        return [f"tiles for {' and '.join(names[:8])}"] if names else []

    def advice(self, space: SearchSpace, solution: Solution, baseline: Solution) -> list[str]:
        sites, notes = self.sites(space.trace, space.hardware), []
        worth = _WORTH_A_NOTE * solution.peak
        for each in (each for each in sites.losses if each.loss.saved_bytes >= worth):
            if each.loss.refusal:
                notes.append(f"{each.loss.name} is left alone, since {each.loss.refusal}.")
            elif not each.in_forward:
                site = Site(math.ceil(each.tokens / SLICES), True, each.width)
                outcome = sites.follow([(site, each.starts)], outside=True)
                trace = with_rows_deferred(space.trace, outcome, space.hardware)
                lowered = replace(space, trace=trace).lowered({})
                saving = baseline.peak - evaluate(lowered, lowered.problem.keep_all()).peak
                if saving >= worth:
                    notes.append(
                        f"Slicing loss_fn would save about {format_bytes(saving)}, with the same "
                        "bits: plan and train with planner.sliced_loss(loss_fn)."
                    )
        return notes

    def install(self, plan: PlanData, resources: Resources) -> InstalledRows:
        chosen = self._chosen_in(plan)
        return InstalledRows(chosen.loss_sites(), chosen.tiles())


ROWS = RowDeferral()
