"""The memory and time of deferred work, and the trace as it is with that work deferred."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from cost_models.hardware import Hardware
from cost_models.memory import CHECKSUM_BYTES
from cost_models.roofline import checksum_seconds

from ...introspect.tensors import is_small_constant
from ...ir.graph import (
    NEVER,
    Cost,
    Op,
    Rewiring,
    Save,
    Storage,
    Trace,
    add_placeholder,
    costs_of,
    op_nodes,
    rewired,
)
from ...lower.problem import host_share
from .analysis import Computation, Outcome, Source
from .forms import Form
from .likelihood import BYTES_PER_LABEL
from .program import Program, adds_in_place, total_dtype

# An assumption: with its views, an op in a slice takes the host as long as this many launches.
_LAUNCHES_PER_OP = 4
# Measured on the CPU, in `record_seconds`: to defer an op, and to run it on one slice.
_TO_DEFER, _PER_SLICE = 8, 0.5
_INDEX_BYTES = 48
_IN_SLICES = "it is computed in slices"


class Seconds(NamedTuple):
    whole: float
    """What the same ops take on all rows."""
    per_slice: float


def seconds_of(
    program: Program, costs: Sequence[Cost], hardware: Hardware, record_seconds: float
) -> Seconds:
    """Each slice is launched, reads the weights again, and adds to their gradients."""
    bandwidth = hardware.efficiency * hardware.memory_bandwidth
    launch = max(_LAUNCHES_PER_OP * hardware.launch_seconds, _PER_SLICE * record_seconds)
    whole = per_slice = 0.0
    for each in program.instructions:
        if each.inner:
            inner = seconds_of(each.inner, costs, hardware, record_seconds)
            whole, per_slice = whole + inner.whole, per_slice + inner.per_slice
            whole += 2 * each.form.results[0].spec.dense_bytes / bandwidth
            continue
        whole += costs[each.op_index].seconds
        shared = sum(o.access.spec.dense_bytes for o in each.operands if not o.access.dims)
        per_slice += 0 if each.runs_once else launch + shared / bandwidth
    for slot in program.totals:
        per_slice += 3 * _total_bytes(program, slot) / bandwidth
    copied = (
        program.result(slot) for slot in program.wanted if not _is_written_directly(program, slot)
    )
    whole += sum(2 * own.spec.dense_bytes for own in copied if own.dims) / bandwidth
    return Seconds(whole, per_slice)


def _is_written_directly(program: Program, slot: tuple[int, int]) -> bool:
    takes_out = program.instructions[slot[0]].takes_out
    return takes_out and slot in program.wanted and not program.is_inner


def _total_bytes(program: Program, slot: tuple[int, int]) -> int:
    spec = program.result(slot).spec
    return spec.numel * total_dtype(spec.dtype).itemsize


def scratch_bytes(program: Program, costs: Sequence[Cost], hardware: Hardware) -> int:
    """The most that it holds beside its results."""
    allocated, bounds = hardware.kind.allocated_bytes, program.bounds
    share = max(map(int.__sub__, bounds[1:], bounds)) / program.rows
    totals = between = 0
    for slot in program.totals:
        spec = program.result(slot).spec
        if slot not in program.wanted or spec.dtype is not total_dtype(spec.dtype):
            totals += allocated(_total_bytes(program, slot))
    for number, each in enumerate(program.instructions):
        if each.runs_once and (number, 0) not in program.wanted:
            between += allocated(each.form.results[0].spec.dense_bytes)
    return totals + max(between, _slice_bytes(program, share, costs, hardware))


def _slice_bytes(program: Program, share: float, costs: Sequence[Cost], hardware: Hardware) -> int:
    def part(nbytes: int, has_rows: object = True) -> int:
        return hardware.kind.allocated_bytes(math.ceil(share * nbytes) if has_rows else nbytes)

    live: dict[tuple[int, int], int] = {}
    most = 0
    for number, each in enumerate(program.instructions):
        form, made = each.form, [part(r.spec.dense_bytes, r.dims) for r in each.form.results]
        if each.runs_once:
            continue
        if each.inner:
            own = share * form.rows / each.inner.rows
            beside = _slice_bytes(each.inner, own, costs, hardware) - made[0]
            beside += _INDEX_BYTES * max(form.rows, each.inner.rows)
        else:
            assert isinstance(form, Form)
            accesses = [o.access for o in each.operands if isinstance(o.origin, int)]
            copied = [a for a in accesses if a.dims and (a.row_stride is None or program.is_inner)]
            beside = sum(part(a.spec.dense_bytes + _INDEX_BYTES * form.rows) for a in copied)
            beside += sum(
                part(r.spec.dense_bytes) for r in form.results if not r.spec.is_contiguous
            )
            # What a kernel takes for its weights does not shrink with the rows.
            shared = (a.spec.numel for a in (*form.accesses, *form.results) if not a.dims)
            whole = costs[each.op_index].scratch_bytes
            beside += whole and part(whole) + min(whole, 4 * sum(shared))
            if _is_written_directly(program, (number, 0)):
                made = [0]
            elif not form.results[0].dims and adds_in_place(each):
                made = [0]  # The first slice's result becomes the total.
            if hardware.kind.is_host:  # It casts a part to the total's type before it adds it.
                beside += sum(4 * r.spec.numel for r in form.results if not r.dims and made[0])
        live |= {(number, position): nbytes for position, nbytes in enumerate(made)}
        most = max(most, sum(live.values()) + beside)
        for slot in each.frees:
            live.pop(slot, None)
    return most


def with_rows_deferred(trace: Trace, outcome: Outcome, hardware: Hardware) -> Trace:
    ops, costs = [node.meta["op"] for node in op_nodes(trace.graph)], costs_of(trace.graph)
    graph, twins = rewired(trace.graph, _rewirings(ops, outcome))
    metas = [node.meta for node in op_nodes(graph)]
    record_seconds = host_share(costs, hardware) * hardware.record_seconds
    changed = replace(trace, graph=graph, needs_recorder=True)
    for op_index in outcome.deferred:
        metas[op_index]["cost"] = costs[op_index]._replace(scratch_bytes=0, replay_bytes=0)
        op = metas[op_index]["op"]
        op.call, op.tape_bytes, op.refusal, op.is_merged = None, 0, _IN_SLICES, True
        changed.added_seconds += _TO_DEFER * record_seconds
        changed.added_seconds -= costs[op_index].seconds
    for storage in map(twins.__getitem__, outcome.spared):
        storage.nbytes, storage.saves = 0, []
    for storage, released in outcome.held.items():
        twins[storage].freed = max(storage.freed, released)
    for computation in outcome.computations:
        whole, per_slice = seconds_of(computation.program, costs, hardware, record_seconds)
        seconds = whole + per_slice * (len(computation.program.bounds) - 1)
        _place(computation, seconds, ops, costs, metas, twins, hardware)
        changed.added_seconds += seconds
    watched = _hold_sources(outcome, ops, twins)
    changed.added_seconds += 2 * checksum_seconds(sum(s.nbytes for s in watched), hardware)
    # Small constants are copied, and on a GPU each checksum is a tensor.
    sizes = [source.storage.nbytes for source in outcome.sources if source.released]
    beside = sum(filter(is_small_constant, sizes))
    if not hardware.kind.is_host:
        beside += len(sizes) * hardware.kind.allocated_bytes(CHECKSUM_BYTES)
    add_placeholder(graph, Storage(beside, "temporaries", 0, len(ops)))
    changed.added_seconds = max(changed.added_seconds, trace.added_seconds + 1e-6)
    return changed


def _rewirings(ops: Sequence[Op], outcome: Outcome) -> dict[int, Rewiring]:
    """What is computed is made by the last op that leads to it, straight from the sources."""
    computed = {storage for each in outcome.computations for storage, _ in each.made}
    by_op: dict[int, list[Storage]] = defaultdict(list)
    for source in outcome.sources:
        by_op[source.op_index].append(source.storage)
    changes = {
        at: Rewiring(by_op[at], [storage for storage in ops[at].makes if storage not in computed])
        for at in outcome.deferred
    }
    for computation in outcome.computations:
        for storage, at in computation.made:
            changes[at].reads.extend(s.storage for s in computation.sources if s.op_index <= at)
            changes[at].makes.append(storage)
    return changes


def _place(
    computation: Computation,
    seconds: float,
    ops: Sequence[Op],
    costs: Sequence[Cost],
    metas: Sequence[dict[str, Any]],
    twins: dict[Storage, Storage],
    hardware: Hardware,
) -> None:
    at, program, sources, made, _ = computation
    scratch = scratch_bytes(program, costs, hardware)
    if (call := ops[at].call) and call.name.startswith("nll_loss") and "forward" in call.name:
        scratch += BYTES_PER_LABEL * call.inputs[1].numel
    cost = metas[at]["cost"]
    metas[at]["cost"] = cost._replace(scratch_bytes=max(cost.scratch_bytes, scratch))
    for storage, maker in made:
        own = twins[storage]
        metas[maker]["op"].is_merged = False
        own.born, own.freed = maker, max(own.freed, at + 1)
        own.settled = own.settled and max(own.settled, at + 1)
    (storage, maker), op = made[0], metas[made[0][1]]["op"]
    is_alone = len(made) == 1 and [s for s in op.makes if s.nbytes] == [twins[storage]]
    if is_alone and not ops[maker].is_backward:
        first = storage.node.meta["op"]
        op.call, op.refusal = ops[maker].call, first.refusal or ops[maker].refusal
        op.tape_bytes = sum(ops[at].tape_bytes for at in {s.op_index for s in sources})
        cost = metas[maker]["cost"]
        scratch = max(cost.scratch_bytes, scratch)
        metas[maker]["cost"] = cost._replace(scratch_bytes=scratch, replay_seconds=seconds)


def _hold_sources(
    outcome: Outcome, ops: Sequence[Op], twins: dict[Storage, Storage]
) -> set[Storage]:
    """Returns those that outlast the stretch of the forward that read them."""
    unpacked: dict[Source, list[int]] = defaultdict(list)
    for at, _, sources, _, _ in outcome.computations:
        # It is brought back before the results and the slices are allocated.
        earlier = at - 1 in outcome.deferred and ops[at - 1].is_backward
        for source in sources:
            unpacked[source].append(at - earlier)
    saves: dict[tuple[Storage, int], Save] = {}
    for source in (source for source in outcome.sources if source.until > source.op_index):
        own, until, released = twins[source.storage], source.until, source.released
        if released is None and own.saves and ops[source.op_index].is_backward:
            unpack = replace(own.saves[-1], released=until, unpacked=[], is_retained=False)
            own.saves = [*own.saves, unpack]
            continue
        own.freed = max(own.freed, min(until, released or NEVER))
        if released and until > released:
            if (own, released) not in saves:
                saves[own, released] = Save(released, True, until)
                own.saves = [*own.saves, saves[own, released]]
            save = saves[own, released]
            save.released = max(save.released, until)
            save.unpacked = sorted(
                {*save.unpacked, *(t for t in unpacked[source] if t >= released)}
            )
    return {storage for storage, _ in saves}
