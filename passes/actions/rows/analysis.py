"""Follow a traced graph as a running step would, to see which ops it defers and when they run."""

from __future__ import annotations

import functools
import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from ...devices.base import Device
from ...introspect.ops import OPS
from ...ir.graph import NEVER, Op, Storage, Trace, forward_at
from ...ir.names import module_of, node_name
from .likelihood import unreduced
from .matcher import Found, RowsCall
from .nodes import passes_gradients_on
from .program import Program, programs_for
from .steps import Result, Site, Situation, Step, defer, waits

if TYPE_CHECKING:
    from ...trace.autograd import NodeRun

Loss = tuple[Site, Callable[[Op], bool]]
"""With whether deferring may start from an op."""


@dataclass(eq=False)
class Source:
    storage: Storage
    op_index: int
    """Of the op that reads it."""
    released: int | None
    """In a forward, the op index from which the plan's hooks hold it."""
    until: int = 0
    """The op index from which nothing that is deferred needs it."""


class Computation(NamedTuple):
    op_index: int
    """It happens during this op, or right after it."""
    program: Program
    sources: list[Source]
    made: list[tuple[Storage, int]]
    """With the op that gave each its content."""
    cause: str
    """The op that needs all rows, if any."""


@dataclass
class Outcome:
    deferred: dict[int, Site] = field(default_factory=dict)
    """By op index."""
    spared: dict[Storage, Site] = field(default_factory=dict)
    """Those that are never made."""
    computations: list[Computation] = field(default_factory=list)
    sources: list[Source] = field(default_factory=list)
    held: dict[Storage, int] = field(default_factory=dict)
    """What a deferred tensor that autograd saves has become, and until when that holds it."""


@dataclass(eq=False)
class _Region:
    site: Site
    first_node: int
    call: RowsCall | None = None
    gradients: list[Storage] = field(default_factory=list)


class _Content(NamedTuple):
    result: Result
    site: Site
    released: int | None


def start_of(op: Op) -> str:
    assert op.call
    return node_name(module_of(op.scope), OPS[op.call.op].label)


def follow(
    trace: Trace,
    found: Found,
    ops: Sequence[Op],
    device: Device,
    losses: Sequence[Loss] = (),
    tiles: Iterable[tuple[RowsCall, Site]] = (),
    most_runs: float = math.inf,
) -> Outcome:
    """`ops` are consecutive, and need not be all.

    The outcome is empty if the deferred ops come to run over `most_runs` times each, on average.
    """
    return _Follower(trace, found, device, losses, tiles).run(ops, most_runs)


class _Follower:
    def __init__(
        self,
        trace: Trace,
        found: Found,
        device: Device,
        losses: Sequence[Loss],
        tiles: Iterable[tuple[RowsCall, Site]],
    ) -> None:
        self._trace, self._found, self._device, self._losses = trace, found, device, losses
        self._tiles = {c.op_indices.start: _Region(site, c.first_node, c) for c, site in tiles}
        self._outcome, self._pending = Outcome(), dict[Storage, _Content]()
        self._tile: _Region | None = None
        self._calls: dict[int, _Region] = {}
        self._inside: dict[int, _Region] = {}
        """By sequence number, the autograd nodes whose ops were deferred."""
        self._running: tuple[_Region, range, bool] | None = None
        """In backward: the node's region, its own ops, and whether those may start."""
        self._gated: list[_Region] = []
        self._read: set[Storage] = set()
        self._until: dict[Step, int] = defaultdict(int)
        self._number, self._instructions = -1, 0

    def run(self, ops: Sequence[Op], most_runs: float) -> Outcome:
        runs = deque(self._found.runs if ops and ops[-1].is_backward else ())
        for op in ops:
            while runs and runs[0].start <= op.op_index:
                self._enter_node(runs.popleft(), op.op_index - 1)
            if op.is_backward:
                self._in_backward(op)
            else:
                self._in_forward(op)
            if self._instructions > most_runs * max(1, len(self._outcome.deferred)):
                return Outcome()
        last = ops[-1].op_index if ops else 0
        while runs:
            self._enter_node(runs.popleft(), last)
        self._open_gates(-1, last)
        for storage in [
            s for s in self._pending if s.kind != "activations" and s not in self._read
        ]:
            if storage in self._pending:  # It is a leaf's gradient.
                self._compute([storage], self._pending[storage].result.step.op_index)
        for storage, content in self._pending.items():
            self._outcome.spared[storage] = content.site
            end = max([storage.freed, *(save.released for save in storage.saves)])
            self._keep(content.result.step, end)
        self._find_how_long_sources_live()
        return self._outcome

    def _in_forward(self, op: Op) -> None:
        at, trace, found = op.op_index, self._trace, self._found
        tile = self._tile = self._tile or self._tiles.get(at)
        is_custom = at in found.in_custom_functions
        is_first = op.sequence_number > self._number or is_custom
        self._number = max(self._number, op.sequence_number)
        if op.call and (tile or self._losses):
            is_seen = at not in found.hidden and (tile or not is_custom)
            region, may_start = self._region_of(op) if is_seen else (None, False)
            if self._step(op, region, may_start) and region and is_first:
                self._inside[op.sequence_number] = region
        elif not op.call and op.makes:  # It works on sparse tensors.
            self._compute(op.reads, at - 1)
        if tile and tile.call and at + 1 == tile.call.op_indices.stop:
            self._compute(tile.call.outputs, at)
            self._tile = None
        if at + 1 == trace.forward_end:
            returned = (s for s in found.outputs if s in self._pending)
            self._compute([s for s in returned if self._pending[s].site.is_exact], at)

    def _region_of(self, op: Op) -> tuple[_Region | None, bool]:
        if (tile := self._tile) and tile.call:
            return tile, tile.call.input in op.reads
        starting = [site for site, starts in self._losses if starts(op)]
        waiting = [self._pending[s].site for s in op.reads if s in self._pending]
        if not (starting or waiting):
            return None, False
        functions = self._found.functions
        start, first_node = functions[bisect_right(functions, (op.op_index, NEVER)) - 1]
        region = _Region((starting or waiting)[0], first_node)
        return self._calls.setdefault(start, region), bool(starting)

    def _enter_node(self, run: NodeRun, before: int) -> None:
        self._open_gates(run.number, before)
        given = [storage for storage in run.gradients if storage in self._pending]
        region, own = self._inside.get(run.number), range(run.start, run.end)
        if region and not run.makes_a_graph:
            self._running = region, own, True
        elif passes_gradients_on(run.kind) and given and self._running:
            self._running = self._running[0], own, False
        else:
            self._compute(given, before)
            self._running = None
        if self._running and self._running[0] not in self._gated:
            self._gated.append(self._running[0])

    def _open_gates(self, number: int, before: int) -> None:
        """Backward is past these regions, so their weights get their gradients."""
        for region in [each for each in self._gated if number < each.first_node]:
            self._gated.remove(region)
            own = (storage for storage in region.gradients if storage in self._pending)
            due = [s for s in own if s not in self._read or s.freed > before + 1]
            if any(self._pending[storage].result.is_summed for storage in due):
                self._compute(due, before)

    def _in_backward(self, op: Op) -> None:
        if not op.call:
            return
        region, own, may_start = self._running or (None, range(0), False)
        if op.op_index in own:
            self._step(op, region, may_start)
        elif op.call.name == "add":  # The engine sums two gradients.
            self._step(op, region, False)
        elif self._pending:
            waiting = (storage for storage in op.reads if storage in self._pending)
            due = [storage for storage in waiting if not self._pending[storage].result.is_summed]
            self._compute(due, op.op_index - 1, op.call.name)

    def _step(self, op: Op, region: _Region | None, may_start: bool) -> bool:
        """Whether the op is deferred."""
        assert op.call
        reads, at, cause = op.reads, op.op_index, OPS[op.call.op].label
        waiting = [self._pending[storage] for storage in reads if storage in self._pending]
        if not (waiting or may_start):
            return False
        if region and op.operands:
            site = min([region.site, *(c.site for c in waiting)], key=lambda s: s.is_exact)
            situation = Situation(site, self._device, op.is_backward, may_start)
            by_row = unreduced(op.call, self._device, site.is_exact)
            operands = [(reads[position], offset) for position, offset in op.operands]
            pending = [
                (self._pending[storage].result, offset) if storage in self._pending else None
                for storage, offset in operands
            ]
            source_of = functools.partial(self._source, op, [storage for storage, _ in operands])
            step = defer(by_row or op.call, pending, situation, source_of)
            if step and (by_row or len(step.results) == len(op.makes + op.writes)):
                region.site = region.site if op.is_backward else site
                self._join(op, step, region, situation, bool(by_row))
                return True
        self._compute(reads, at - 1, cause)
        return False

    def _join(self, op: Op, step: Step, region: _Region, now: Situation, is_due: bool) -> None:
        step.op_index, self._outcome.deferred[op.op_index] = op.op_index, now.site
        self._read.update(op.reads)
        made = dict(zip(op.makes + op.writes, step.results, strict=False))
        for storage, result in made.items():
            if earlier := self._pending.get(storage):
                self._keep(earlier.result.step, op.op_index + 1)
            self._pending[storage] = _Content(result, now.site, self._release_of(op))
            self._read.discard(storage)
        region.gradients += made if op.is_backward else ()
        due = (s for s in op.makes if s in made and (is_due or not waits(made[s], now)))
        self._compute(due, op.op_index, is_wrapped=False)

    def _release_of(self, op: Op) -> int | None:
        own = forward_at(self._trace, op.op_index).op_indices
        if op.is_backward or op.op_index not in own:
            return None
        return self._tile.call.op_indices.stop if self._tile and self._tile.call else own.stop

    def _source(self, op: Op, storages: list[Storage], position: int) -> Source:
        assert op.call
        self._compute(storages[position : position + 1], op.op_index - 1, OPS[op.call.op].label)
        self._outcome.sources.append(Source(storages[position], op.op_index, self._release_of(op)))
        return self._outcome.sources[-1]

    def _compute(
        self, storages: Iterable[Storage], at: int, cause: str = "", is_wrapped: bool = True
    ) -> None:
        contents = {s: self._pending.pop(s) for s in list(storages) if s in self._pending}
        by_result = {content.result: storage for storage, content in contents.items()}
        for results, program, sources in programs_for(by_result):
            made = [(by_result[result], result.step.op_index) for result in results]
            when = max(at, *(op_index for _, op_index in made))
            self._outcome.computations.append(Computation(when, program, sources, made, cause))
            self._instructions += len(program.instructions)
            for result in results:
                self._keep(result.step, when + 1)
        for storage, content in contents.items():
            if is_wrapped and storage.saves and content.released:
                self._outcome.held[storage] = content.released

    def _keep(self, step: Step, until: int) -> None:
        self._until[step] = max(self._until[step], until)

    def _find_how_long_sources_live(self) -> None:
        steps = list(seen := set(self._until))
        for step in steps:
            earlier = {o.origin.step for o in step.operands if isinstance(o.origin, Result)}
            steps += earlier - seen
            seen |= earlier
        for step in sorted(steps, key=lambda each: -each.order):
            for origin, *_ in step.operands:
                if isinstance(origin, Result):
                    self._keep(origin.step, self._until[step])
                elif origin:
                    origin.until = max(origin.until, self._until[step])
