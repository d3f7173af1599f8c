"""Copy a saved tensor to the host after the forward's last use, and bring it back for backward."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import ClassVar, NamedTuple

from cost_models.roofline import fetch_seconds, offload_seconds

from ...devices.base import Device
from ...ir.actions import Choices, Packer, Resources, SavedStorage, SavedTensorAction, Variant
from ...ir.plan import Count, PlanData, Section
from ...ir.problem import Node, PackedCost
from ...lower import SearchSpace
from ...lower.problem import Lowered
from ...simulate import Solution
from ...simulate.references import Outcome
from ..host import store_of
from ..states.nodes import OUTPUT, state_kind
from .overlap import add_overlap, fetch_order
from .scheduler import Scheduler

# As a share of the unplanned peak.
_LARGEST_WINDOW = 0.04
# Copies come in bursts, so the window has room for this many large ones.
_BURST = 6


class Schedule(Section):
    key: ClassVar = "offload"

    window_bytes: Count = 0
    """What may be in flight to or from the host. With 0, copies are synchronous."""
    drain_at: str | None = None
    """The module call at which the last copies to the host are waited for."""
    fetch_order: tuple[str, ...] = ()


class _Copies(NamedTuple):
    are_allowed: bool = True
    window_bytes: int | None = 0
    """If None, it suits the nodes, and is at most `largest_window` unless one node is larger."""
    largest_window: int = 0


class Offload(SavedTensorAction):
    word, reason = "offload", "copying is its cheapest way off the device"
    how_to_allow = "allow it, and give offload_dir on a CPU"
    uses_host, section_type = True, Schedule

    def price(self, saved: SavedStorage) -> PackedCost:
        nbytes, hardware = saved.storage.nbytes, saved.hardware
        return PackedCost(
            self,
            host_bytes=nbytes,
            seconds=(4 * saved.record_seconds, 0.0),
            link_seconds=(offload_seconds(nbytes, hardware), fetch_seconds(nbytes, hardware)),
        )

    def variants(self, space: SearchSpace, baseline: Solution) -> list[Variant]:
        """Copies are forbidden, overlapped with compute, or synchronous."""
        pinned = {state_kind(node) for node, word in space.pins.items() if word == self.word}
        found = [] if pinned & {None, OUTPUT} else [Variant(_Copies(are_allowed=False))]
        if self in space.allowed:
            overlapped = _Copies(True, None, int(_LARGEST_WINDOW * baseline.peak))
            if len(space.trace.forwards) == 1:  # The window is simulated over just one.
                found.append(Variant(overlapped, spends_memory=True))
            found.append(Variant(_Copies()))
        return found

    def variant_in(self, plan: PlanData, space: SearchSpace) -> _Copies:
        return _Copies(window_bytes=Schedule.of(plan).window_bytes)

    def change(self, space: SearchSpace, variant: _Copies) -> SearchSpace:
        return space if variant.are_allowed else replace(space, allowed=space.allowed - {self})

    def lower(self, lowered: Lowered, space: SearchSpace, variant: _Copies) -> Lowered:
        if variant.window_bytes is not None:
            return replace(lowered, window=variant.window_bytes)
        nodes = (node for node in lowered.problem.nodes if node.releases and self in node.allowed)
        large = _large(nodes)
        return replace(lowered, window=min(_BURST * large, max(large, variant.largest_window)))

    def _window_of(self, lowered: Lowered, choices: Choices) -> int:
        """What waits in it is on the device, so it shrinks to suit the copies that were chosen."""
        if lowered.variants.get(self, _Copies()).window_bytes is not None:
            return lowered.window
        pairs = zip(lowered.problem.nodes, choices, strict=True)
        copied = [node for node, choice in pairs if choice.action is self]
        suited = max([_BURST * _large(copied), *(node.nbytes for node in copied)])
        return min(lowered.window, suited or lowered.window)

    def simulate(self, lowered: Lowered, choices: Choices, outcome: Outcome) -> None:
        if window := self._window_of(lowered, choices):
            add_overlap(self, replace(lowered, window=window), choices, outcome)

    def section(self, solution: Solution) -> Schedule:
        lowered, outcome = solution.lowered, solution.outcome
        order = fetch_order(lowered.problem, outcome) if lowered.window else []
        return Schedule(
            window_bytes=self._window_of(lowered, solution.choices),
            drain_at=outcome.watched.get(self),
            fetch_order=tuple(lowered.storages[node].name for node in order),
        )

    def scopes(self, plan: PlanData) -> list[str]:
        return [] if (scope := Schedule.of(plan).drain_at) is None else [scope]

    def packers(self, plan: PlanData, device: Device, resources: Resources) -> Callable[[], Packer]:
        schedule = Schedule.of(plan)
        order = {node: rank for rank, node in enumerate(schedule.fetch_order)}
        return partial(Scheduler, store_of(plan, device, resources), schedule.window_bytes, order)


OFFLOAD = Offload()


def _large(nodes: Iterable[Node]) -> int:
    """The bytes that only a tenth of them exceed."""
    sizes = sorted(node.nbytes for node in nodes)
    return sizes[len(sizes) * 9 // 10] if sizes else 0
