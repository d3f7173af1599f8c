"""Split an annotated graph into a `Problem` and the memory that no decision changes."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np

from cost_models.devices import DeviceKind
from cost_models.hardware import Hardware
from cost_models.memory import CHECKSUM_BYTES
from cost_models.op_facts import ALLOCATIONS
from cost_models.optimizer import OptimizerMemory
from cost_models.roofline import checksum_seconds

from ..ir.actions import KEEP, SavedStorage, SavedTensorAction, Technique
from ..ir.graph import (
    NEVER,
    Cost,
    Forward,
    Op,
    Save,
    Storage,
    Trace,
    costs_of,
    count_of,
    forward_at,
    forward_ops,
    results_of,
    storages_in,
)
from ..ir.problem import Lasting, Node, PackedCost, Problem, Profile, Replayable, Value
from .fixed import fixed_memory, freed_without_our_saves, is_ours

# An assumption: the host takes this many launch times to issue one op from Python.
_LAUNCHES_PER_DISPATCH = 4
# Within this many ops of a dropped node, the hooks are likely to be on anyway.
_NEARBY_OPS = 48
# What hooking an op's saves costs, as a share of recording it.
_WATCH_SHARE = 0.2


@dataclass
class Lowered:
    trace: Trace
    problem: Problem
    storages: list[Storage]
    """For each node."""
    why_kept: list[str | None]
    """For each node, why it cannot be recomputed."""
    fixed: dict[str, Profile]
    clock: Profile
    """Unplanned nanoseconds at the start of each op."""
    changes_of_scope: dict[int, str]
    """By the op index of the forward at which each begins."""
    kind: DeviceKind
    window: int = 0
    """The bytes that may be in flight to or from the host. With 0, copies are synchronous."""
    lasting: Lasting | None = None
    other_graphs: int = 0
    variants: Mapping[Technique, Any] = field(default_factory=dict)

    @property
    def forward(self) -> Forward:
        """For a problem that has just one."""
        (forward,) = self.trace.forwards
        return forward

    @property
    def step_seconds(self) -> float:
        return int(self.clock[-1]) / 1e9

    @property
    def fixed_total(self) -> Profile:
        return np.sum(list(self.fixed.values()), axis=0)

    @property
    def floor(self) -> Profile:
        """`fixed_total` without all that is `lasting`."""
        total, lasting = self.fixed_total, self.lasting
        savings = lasting.saving(range(len(lasting.names)), len(total)) if lasting else {}
        return total - sum(savings.values())


def lower(
    trace: Trace,
    hardware: Hardware,
    optimizer: OptimizerMemory,
    actions: Sequence[SavedTensorAction],
    allowed: Collection[SavedTensorAction],
) -> Lowered:
    costs, forward = costs_of(trace.graph), forward_ops(trace)
    op_count, share = len(costs) + 1, host_share(costs, hardware)
    record_seconds = share * hardware.record_seconds
    written = {storage for op in forward for storage in op.writes}
    touched = {storage for op in forward for storage in (*op.reads, *op.makes)}
    freed = {s: freed_without_our_saves(s) for s in storages_in(trace.graph) if s in touched}
    storages = [s for s, end in freed.items() if s.made_by_step or s in written or end < NEVER]
    node_of = {storage: number for number, storage in enumerate(storages)}
    why_kept = [why_immovable(storage, trace) or storage.no_recompute for storage in storages]
    values: list[Value] = []
    final: dict[Storage, int] = {}
    writes: dict[Storage, list[tuple[int, Op]]] = defaultdict(list)
    replayables: list[Replayable] = []

    def new_value(storage: Storage, maker: int, op_index: int) -> int:
        if storage in final:
            values[final[storage]] = values[final[storage]]._replace(until=op_index)
        final[storage] = len(values)
        values.append(Value(node_of[storage], maker, op_index, min(freed[storage], op_count)))
        return final[storage]

    made = {storage for op in forward for storage in op.makes}
    for storage in (storage for storage in storages if storage not in made):
        new_value(storage, -1, storage.born * storage.made_by_step)
    for op in forward:
        op_index, cost = op.op_index, costs[op.op_index]
        number = len(replayables) if op.call and not op.refusal else -1
        needs_data = op.call and op.call.name not in ALLOCATIONS
        reads = tuple(final[storage] for storage in op.reads if storage in final and needs_data)
        old, results = [final[storage] for storage in op.writes], results_of(op.node)
        new = [new_value(storage, number, op_index) for storage in results]
        makes = tuple(new[: len(op.makes)])
        overwrites = tuple(zip(old, new[len(op.makes) :], strict=True))
        for storage in results:
            writes[storage].append((final[storage], op))
            if number < 0 and not why_kept[node_of[storage]]:
                why_kept[node_of[storage]] = (
                    op.refusal or "the op that makes it cannot be described"
                )
        if number >= 0:
            held = op.tape_bytes + cost.replay_bytes + _checksum_bytes(op, hardware.kind)
            price = cost.replay_seconds, cost.scratch_bytes, held
            replayables.append(Replayable(op_index, reads, makes, overwrites, *price))

    nodes = []
    for storage, refusal in zip(storages, why_kept, strict=True):
        saves = [save for save in storage.saves if is_ours(storage, save)]
        possible = [action for action in actions if not (action.replays and refusal)]
        saved = SavedStorage(storage, writes[storage], hardware, record_seconds)
        packed_costs = [_with_checksum(c, hardware.kind) for a in possible if (c := a.price(saved))]
        legal = {cost.action for cost in packed_costs} | {a for a in possible if not a.packs}
        legal = set() if why_immovable(storage, trace) else legal.intersection(allowed)
        end = forward_at(trace, storage.born).op_indices.stop
        watched = max(0, min(freed[storage], end) - storage.born - _NEARBY_OPS)
        nodes.append(
            Node(
                nbytes=storage.nbytes,
                final=final[storage],
                releases=tuple(sorted({min(save.released, op_count) for save in saves})),
                unpacks=tuple(sorted(op_index for save in saves for op_index in save.unpacked)),
                allowed=tuple(action for action in actions if action is KEEP or action in legal),
                packed_costs=tuple(packed_costs),
                watch_seconds=record_seconds * (count_of(saves) + _WATCH_SHARE * watched)
                + bool(saves) * 2 * checksum_seconds(storage.nbytes, hardware),
                evictions=_evictions(saves, op_count),
            )
        )
    prices = record_seconds, share * hardware.region_seconds
    return Lowered(
        trace,
        Problem(tuple(nodes), tuple(values), tuple(replayables), op_count, *prices),
        storages,
        why_kept,
        fixed_memory(trace, hardware, optimizer),
        np.cumsum([0, *(round(1e9 * cost.seconds) for cost in costs), 0]),
        {op.op_index: op.scope for last, op in pairwise(forward) if op.scope != last.scope},
        hardware.kind,
    )


def _evictions(saves: list[Save], op_count: int) -> tuple[int, ...]:
    """The runtime lets go of what it has brought back once each save has been unpacked."""
    copies = sorted(min(save.released, op_count) for save in saves if save.is_retained)
    count = max(1, sum(bool(save.unpacked) for save in saves))
    return tuple(copies[count - 1 :: count])


def why_immovable(storage: Storage, trace: Trace) -> str | None:
    """Why it can only be kept."""
    if not storage.made_by_step:
        return "it was not made by an op of this step"
    backward_start = forward_at(trace, storage.born).backward_start
    if freed_without_our_saves(storage) > backward_start:
        return "the output, the loss or a Python object holds it anyway"
    if any(op_index < backward_start for save in storage.saves for op_index in save.unpacked):
        return "the forward itself differentiates through it"
    if not storage.name:
        return "a checkpointed module makes it, or it is part of a sparse or subclassed tensor"
    is_empty = not (storage.nbytes or storage.max_bytes)  # An idle expert may get busy.
    return storage.must_keep or ("it takes no device memory" if is_empty else None)


def host_share(costs: Sequence[Cost], hardware: Hardware) -> float:
    """How much of the host's time shows in the step: a GPU with a full queue hides most of it."""
    if hardware.kind.is_host:
        return 1.0
    dispatching = len(costs) * _LAUNCHES_PER_DISPATCH * hardware.launch_seconds
    return min(1.0, dispatching / max(1e-9, sum(cost.seconds for cost in costs)))


def _checksum_bytes(op: Op, kind: DeviceKind) -> int:
    """On the host they are numbers, not tensors."""
    results = (*op.makes, *op.writes)
    count = 2 * len(results) if len(results) > 1 else sum(bool(s.saves) for s in results)
    return 0 if kind.is_host else count * kind.allocated_bytes(CHECKSUM_BYTES)


def _with_checksum(cost: PackedCost, kind: DeviceKind) -> PackedCost:
    nbytes = 0 if kind.is_host else kind.allocated_bytes(CHECKSUM_BYTES)
    return cost._replace(device_bytes=cost.device_bytes + nbytes)
