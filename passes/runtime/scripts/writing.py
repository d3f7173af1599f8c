"""Turn the piece of tape that a rehearsal left into a script."""

import math
from collections import Counter
from typing import Any, NamedTuple

from torch import Tensor

from ...ir.actions import OFFLOAD
from ...torch.repeats import NotRepeatable
from ...torch.saves import GraphMap, SaveSite
from ...torch.shortcuts import holds_results
from ...torch.tensors import address_of, find_tensors, is_plain, version_of
from ..bits import PackedMask
from ..hooks import Dropped
from ..values import Entry, Tracked, Value, View, view_of
from .rehearsal import Rehearsal, Seen
from .script import Made, Mask, Script, Source, Step, Tracking

# A mask that was scaled once by such a factor is still zero just where it was.
_SAFE_SCALES = (1e-3, 1e3)


class _Found(NamedTuple):
    """Where a tensor will be at hand: in an output, a save, or what the call was given."""

    where: int | SaveSite | Seen
    view: View


def write_script(rehearsal: Rehearsal, output: Any) -> Script:
    if rehearsal.obstacle:
        raise NotRepeatable(rehearsal.obstacle)
    return _Writer(rehearsal, list(find_tensors(output))).script()


class _Writer:
    def __init__(self, rehearsal: Rehearsal, outputs: list[Tensor]) -> None:
        self._rehearsal, self._outputs = rehearsal, outputs
        self._graph = GraphMap(outputs, rehearsal.first_node)
        self._slots: dict[object, int] = {}
        self._kept: dict[Seen, _Found] = {}
        self._dropped: dict[SaveSite, Dropped] = {}
        self._tracked: dict[Value, tuple[Tracked, _Found]] = {}
        """The latest value of each node that the block made, and that outlives it."""
        self._sources: list[tuple[Value, Seen]] = []

    def script(self) -> Script:
        self._find_tensors()
        self._check_all_is_found()
        entries = self._entries()
        masks = {value: self._made(value) for value in self._tracked if value.entry is None}
        steps = list(map(self._step, entries))
        starts = [self._start(*source) for source in self._sources]
        found = [*starts, *(each for _, each in self._tracked.values())]
        wheres = dict.fromkeys([*(where for where, _ in found), *self._dropped])
        sites = [where for where in wheres if isinstance(where, SaveSite)]
        given = [where for where in wheres if isinstance(where, Seen)]
        place = {at: n for n, at in enumerate([*range(len(self._outputs)), *sites, *given])}
        route, sites_on_route = self._graph.route_to(sites)
        recorder, before = self._rehearsal.recorder, self._rehearsal.calls_before
        return Script(
            outputs=len(self._outputs),
            route=route,
            sites=sites_on_route,
            given=[seen.given[0] for seen in given if seen.given],
            views=[(place[at], view) for at, view in found if not isinstance(at, Seen)],
            slots=len(self._slots),
            sources=[
                self._source(*source, place[where], view)
                for source, (where, view) in zip(self._sources, starts, strict=True)
            ],
            masks=[
                _mask(value, masks[value], place[at.where], at.view)
                for value, (_, at) in self._tracked.items()
                if value in masks
            ],
            steps=steps,
            trackings=[
                Tracking(self._slots[value], place[at.where], node.choice, _vouches(value))
                for value, (node, at) in self._tracked.items()
            ],
            dropped=[place[site] - len(self._outputs) for site in self._dropped],
            entries=recorder.tape.length - self._rehearsal.first_entry,
            calls=dict(Counter(recorder.scopes.calls) - Counter(before)),
            strays=recorder.strayed,
            draws=self._rehearsal.draws,
        )

    def _find_tensors(self) -> None:
        storages, tracked = self._rehearsal.storages, self._rehearsal.recorder.tape.tracked
        theirs = {id(tracked.get(address_of(s))) for s, seen in storages.items() if seen.given}
        at_hand: list[tuple[int | SaveSite, Any]] = list(enumerate(self._outputs))
        for where, saved in (*at_hand, *self._graph.saves()):
            saved = saved[0] if type(saved) is tuple else saved
            if isinstance(saved, Dropped) and isinstance(where, SaveSite):
                if version_of(saved.counter) != saved.version:
                    raise NotRepeatable("it overwrites a tensor that autograd has saved")
                self._dropped[where] = saved
                if id(saved.node) not in theirs:
                    found = _Found(where, saved.view)
                    self._tracked.setdefault(saved.node.value, (saved.node, found))
            elif isinstance(saved, Tensor) and is_plain(saved):
                storage, found = saved.untyped_storage(), _Found(where, view_of(saved))
                if (seen := storages.get(storage)) is None or seen.given:
                    continue
                if node := tracked.get(address_of(storage)):
                    self._tracked.setdefault(node.value, (node, found))
                else:
                    self._kept.setdefault(seen, found)

    def _check_all_is_found(self) -> None:
        rehearsal, dropped = self._rehearsal, set(self._dropped.values())
        tracked, saves = rehearsal.recorder.tape.tracked, Counter(d.node.value for d in dropped)
        made = (storage for storage, seen in rehearsal.storages.items() if not seen.given)
        alive = [node.value for storage in made if (node := tracked.get(address_of(storage)))]
        if (
            any(value not in self._tracked for value in alive)
            or any(value.saves != saves[value] for value in self._tracked)
            or set(rehearsal.recorder.hooks.last_saves()) - dropped - set(rehearsal.dropped_before)
        ):
            raise NotRepeatable("a dropped tensor leaves it by another way than its output")
        nodes = [*(each.node for each in dropped), *(node for node, _ in self._tracked.values())]
        if any(node.choice.action is OFFLOAD for node in nodes):
            raise NotRepeatable("its copies to the host must start while it runs")
        sampled = {v.entry for v in self._tracked if v.entry and v.entry.sample is not None}
        if sampled - {value.entry for value in self._tracked if _vouches(value)}:
            raise NotRepeatable("a dropped tensor could not be spot-checked")

    def _entries(self) -> list[Entry]:
        found: set[Entry] = set()
        waiting = list(self._tracked)
        for value in waiting:
            if value in self._rehearsal.sources:
                continue
            if value.data is not None or not (value.entry or value in self._tracked):
                raise NotRepeatable(f"{value.name} is held by the tape alone")
            if value.entry and value.entry not in found:
                found.add(value.entry)
                waiting += value.entry.reads
        return sorted(found, key=lambda entry: entry.order)

    def _step(self, entry: Entry) -> Step:
        if entry.draw or holds_results(entry.op):
            raise NotRepeatable("the plan replays a random op or a batch norm")
        reads = list(map(self._slot_to_read, entry.reads))
        results = [self._made(value) for reference in entry.results if (value := reference())]
        news = (
            (place, reference() if reference else None) for place, reference in entry.overwrites
        )
        writes = [(place, self._made(new) if new else None) for place, new in news]
        call = entry.op, entry.args, entry.kwargs, entry.grad_enabled
        order = entry.order - self._rehearsal.first_entry
        return Step(*call, entry.weight, order, reads, results, writes, entry.has_several_results)

    def _made(self, value: Value) -> Made:
        self._slots[value] = slot = len(self._slots)
        fields = value.scope, value.op, value.result, value.stage, value.view
        return Made(slot, fields, value.is_read, value.is_final)

    def _slot_to_read(self, value: Value) -> int:
        """Entries that hold one storage in one way share a value."""
        seen = self._rehearsal.sources.get(value)
        key = (seen, value.borrowed is None) if seen else value
        if seen and key not in self._slots:
            self._slots[key] = len(self._slots)
            self._sources.append((value, seen))
        return self._slots[key]

    def _start(self, value: Value, seen: Seen) -> _Found:
        if seen.given:
            return _Found(seen, seen.given[1])
        if seen not in self._kept:
            raise NotRepeatable(f"{value.name} is held by the tape alone")
        return self._kept[seen]

    def _source(self, value: Value, seen: Seen, place: int, view: View) -> Source:
        is_copied = value.borrowed is None
        copies = None if seen.given and not is_copied else is_copied
        slot = self._slots[seen, is_copied]
        return Source(slot, place, view, value.scope, bool(value.op), copies)


def _vouches(value: Value) -> bool:
    return not value.result and value.entry is not None and value.entry.sample is not None


def _mask(value: Value, made: Made, place: int, view: View) -> Mask:
    """A script packs what it finds saved, after any scaling."""
    packed, (shape, strides, offset, _), (least, most) = value.parked, view, _SAFE_SCALES
    assert isinstance(packed, PackedMask)
    if offset or 0 in strides or math.prod(shape) != packed.numel:
        raise NotRepeatable(f"only a part of {value.name} is saved")
    if len(packed.scalings) > 1 or not all(least < abs(by) < most for _, by in packed.scalings):
        raise NotRepeatable(f"{value.name} is scaled too far")
    return Mask(made, place, packed.scalings)
