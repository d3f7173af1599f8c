"""The states of a step as nodes, and the memory and time that go with offloading some."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import permutations
from statistics import median
from typing import NamedTuple

import numpy as np

from cost_models.hardware import Hardware
from cost_models.optimizer import OptimizerMemory

from ...ir.actions import KEEP
from ...ir.graph import NEVER, Storage, Trace, is_written, readers_of, storages_in
from ...ir.names import node_name, split_name
from ...ir.problem import LastingCost, Moved, Profile
from .nodes import GRADIENTS, OFFLOADED, OPTIMIZER_STATE, OUTPUT, PAGE_BYTES, WEIGHTS, state_kind

_SHOWN_AS = {
    WEIGHTS: "parameters",
    GRADIENTS: "gradients",
    OPTIMIZER_STATE: "optimizer state",
    OUTPUT: "held output",
}
# The prefetcher holds the block in use, the next one, and the last one if that was written.
_LOADS_READ, _LOADS_WRITTEN = 2, 3
# Assumptions: a hidden copy costs this share of its time, and an update has this many passes.
_HIDDEN_SHARE, _MICRO_BATCHES = 0.05, 2
# An output below this share of all that is offered or made is not worth a decision.
_LEAST_OUTPUT = 0.002
_MOST_STEPS = 128


class Update(NamedTuple):
    """An optimizer's step in more detail, for plans that offload states."""

    state: dict[str, list[int]]
    """By block, the size of each tensor."""
    in_buckets: OptimizerMemory | None
    """If it can step a few parameters at a time."""
    bucket_bytes: tuple[int, ...]
    """The weights in each bucket, from the largest down."""
    bucket_state_bytes: tuple[int, ...]
    are_gradients_in_buffers: bool = False
    """They are views of DDP's buckets, or of what FSDP has reduced, and so cannot leave."""


class State(NamedTuple):
    name: str
    kind: str
    parts: tuple[tuple[int, int], ...]
    """The bytes of each storage, and the op index from which it can be offloaded."""
    nbytes: int
    host_bytes: int
    reused_bytes: int
    """Of weights, those that are trained. Of an output, what the loss and backward read."""
    allowed: tuple[bool, ...] = (False, True)
    """Whether it may be kept (False) and offloaded (True)."""


class _Stalls(NamedTuple):
    """How long a pass waits for the link, in seconds."""

    forward: float
    first_backward: float
    further_backward: float
    """One that adds to gradients, which it must copy in."""
    waits_for_gradients: bool
    """It is faster to copy them in when they are needed than one block ahead."""


class _Sums(NamedTuple):
    """Bytes, by the kind of state."""

    total: Counter[str]
    largest: Counter[str]
    reused: Counter[str]
    on_the_host: Counter[str]


@dataclass
class LoweredStates:
    """A `Lasting`."""

    nodes: list[State]
    hardware: Hardware
    update: Update | None
    accumulates: bool
    compute_seconds: tuple[float, float]
    """Of forward and backward."""

    @property
    def names(self) -> list[str]:
        return [node.name for node in self.nodes]

    @cached_property
    def nbytes(self) -> int:
        return sum(node.nbytes for node in self.nodes)

    def selections(self) -> Iterator[Moved]:
        return _selections(self.nodes)

    @property
    def fetches(self) -> bool:
        """The CPU computes on a mapped file as it does on any memory."""
        return not self.hardware.kind.is_host

    def saving(self, moved: Iterable[int], op_count: int) -> dict[str, Profile]:
        changes: dict[str, Profile] = defaultdict(lambda: np.zeros(op_count, np.int64))
        for node in map(self.nodes.__getitem__, moved):
            for nbytes, op_index in node.parts:
                changes[_SHOWN_AS[node.kind]][min(op_index, op_count - 1)] += nbytes
        return {kind: np.cumsum(change) for kind, change in changes.items()}

    def _sums(self, moved: Iterable[int]) -> _Sums:
        total, largest, reused, on_the_host = sums = _Sums(*(Counter() for _ in _Sums._fields))
        for node in map(self.nodes.__getitem__, moved):
            total[node.kind] += node.nbytes
            reused[node.kind] += node.reused_bytes
            largest[node.kind] = max(largest[node.kind], node.nbytes)
            on_the_host[node.kind] += node.host_bytes
        return sums

    def cost(self, moved: Iterable[int], fetch_seconds: float = 0.0) -> LastingCost:
        total, largest, reused, on_the_host = self._sums(moved)
        during, in_update = transit = self._transit(total, largest, reused[WEIGHTS])
        seconds, freed = self._seconds(total, reused, fetch_seconds), total.total()
        return LastingCost(during - freed, in_update - freed, seconds, on_the_host.total(), transit)

    def _transit(self, total: Counter[str], largest: Counter[str], trained: int) -> tuple[int, int]:
        update, during = self.update, 0
        if self.fetches:
            during = min(total[WEIGHTS], _LOADS_READ * largest[WEIGHTS])
            during += min(total[GRADIENTS], _LOADS_WRITTEN * largest[GRADIENTS])
        if not (update and update.in_buckets):  # Its first step makes all state on the device.
            return during, total[OPTIMIZER_STATE]
        loads = _LOADS_WRITTEN * self.fetches
        state = min(total[OPTIMIZER_STATE], sum(update.bucket_state_bytes[: max(1, loads)]))
        others = (
            min(nbytes, sum(update.bucket_bytes[:loads])) for nbytes in (trained, total[GRADIENTS])
        )
        return during, state + sum(others)

    def waits_for_gradients(self, moved: Iterable[int], fetch_seconds: float) -> bool:
        stalls = self._stalls(self._sums(moved).total, fetch_seconds)
        return self.fetches and stalls.waits_for_gradients

    @cached_property
    def _seconds_per_byte(self) -> tuple[float, float]:
        """Out, and back."""
        hardware = self.hardware
        return (
            1 / (hardware.offload_bandwidth * hardware.efficiency),
            1 / (hardware.fetch_bandwidth * hardware.efficiency),
        )

    def _seconds(self, total: Counter[str], reused: Counter[str], fetch_seconds: float) -> float:
        out, back = self._seconds_per_byte
        weights, gradients = total[WEIGHTS], total[GRADIENTS]
        passes = _MICRO_BATCHES if self.accumulates else 1
        updated = (reused[WEIGHTS] + gradients + total[OPTIMIZER_STATE]) / passes
        seconds = _HIDDEN_SHARE * (2 * weights * back + gradients * out) + total[OUTPUT] * out
        if not self.fetches:  # What is changed must reach the disk.
            return seconds + updated * out
        # The update has next to no compute to hide behind.
        seconds += updated * max(out, back) + reused[OUTPUT] * back
        stalls = self._stalls(total, fetch_seconds)
        backwards = stalls.first_backward + (passes - 1) * stalls.further_backward
        return seconds + stalls.forward + backwards / passes

    def _stalls(self, total: Counter[str], fetch_seconds: float) -> _Stalls:
        """What is copied in early is read over the link again, to see that it has not changed."""
        (out, back), (forward, backward) = self._seconds_per_byte, self.compute_seconds
        weights, gradients = 2 * total[WEIGHTS] * back, total[GRADIENTS] * back
        spare = max(0.0, backward - fetch_seconds) - weights
        leaving = max(0.0, total[GRADIENTS] * out - backward)
        prefetching = max(leaving, 2 * gradients - spare)
        waiting = max(leaving, gradients + max(0.0, -spare))
        further, waits = min((prefetching, False), (waiting, True))
        return _Stalls(
            forward=max(0.0, weights - forward),
            first_backward=max(leaving, -spare),
            further_backward=further,
            waits_for_gradients=waits,
        )


def state_nodes(
    trace: Trace,
    hardware: Hardware,
    update: Update | None,
    kinds: Collection[str],
    pins: Mapping[str, str],
) -> list[State]:
    members: dict[str, list[Storage]] = defaultdict(list)
    storages = storages_in(trace.graph)
    for storage in storages:
        if storage.group and storage.nbytes > PAGE_BYTES and storage.freed == NEVER:
            members[storage.group].append(storage)
    in_buffers = bool(update and update.are_gradients_in_buffers)
    for block, sizes in update.state.items() if update else ():
        trained = in_buffers or node_name(block, GRADIENTS) in members
        own = [hardware.kind.allocated_bytes(n) for n in sizes if n > PAGE_BYTES and trained]
        members[node_name(block, OPTIMIZER_STATE)] = [Storage(n, "temporaries") for n in own]
    least_output = _LEAST_OUTPUT * sum(s.nbytes for s in storages if s.saves or s.group)

    nodes = []
    for name, own_storages in members.items():
        kind, nbytes = state_kind(name), sum(s.nbytes for s in own_storages)
        if (
            not kind
            or kind not in kinds
            or not nbytes
            or (kind == OUTPUT and nbytes < least_output)
        ):
            continue
        parts = tuple(
            (s.nbytes, max(s.settled, s.born * (kind == GRADIENTS))) for s in own_storages
        )
        host_bytes, reused = sum(-(-n // PAGE_BYTES) * PAGE_BYTES for n, _ in parts), 0
        if kind == WEIGHTS:
            gradients = members.get(node_name(split_name(name)[0], GRADIENTS), ())
            reused = nbytes if in_buffers else min(nbytes, sum(s.nbytes for s in gradients))
        elif kind == OUTPUT:
            reads = sum(op.op_index >= trace.forward_end for op in readers_of(own_storages[0]))
            host_bytes, reused = 2 * host_bytes, nbytes * max(reads, bool(own_storages[0].saves))
        allowed = {KEEP.word: (False,), OFFLOADED: (True,)}.get(pins.get(name, ""), (False, True))
        if kind == WEIGHTS and any(map(is_written, own_storages)):
            allowed = (False,)
        nodes.append(State(name, kind, parts, nbytes, host_bytes, reused, allowed))
    return nodes


def _selections(nodes: list[State]) -> Iterator[Moved]:
    """The beginnings of each order by kind and size. Large blocks need more room to travel."""
    pinned = [number for number, node in enumerate(nodes) if node.allowed == (True,)]
    free = [number for number, node in enumerate(nodes) if len(node.allowed) > 1]
    outputs = sorted((n for n in free if nodes[n].kind == OUTPUT), key=lambda n: -nodes[n].nbytes)
    blocks = [number for number in free if nodes[number].kind != OUTPUT]
    sizes = {
        n.kind: [m.nbytes for m in nodes if m.kind == n.kind]
        for n in {n.kind: n for n in nodes}.values()
    }
    large = {kind: 1.5 * median(own) for kind, own in sizes.items()}
    orders = {
        tuple(sorted(blocks, key=lambda n: key(nodes[n], kinds.index(nodes[n].kind))))
        for kinds in permutations((WEIGHTS, GRADIENTS, OPTIMIZER_STATE))
        for key in (
            lambda node, rank: (rank, node.nbytes),
            lambda node, rank: (node.nbytes > large[node.kind], rank, -node.nbytes),
        )
    }
    for order in sorted(orders):
        for count in {*range(0, len(order), 1 + len(order) // _MOST_STEPS), len(order)}:
            for sent in {0, min(1, len(outputs)), len(outputs)}:
                yield tuple(sorted((*pinned, *order[:count], *outputs[:sent])))
