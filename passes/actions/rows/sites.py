"""Find the losses that can be sliced, and the modules that can be tiled, in a traced graph."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cost_models.hardware import Hardware

from ...devices import device_at
from ...introspect.ops import OPS
from ...introspect.tensors import is_small_constant
from ...ir.graph import (
    Cost,
    Op,
    Storage,
    Trace,
    costs_of,
    forward_at,
    ops_of,
    readers_of,
    results_of,
)
from ...ir.names import enclosing, module_in, node_name
from ...lower.problem import host_share
from .analysis import Outcome, Source, follow, start_of
from .cost import seconds_of
from .matcher import Found, RowsCall
from .nodes import HEAD, LOSS, TILES
from .rules import arguments_of, splits_of
from .steps import Site

# A loss over classes has one of these.
_OVER_CLASSES = ("_log_softmax", "_softmax", "logsumexp", "exp")
# A result with less than this share of its operands' bytes carries none of their rows on.
_NARROW = 0.2
_FEWEST_SLICES, _USUAL_SLICES, _MOST_SLICES = 8, 32, 128
# What slices may add to the time of their ops.
_AFFORDABLE = 0.05
# A CPU passes over each slice several times, which costs least while it stays in a core's cache.
_CACHED_BYTES = 768 << 10
_LEAST_TOKENS = 16
# A loss's ops run once or twice each. A recurrence would start over for each of its results.
_MOST_RUNS = 8


@dataclass(frozen=True)
class Candidate:
    """A loss, its head, or a module."""

    name: str
    saved_bytes: int
    """Of what it would never make."""
    flops: int
    rows: tuple[int, int]
    """In the slices that cost least time, and in the finest."""
    refusal: str | None = None
    is_wide: bool = True
    """It makes tensors with more elements than it is given."""


@dataclass(frozen=True)
class LossCandidate:
    loss: Candidate
    width: int
    tokens: int
    starts: frozenset[str]
    whole: frozenset[str]
    op_indices: Sequence[int]
    in_forward: bool
    head_starts: frozenset[str]


class Sites:
    def __init__(self, trace: Trace, found: Found, hardware: Hardware) -> None:
        self._trace, self._found, self._hardware = trace, found, hardware
        self._ops = ops_of(trace.graph)

    def follow(
        self,
        losses: Iterable[tuple[Site, Collection[str]]] = (),
        tiles: Iterable[tuple[RowsCall, Site]] = (),
        ops: Sequence[Op] | None = None,
        outside: bool = False,
        most_runs: float = math.inf,
    ) -> Outcome:
        """With `outside`, as if the loss function were a part of the forward."""

        def starting(site: Site, starts: Collection[str]) -> Callable[[Op], bool]:
            return lambda op: (
                (outside or self._is_in_a_forward(op))
                and start_of(op) in starts
                and bool(op.call and any(site.width in spec.shape for spec in op.call.inputs))
            )

        own = [(site, starting(site, starts)) for site, starts in losses]
        device = device_at(self._hardware.device)
        return follow(self._trace, self._found, ops or self._ops, device, own, tiles, most_runs)

    def _is_in_a_forward(self, op: Op) -> bool:
        return op.op_index in forward_at(self._trace, op.op_index).op_indices

    # Losses

    @cached_property
    def _last_ops(self) -> list[Op]:
        """Those that no matrix product follows, except by way of narrow results."""
        feeding: set[Storage] = set()
        last = []
        for op in reversed(self._ops):
            if op.call and not op.is_backward:
                least = _NARROW * max((storage.nbytes for storage in op.reads), default=0)
                feeds = any(s in feeding and s.nbytes >= least for s in results_of(op.node))
                if feeds or OPS[op.call.op].is_heavy:
                    feeding.update(op.reads)
                if not feeds and op.op_index not in self._found.hidden:
                    last.append(op)
        return last[::-1]

    @cached_property
    def widths(self) -> list[int]:
        found = []
        for call in (op.call for op in self._last_ops if op.call):
            if call.name in _OVER_CLASSES and len(shape := call.inputs[0].shape) > 1:
                dim = arguments_of(call).get("dim", -1)
                found.append(shape[dim if isinstance(dim, int) else -1])
        return [width for width in dict.fromkeys(found) if width > 1]

    @cached_property
    def losses(self) -> list[LossCandidate]:
        found = (self._loss(width, is_in) for width in self.widths for is_in in (True, False))
        return [each for each in found if each]

    def _loss(self, width: int, in_forward: bool) -> LossCandidate | None:
        site, wide, heads, named = Site(2, True, width), [], [], self._found.cross_entropies
        for op in (op for op in self._last_ops if self._is_in_a_forward(op) == in_forward):
            if op.call and (op.op_index in named or any(splits_of(op.call))):
                if OPS[op.call.op].is_heavy:
                    heads += [op] * any(map(site.is_wide, op.call.outputs))
                elif any(map(site.is_wide, op.call.inputs)):
                    wide.append(op)
        if not any(op.call and op.call.name in _OVER_CLASSES for op in wide):
            return None
        anywhere = site, set(map(start_of, wide))
        free = self.follow([anywhere], outside=not in_forward, most_runs=_MOST_RUNS)
        first = {source.op_index for source in free.sources if self._is_wide(source, site)}
        starts = frozenset(start_of(op) for op in wide if op.op_index in first)
        last = wide[-1].scope if in_forward else "loss_fn"
        name = next(
            (named[op.op_index] for op in wide if in_forward and op.op_index in named), None
        )
        specs = [spec for op in wide if op.call for spec in op.call.inputs if site.is_wide(spec)]
        tokens, widest = max(s.numel for s in specs) // width, max(s.dense_bytes for s in specs)
        cached = widest // _CACHED_BYTES if self._hardware.kind.is_host else 0
        if not starts:
            return None
        return LossCandidate(
            self._candidate(name or node_name(last, LOSS), free, tokens, cached),
            width,
            tokens,
            starts,
            frozenset(filter(None, (each.cause for each in free.computations))),
            [op.op_index for op in wide],
            in_forward,
            frozenset(map(start_of, heads)),
        )

    def _is_wide(self, source: Source, site: Site) -> bool:
        op = self._ops[source.op_index]
        pairs = zip(op.call.inputs if op.call else (), op.operands, strict=False)
        return any(site.is_wide(s) and op.reads[at] is source.storage for s, (at, _) in pairs)

    def _candidate(self, name: str, outcome: Outcome, tokens: int, cached: int = 0) -> Candidate:
        costs, host = self._costs, (self._hardware, self._record_seconds)
        prices = [seconds_of(c.program, costs, *host) for c in outcome.computations]
        whole, per_slice = (sum(price[part] for price in prices) for part in (0, 1))
        affordable = int(_AFFORDABLE * whole / max(per_slice, 1e-9))
        count = min(_MOST_SLICES, max(_FEWEST_SLICES, min(_USUAL_SLICES, affordable), cached))
        return Candidate(
            name,
            sum(storage.nbytes for storage in outcome.spared if storage.saves)
            or max((storage.nbytes for storage in outcome.spared), default=0),
            sum(costs[at].flops for at in outcome.deferred if not self._ops[at].is_backward),
            (max(2, math.ceil(tokens / count)), max(2, math.ceil(tokens / _MOST_SLICES))),
            self._refusal(outcome),
        )

    @cached_property
    def _costs(self) -> list[Cost]:
        return costs_of(self._trace.graph)

    @cached_property
    def _record_seconds(self) -> float:
        return host_share(self._costs, self._hardware) * self._hardware.record_seconds

    def _refusal(self, outcome: Outcome) -> str | None:
        made = [storage for each in outcome.computations for storage, _ in each.made]
        for storage in (*outcome.spared, *made):
            if storage.is_exposed or storage.rebound is not None:
                return "code outside the dispatcher uses a tensor that it would not make"
        if any(self._ops[at].side_stream for at in outcome.deferred):
            return "it runs on another CUDA stream than the step's"
        for source in outcome.sources:
            storage, lives = source.storage, range(source.op_index + 1, source.until)
            writers = (op for op in readers_of(storage) if storage in op.writes)
            is_changed = any(op.op_index in lives and not op.is_backward for op in writers)
            if is_changed and not is_small_constant(storage.nbytes):
                return "its input is changed in place afterwards"
            if storage.made_by_step and storage.is_exposed and storage.must_keep:
                return "code outside the dispatcher may overwrite its input"
        return None

    # Tiles

    @cached_property
    def heads(self) -> dict[int, Candidate]:
        """By its loss's width, each head whose logits need never be whole."""
        found = {}
        for each in self.losses:
            if each.in_forward and each.head_starts:
                site = Site(2, False, each.width)
                outcome = self.follow([(site, each.starts | each.head_starts)])
                heads = (op for op in self._last_ops if start_of(op) in each.head_starts)
                logits = [s for op in heads for s in op.makes if s in outcome.spared]
                if logits and (made := logits[0].node.meta["op"].call):
                    name = node_name(module_in(min(each.head_starts)), HEAD)
                    tokens = made.outputs[0].numel // each.width
                    found[each.width] = self._candidate(name, outcome, tokens)
        return found

    @cached_property
    def _calls(self) -> dict[str, list[RowsCall]]:
        calls = defaultdict(list)
        for call in self._found.calls:
            calls[call.path].append(call)
        return calls

    def tiles(self, path: str, rows: int) -> list[tuple[RowsCall, Site]]:
        own = (call for call in self._calls.get(path, ()) if call.op_indices)
        return [(call, Site(rows, False, tokens=math.prod(call.shape[:-1]))) for call in own]

    @cached_property
    def modules(self) -> dict[str, Candidate]:
        """By path, the outermost that are row-wise until they return, or until their last ops."""
        in_losses = {at for each in self.losses for at in each.op_indices}
        heads = {module_in(start) for each in self.losses for start in each.head_starts}
        taken = {outer for head in heads for outer in (head, *enclosing(head))}
        found: dict[str, Candidate] = {}
        for path in sorted(self._calls.keys() - taken, key=lambda each: each.count(".")):
            calls = self.tiles(path, 2)
            is_apart = not any(at in call.op_indices for call, _ in calls for at in in_losses)
            if calls and is_apart and found.keys().isdisjoint(enclosing(path)):
                own = [self._tiled(call, site) for call, site in calls]
                if all(own):
                    found[path] = max(filter(None, own), key=lambda each: each.saved_bytes)
        return found

    def _tiled(self, call: RowsCall, site: Site) -> Candidate | None:
        ops = self._ops[call.op_indices.start : call.op_indices.stop]
        if site.tokens < _LEAST_TOKENS or not self._found.hidden.isdisjoint(call.op_indices):
            return None
        outcome, elements = self.follow(tiles=[(call, site)], ops=ops), math.prod(call.shape)
        if len(outcome.computations) != 1 or not outcome.spared:
            return None
        (only,) = outcome.computations
        made = max(only.program.result(slot).spec.numel for slot in only.program.wanted)
        widest = max(r.spec.numel for each in only.program.instructions for r in each.form.results)
        rest = (op for op in ops if op.op_index > only.op_index and op.call)
        if any(OPS[op.call.op].is_heavy for op in rest if op.call):
            return None
        spared = [storage.nbytes for storage in outcome.spared]
        if 2 * sum(spared) < call.input.nbytes or only.program.rows < site.tokens:
            return None
        candidate = self._candidate(node_name(call.path, TILES), outcome, site.tokens)
        is_wide = widest > max(elements, made)
        return None if candidate.refusal else replace(candidate, is_wide=is_wide)
