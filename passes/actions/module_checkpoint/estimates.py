"""What each module would free and cost as a region, estimated from a trace without regions."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import numpy as np

from cost_models.hardware import Hardware
from cost_models.roofline import fetch_seconds, offload_seconds

from ...ir.graph import NEVER, ModuleCall, Storage, Trace, costs_of, forward_at, ops_of
from ...ir.problem import Profile
from ...lower.fixed import freed_without_our_saves
from ..rows import ROWS

# A member of a list whose own blocks make this share of its ops is a stage, and no block.
_STAGE_SHARE = 0.8
# To start `torch.utils.checkpoint` again takes the host as long as this many of our replays.
_REPLAYS_PER_CHECKPOINT = 2.5

Saving = tuple[int, int, int]
"""Bytes that are not held from one op index to just before another. Below zero, they newly are."""


@dataclass
class ModuleEstimate:
    """One module, over all of its calls."""

    path: str
    kind: str
    is_block: bool
    inside: set[str] = field(default_factory=set)
    """The other modules that run within it."""
    seconds: float = 0.0
    flops: int = 0
    savings: list[Saving] = field(default_factory=list)
    freed: list[Storage] = field(default_factory=list)
    reruns: list[tuple[range, int]] = field(default_factory=list)
    """Each call's op indices, and the op index at which it runs again."""
    input_savings: list[Saving] = field(default_factory=list)
    copy_seconds: float = 0.0
    host_bytes: int = 0
    """These three are for offloading its inputs too."""


def checkpoint_seconds(hardware: Hardware) -> float:
    return _REPLAYS_PER_CHECKPOINT * hardware.region_seconds


def estimates_of(trace: Trace, hardware: Hardware) -> list[ModuleEstimate]:
    """Blocks, the largest modules beside them, and the children of both."""
    calls, children = trace.calls, defaultdict(list)
    for at, call in enumerate(calls):
        children[call.parent].append(at)
    blocks = _blocks(calls, children, -1)
    around = {at for block in blocks for at in _ancestors(calls, block)}
    units = [at for parent in (-1, *around) for at in children[parent] if at not in around]
    paths = {calls[at].path for unit in units for at in (unit, *children[unit])}
    block_paths = {calls[at].path for at in blocks}
    ops, costs = ops_of(trace.graph), costs_of(trace.graph)
    losses = sorted(at for loss in ROWS.sites(trace, hardware).losses for at in loss.op_indices)
    estimates: dict[str, ModuleEstimate] = {}
    for at, call in enumerate(calls):
        if call.path not in paths:
            continue
        estimate = estimates.setdefault(
            call.path, ModuleEstimate(call.path, call.kind, call.path in block_paths)
        )
        for outer in (calls[a].path for a in _ancestors(calls, at) if calls[a].path in estimates):
            estimates[outer].inside.add(call.path)
        start, end = call.op_indices.start, call.op_indices.stop
        if bisect_left(losses, start) != bisect_left(losses, end):  # Slicing it frees more.
            estimate.inside.add(call.path)
        touched = dict.fromkeys(s for op in ops[start:end] for s in (*op.reads, *op.makes))
        own = [s for s in touched if s.made_by_step and s.born >= start]
        saves = [v for s in own for v in s.saves if v.packed <= end and v.in_forward]
        unpacks = [
            op_index
            for save in saves
            for op_index in save.unpacked
            if op_index >= forward_at(trace, start).backward_start
        ]
        if not unpacks:
            continue
        again, done = min(unpacks), max(unpacks) + 1
        rerun = costs[start : min(end, max(save.packed for save in saves) + 1)]
        estimate.seconds += checkpoint_seconds(hardware) + sum(cost.seconds for cost in rerun)
        estimate.flops += sum(cost.flops for cost in rerun)
        estimate.reruns.append((call.op_indices, again))
        for storage in (s for s in touched if s.made_by_step):
            free = freed_without_our_saves(storage)
            packs = [save.packed for save in storage.saves]
            if storage.born < start:
                held = max([free, *(save.released for save in storage.saves)])
                estimate.savings.append((-storage.nbytes, held, done))
                if storage in call.movable and all(start <= op_index <= end for op_index in packs):
                    estimate.input_savings.append((storage.nbytes, free, again))
            elif packs and storage.nbytes and max(packs) <= end - (free > end) and free < NEVER:
                estimate.savings.append((storage.nbytes, free, again))
                estimate.freed.append(storage)
        for nbytes in (storage.nbytes for storage in call.movable):
            estimate.copy_seconds += offload_seconds(nbytes, hardware) + fetch_seconds(
                nbytes, hardware
            )
            estimate.host_bytes += hardware.kind.offloaded_bytes(nbytes)
    # One that is inside itself is recursive, or holds a loss.
    return [
        estimate
        for estimate in estimates.values()
        if estimate.reruns and estimate.path not in estimate.inside
    ]


def _ancestors(calls: list[ModuleCall], at: int) -> Iterable[int]:
    while (at := calls[at].parent) >= 0:
        yield at


def _blocks(calls: list[ModuleCall], children: dict[int, list[int]], parent: int) -> list[int]:
    """Numbered modules with parts of their own, of which there are several of one class."""
    numbered = [at for at in children[parent] if calls[at].path.rpartition(".")[2].isdecimal()]
    counts = Counter(calls[at].kind for at in numbered)
    found = []
    for at in children[parent]:
        inner = _blocks(calls, children, at)
        is_stage = sum(len(calls[b].op_indices) for b in inner) >= _STAGE_SHARE * len(
            calls[at].op_indices
        )
        is_block = at in numbered and counts[calls[at].kind] > 1 and children[at]
        found += [at] if is_block and not (inner and is_stage) else inner
    return found


def after_savings(profile: Profile, savings: Iterable[Saving]) -> Profile:
    changes = np.zeros(len(profile) + 1, np.int64)
    for nbytes, start, end in savings:
        if start < end:
            changes[start] -= nbytes
            changes[min(end, len(profile))] += nbytes
    return profile + np.cumsum(changes[:-1])


def peak_and_seconds(profile: Profile, estimates: Collection[ModuleEstimate]) -> tuple[int, float]:
    """The peak and the added seconds with all of these as regions."""
    lower = after_savings(
        profile, (saving for estimate in estimates for saving in estimate.savings)
    )
    spikes = (
        lower[again]
        + profile[op_indices.start : op_indices.stop].max()
        - profile[op_indices.stop - 1]
        for estimate in estimates
        for op_indices, again in estimate.reruns
    )
    return int(max(lower.max(), *spikes, 0)), sum(estimate.seconds for estimate in estimates)
