"""Cut the forward into segments, and lift any run of them out as a problem of its own.

Autograd visits the forward in reverse, so a span of segments owns one window of the forward and
one of the backward, and holds a constant amount in between. A node belongs to the last segment that
uses it. It can be recomputed only by a span that also makes it; a longer span moves that border.
Spans are renumbered from zero, so equal blocks give equal problems and are solved once.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import accumulate, chain
from typing import NamedTuple

import networkx as nx
import numpy as np

from ..ir.actions import KEEP, SavedTensorAction
from ..ir.graph import Storage, ops_of, readers_of
from ..ir.problem import Problem, Profile
from ..lower.problem import Lowered

# A cut is no wider than any other within this many ops.
_REACH = 24
_SHORTEST = 4
_LONGEST = 80
# Copies come in bursts, so a link that is loaded further than this stalls.
_LINK_LOAD = 0.7


class Place(NamedTuple):
    """Where a span is. It covers the segments from `first` to just before `end`."""

    first: int
    end: int
    nodes: list[int]
    """The whole problem's number for each of its nodes."""
    fixed: Profile
    """Memory in its windows that neither its own choices nor an earlier span's change."""
    form: Hashable
    """Places of one form have equal spans. It is far quicker to find than the span."""


@dataclass
class Span:
    problem: Problem
    turn: int
    """The one op index that stands for all the time between its forward and its backward."""
    segments: tuple[int, ...]
    """Where each of its segments starts, in its own op indices."""
    owners: tuple[int, ...]
    """For each node, the segment that it belongs to, counted from `first`."""
    fixed: Profile

    def crossings(self) -> list[set[int]]:
        """For each inner border, the recomputable nodes that are made before it and used after."""
        problem = self.problem
        born = {value.node: value.born for value in reversed(problem.values)}
        crossing: list[set[int]] = [set() for _ in self.segments[1:]]
        for number, node in enumerate(problem.nodes):
            if node.can_replay:
                made = bisect_right(self.segments, born[number])
                for border in crossing[made - 1 : self.owners[number]]:
                    border.add(number)
        return crossing


class Segments:
    def __init__(self, lowered: Lowered) -> None:
        problem, storages = lowered.problem, lowered.storages
        forward, backward_start = lowered.forward
        uses = [_forward_uses(storage, forward) for storage in storages]
        made = [(u, s.nbytes) for u, s in zip(uses, storages, strict=True) if s.made_by_step]
        merged = {op.op_index for op in ops_of(lowered.trace.graph) if op.is_merged}
        self.forward = [forward.start, *_cuts(made, forward, merged), forward.stop]
        self.count = len(self.forward) - 1
        self._born = [self._segment_at(use[0]) for use in uses]
        self._owner = [self._segment_at(use[-1]) for use in uses]

        # A save belongs to the op before or after it: take whichever uses the node.
        opens = [problem.op_count] * (self.count + 1)
        for storage, use in zip(storages, uses, strict=True):
            for save in storage.saves if storage.made_by_step else ():
                later = [op_index for op_index in save.unpacked if op_index >= backward_start]
                if save.in_forward and later:
                    before = use[max(0, bisect_right(use, save.packed - 1) - 1)]
                    end = 1 + self._segment_at(save.packed if save.packed in use else before)
                    opens[end] = min(opens[end], *later)
        self.backward = list(accumulate(opens, min))
        """The span from a to b is differentiated from `backward[b]` to `backward[a]`."""

        self.graphs = 1 + lowered.other_graphs
        self._fixed = lowered.floor
        self._fixed[-1] = 0  # The optimizer's step is priced with the states.
        # A span's copies hide behind its own compute. The window absorbs what runs over.
        self._clock = lowered.clock if lowered.window else np.zeros_like(lowered.clock)
        # The last copies are freed at a change of module, so nothing hides after the last one.
        self._last_change = max(lowered.changes_of_scope, default=0)
        self.problem = self._with_shared_sources_held(problem, uses)
        self._values_of: list[list[int]] = [[] for _ in problem.nodes]
        for number, value in enumerate(problem.values):
            self._values_of[value.node].append(number)
        self._needs = [set(own) for _, own in _rebuilding_graph(problem).adjacency()]
        self._saved_in: list[list[int]] = [[] for _ in range(self.count)]
        for number, node in enumerate(problem.nodes):
            if node.releases:
                self._saved_in[self._owner[number]].append(number)
        self._crossing = self._saves_of_later_segments()
        self._replays = [node.can_replay for node in self.problem.nodes]
        self._forms: dict[Hashable, int] = {}
        self._traits = [self._traits_of(number) for number in range(len(problem.nodes))]
        self._ends = np.array([self._born, self._owner], np.int64)

    @cached_property
    def turn_bytes(self) -> int:
        """The peak between the last segment's forward and backward, besides what the spans hold."""
        # A graph that is retained, or another call's, is there whole throughout backward.
        is_retained = self.graphs > 1 or any(node.evictions for node in self.problem.nodes)
        end = self.backward[0 if is_retained else -1]
        return int(self._fixed[self.forward[-1] : end].max(initial=0))

    def _segment_at(self, op_index: int) -> int:
        return min(bisect_right(self.forward, op_index) - 1, self.count - 1)

    def _with_shared_sources_held(self, problem: Problem, uses: list[list[int]]) -> Problem:
        """Count a mask that every layer reads once, instead of once in each span."""
        nodes, values = list(problem.nodes), list(problem.values)
        for number, node in enumerate(problem.nodes):
            readers = sorted({self._segment_at(op_index) for op_index in uses[number][1:]})
            if len(readers) >= 3 and not node.releases:
                value, end = values[node.final], self.backward[readers[0]]
                self._fixed[value.until : end] += node.nbytes
                values[node.final] = value._replace(until=max(value.until, end))
                nodes[number] = node._replace(allowed=(KEEP,))
        return problem._replace(nodes=tuple(nodes), values=tuple(values))

    def _saves_of_later_segments(self) -> list[list[int]]:
        """For each border, the saved nodes that were made before it and belong after it."""
        crossing: list[list[int]] = [[] for _ in range(self.count + 1)]
        for number, node in enumerate(self.problem.nodes):
            for border in range(self._born[number], self._owner[number]) if node.releases else ():
                crossing[border + 1].append(number)
        return crossing

    def _traits_of(self, number: int) -> tuple[int, list[int], list[int]]:
        """A number for what is the same about a node anywhere, its op indices, and its values."""
        problem, own = self.problem, self._values_of[number]
        node, values = problem.nodes[number], [problem.values[value] for value in own]
        ops = [problem.ops[value.op] for value in values if value.op >= 0]
        form = (
            node.nbytes, node.allowed, node.watch_seconds, len(node.releases), len(node.unpacks),
            len(node.evictions),
            tuple(p._replace(value=[*own, -1].index(p.value)) for p in node.packed_costs),
            tuple(value.op >= 0 for value in values),
            tuple((len(op.reads), len(op.makes), len(op.overwrites), *op[4:]) for op in ops),
        )  # fmt: skip
        times = [*node.releases, *node.unpacks, *node.evictions]
        times += [op_index for value in values for op_index in (value.born, value.until)]
        linked = [v for op in ops for v in (*op.reads, *op.makes, *chain(*op.overwrites))]
        return self._forms.setdefault(form, len(self._forms)), times, own + linked

    def place(self, first: int, end: int) -> Place:
        whole, nodes = self.problem, sorted(self._reach(first, end))
        start, stop = self.forward[first], self.forward[end]
        opens, closes = self.backward[end], self.backward[first]
        turn = stop - start
        fixed = np.concatenate([self._fixed[start:stop], [0], self._fixed[opens:closes]])
        for node in map(whole.nodes.__getitem__, self._crossing[end]):
            since, until = whole.values[node.final].until, max(node.releases)
            fixed[turn + 1 + max(0, since - opens) : turn + 1 + max(0, until - opens)] += (
                node.nbytes
            )

        traits = [self._traits[number] for number in nodes]
        times = np.array([op_index for _, own, _ in traits for op_index in own], np.int64)
        later = np.where(times < opens, -1, turn + 1 + np.minimum(times, closes) - opens)
        own = {
            v: at for at, v in enumerate(sorted(chain(*map(self._values_of.__getitem__, nodes))))
        }
        form = (
            tuple([form for form, _, _ in traits]),
            np.where(times < stop, np.maximum(0, times - start), later).tobytes(),
            tuple([own.get(value) for _, _, values in traits for value in values]),
            np.clip(self._ends[:, nodes] - first, -1, end - first).tobytes(),
            (self._ends[0, nodes] == self._ends[1, nodes]).tobytes(),
            tuple(op_index - start for op_index in self.forward[first : end + 1]),
            len(fixed),
            self._hidden_seconds(first, end),
        )
        return Place(first, end, nodes, fixed, form)

    def _hidden_seconds(self, first: int, end: int) -> tuple[float, float]:
        start, stop = self.forward[first], self.forward[end]
        return (
            _seconds(self._clock, start, max(start, min(stop, self._last_change))),
            _seconds(self._clock, self.backward[end], self.backward[first]),
        )

    def span(self, place: Place) -> Span:
        whole, first, end = self.problem, place.first, place.end
        start, stop = self.forward[first], self.forward[end]
        opens, closes = self.backward[end], self.backward[first]
        turn, op_count = stop - start, stop - start + 1 + closes - opens

        def local(op_index: int, round_up: bool = False) -> int:
            if op_index < stop:
                return max(0, op_index - start)
            return (
                turn + round_up if op_index < opens else min(turn + 1 + op_index - opens, op_count)
            )

        @cache
        def allowed(number: int) -> tuple[SavedTensorAction, ...]:
            if self._owner[number] >= end:
                return (KEEP,)
            legal = whole.nodes[number].allowed
            if legal[0].replays and self._born[number] != self._owner[number]:
                legal = (KEEP, *legal)  # Even in a pinned module, replays must start somewhere.
            return (
                legal
                if self._born[number] >= first
                else tuple(action for action in legal if not action.replays)
            )

        node_at = {number: at for at, number in enumerate(place.nodes)}
        rebuilt = (number for number in node_at if any(a.replays for a in allowed(number)))
        op_numbers = {whole.values[value].op for n in rebuilt for value in self._values_of[n]}
        numbers = [value for number in node_at for value in self._values_of[number]]
        value_at = {number: at for at, number in enumerate(numbers)}
        op_at = {number: at for at, number in enumerate(sorted(op_numbers))}
        nodes, values, ops = [], [], []
        for number in node_at:
            node, own = whole.nodes[number], self._owner[number] < end
            nodes.append(
                node.renumbered(value_at)._replace(
                    releases=tuple(local(op_index, True) for op_index in node.releases)
                    if own
                    else (),
                    unpacks=tuple(local(t) for t in node.unpacks if own and t >= opens),
                    allowed=allowed(number),
                    evictions=tuple(local(op_index, True) for op_index in node.evictions if own),
                )
            )
            for value in map(whole.values.__getitem__, self._values_of[number]):
                is_final = value is whole.values[node.final]
                until = value.until if own or not is_final else max(value.until, *node.releases, 0)
                values.append(
                    value._replace(
                        node=node_at[number],
                        op=op_at.get(value.op, -1),
                        born=local(value.born),
                        until=local(until),
                    )
                )
        for op in map(whole.ops.__getitem__, op_at):
            ops.append(op.renumbered(value_at)._replace(op_index=local(op.op_index)))

        problem = whole._replace(
            nodes=tuple(nodes),
            values=tuple(values),
            ops=tuple(ops),
            op_count=op_count,
            hidden_seconds=self._hidden_seconds(first, end),
        )
        segments = tuple(op_index - start for op_index in self.forward[first:end])
        owners = tuple(min(self._owner[number], end) - first for number in node_at)
        return Span(problem, turn, segments, owners, place.fixed)

    def _reach(self, first: int, end: int) -> set[int]:
        """The span's saved nodes, and those that could take part in rebuilding them."""
        found = set(chain(*self._saved_in[first:end]))
        waiting = list(found)  # This runs for every span, for which networkx is too slow.
        for number in waiting:
            if self._replays[number] and self._born[number] >= first and self._owner[number] < end:
                waiting += (new := self._needs[number] - found)
                found |= new
        return found


def _forward_uses(storage: Storage, forward: range) -> list[int]:
    """The op indices of the ops that make or read it."""
    maker = [storage.node.meta["op"]] if "op" in storage.node.meta else []
    return [op.op_index for op in (*maker, *readers_of(storage)) if op.op_index in forward]


def _rebuilding_graph(problem: Problem) -> nx.DiGraph[int]:
    """An edge leads from each node to those that its ops read or also make."""
    graph: nx.DiGraph[int] = nx.empty_graph(len(problem.nodes), nx.DiGraph)
    for op in problem.ops:
        touched = [problem.values[value].node for value in (*op.reads, *op.results)]
        graph.add_edges_from((problem.values[v].node, n) for v in op.results for n in touched)
    return graph


def _seconds(clock: Profile, start: int, end: int) -> float:
    return _LINK_LOAD * int(clock[end] - clock[start]) / 1e9


def _cuts(made: list[tuple[list[int], int]], forward: range, merged: set[int]) -> list[int]:
    """Op indices before which few tensors, and then few bytes, are in flight.

    The rule looks at nearby ops alone, so equal layers are cut alike whatever modules they use.
    No cut follows one of the `merged` ops, whose work is not done yet.
    """
    start, op_count = forward.start, len(forward)
    changes = np.zeros((2, op_count + 1), np.int64)
    for use, nbytes in made:
        changes[:, use[0] - start + 1] += 1, nbytes
        changes[:, use[-1] - start + 1] -= 1, nbytes
    count, width = np.cumsum(changes, axis=1)
    count[0] = count[-1] = len(made) + 1  # The ends are cuts already, and must not outshine others.

    def around(op_index: int, reach: int) -> slice:
        return slice(max(0, op_index - reach), op_index + reach + 1)

    def is_narrow(op_index: int) -> bool:
        near = around(op_index, _REACH)
        before, after = count[near.start : op_index + 1].min(), count[op_index : near.stop].min()
        return bool(
            count[op_index] <= max(before, after) and count[op_index] <= min(before, after) + 1
        )

    narrow = np.array([is_narrow(op_index) for op_index in range(op_count + 1)])
    width = np.where(narrow, width, np.iinfo(np.int64).max)
    cuts = [0]
    for op_index in range(1, op_count - _SHORTEST + 1):
        thinnest = (
            narrow[op_index] and width[op_index] <= width[around(op_index, _SHORTEST - 2)].min()
        )
        since = op_index - cuts[-1]
        is_due = (thinnest and since >= _SHORTEST) or since >= _LONGEST
        if is_due and start + op_index - 1 not in merged:
            cuts.append(op_index)
    return [start + cut for cut in cuts[1:]]
