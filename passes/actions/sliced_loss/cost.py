"""The trace as it would be with some of its cross-entropies sliced."""

import math
from dataclasses import replace
from typing import NamedTuple

from torch import fx

from cost_models.hardware import Hardware
from cost_models.roofline import checksum_seconds

from ...ir.graph import NEVER, Save, Storage, Trace, add_placeholder, copy_of, op_nodes, ops_of
from .kernel import has_shifts, slice_rows
from .sites import LossSite

_LAUNCHES_PER_SLICE = 24
# Labels, masks, picked values and their gradients.
_BYTES_PER_LABEL = 64
_MOST_SLICES = 128
# A CPU passes over each slice several times, which costs least while it stays in a core's cache.
_CACHED_BYTES = 768 << 10


def slice_sizes(trace: Trace, site: LossSite, hardware: Hardware) -> tuple[int, int]:
    """Rows in the slices that cost least time, and in the finest of all."""
    affordable = 0.1 * _redo_seconds(trace, site, hardware) / _launch_seconds(1, hardware)
    cached = math.prod(site.shape) * site.itemsize // _CACHED_BYTES if hardware.kind.is_host else 0
    counts = min(_MOST_SLICES, max(8, min(32, int(affordable)), cached)), _MOST_SLICES
    coarse, fine = (slice_rows(-(-site.shape[0] // n), site.aligned_rows) for n in counts)
    return coarse, fine


class Slices(NamedTuple):
    """How one loss is sliced."""

    site: str
    rows: int
    spares_upcast: bool = True
    """If nothing else reads the float32 copy of its logits, that is never made."""


def with_sliced_losses(
    trace: Trace, sites: list[LossSite], slices: tuple[Slices, ...], hardware: Hardware
) -> Trace:
    graph, twins = copy_of(trace.graph)
    sliced, by_site = replace(trace, graph=graph, needs_recorder=True), {s.site: s for s in slices}
    for site in sites:
        if (own := by_site.get(site.name)) and site.logits:
            rows = slice_rows(own.rows, site.aligned_rows)
            sliced.added_seconds += _redo_seconds(trace, site, hardware)
            sliced.added_seconds += _launch_seconds(-(-site.shape[0] // rows), hardware)
            logits, redone = twins[site.logits], [twins[storage] for storage in site.redone]
            site = site if own.spares_upcast else replace(site, upcast="")
            _slice(graph, site, logits, redone, rows, hardware.kind.is_host)
    return sliced


def saved_bytes(trace: Trace, site: LossSite) -> int:
    """What the loss saves for backward when it is left alone."""
    ops = ops_of(trace.graph)
    made = [storage for op_index in site.forward for storage in ops[op_index].makes]
    return sum(storage.nbytes for storage in (*made, *site.redone) if storage.saves)


def _slice(
    graph: fx.Graph, site: LossSite, logits: Storage, redone: list[Storage], rows: int, on_cpu: bool
) -> None:
    metas = [node.meta for node in op_nodes(graph)]
    start, firsts = site.forward.start, [backward[0] for backward in site.backwards]
    made = [storage for op_index in site.forward for storage in metas[op_index]["op"].makes]
    own = [save for storage in made for save in storage.saves]
    retained = (save.released for save in own if save.unpacked and save.released < NEVER)
    released = max([site.backwards[-1][-1] + 1, *retained])

    def set_scratch(op_index: int, nbytes: float) -> None:
        metas[op_index]["cost"] = metas[op_index]["cost"]._replace(scratch_bytes=math.ceil(nbytes))

    for op_indices in (site.forward, *site.backwards):
        for op_index in op_indices:
            set_scratch(op_index, 0)
            for storage in metas[op_index]["op"].makes:
                if storage.freed <= op_indices[-1] + 1:
                    storage.nbytes, storage.saves = 0, []
                elif op_indices is not site.forward:
                    storage.born = op_indices[0]  # The logits' gradient is filled slice by slice.
    for storage in redone:  # The nodes that saved these are bypassed, and go with them.
        storage.saves = [save for save in storage.saves if not _is_for(save, site)]
    logits.freed = max(logits.freed, site.forward.stop)
    if site.upcast:  # What stands for it holds the logits instead.
        redone[0].nbytes, logits.freed = 0, max(logits.freed, redone[0].freed)
    logits.saves = [*logits.saves, Save(start, site.in_forward, released, firsts)]
    share, widest = min(1.0, (rows + 1) / site.shape[0]), math.prod(site.shape) * site.itemsize
    casts = logits.nbytes < widest
    set_scratch(start, 2 * share * widest)
    # One slice's log-probabilities and their gradient, and a third to cast or weight it.
    slices = 3 if casts or site.smooths_by_weight else 2
    narrow = logits.nbytes if casts and not has_shifts(on_cpu, len(site.shape)) else 0
    for first in firsts:
        set_scratch(first, share * (slices * widest + narrow))
    labels = math.prod(site.shape) // site.shape[1]
    bookkeeping = Storage(_BYTES_PER_LABEL * labels, "temporaries", start, released)
    add_placeholder(graph, bookkeeping)


def _is_for(save: Save, site: LossSite) -> bool:
    times = save.released, *save.unpacked
    return any(
        own[0] <= t <= own[-1] + (t == save.released) for own in site.backwards for t in times
    )


def _redo_seconds(trace: Trace, site: LossSite, hardware: Hardware) -> float:
    """Making the log-probabilities again, more passes over the logits, and their checksums."""
    nodes = op_nodes(trace.graph)
    metas = (
        nodes[op_index].meta for op_index in sorted({*site.forward, *(s.born for s in site.redone)})
    )
    redone = sum(
        meta["cost"].seconds
        for meta in metas
        if meta["op"].call and meta["op"].call.name in ("_log_softmax", "_to_copy")
    )
    if has_shifts(hardware.kind.is_host, len(site.shape)):
        redone /= 2  # Its sums are not taken again.
    nbytes = site.logits.nbytes if site.logits else 0
    if nbytes < math.prod(site.shape) * site.itemsize:
        # After a cast, each slice's gradient is read and written again to put it in its place.
        passes = 2 * nbytes / (hardware.efficiency * hardware.memory_bandwidth)
    else:
        passes = nbytes / hardware.memory_bandwidth
    return redone + passes + 2 * checksum_seconds(nbytes, hardware)


def _launch_seconds(slices: int, hardware: Hardware) -> float:
    return slices * _LAUNCHES_PER_SLICE * max(hardware.launch_seconds, 1e-6)
