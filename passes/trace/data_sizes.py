"""Mark the storages whose size depends on the data, and bound them where that is possible."""

import math
from collections import defaultdict
from collections.abc import Iterable

import torch

from cost_models.call import Call
from cost_models.op_facts import SELECTIONS

from ..ir.graph import NEVER, Op, Storage, Trace, forward_ops
from ..ir.names import unnumbered


def bound_data_sizes(trace: Trace, integers_read_at: int) -> None:
    """Follow each such dimension through the forward, by its length in the sample.

    From the op index `integers_read_at`, Python may cut tensors by what it has read.
    """
    pieces = _uneven_pieces(op for op in forward_ops(trace) if op.op_index >= integers_read_at)
    bounds: dict[Storage, dict[int, float]] = {}  # Sampled length -> largest length.
    depths: dict[Storage, int] = {}
    for op in forward_ops(trace):
        new = _new_lengths(op.call) if op.call else {}
        depth = max((depths.get(read, 0) for read in op.reads), default=0)
        depth += bool(new or op in pieces)
        depths.update(dict.fromkeys((*op.makes, *op.writes), depth))
        if op.call is None:
            continue
        lengths = {n: most for read in op.reads for n, most in bounds.get(read, {}).items()}
        lengths = dict.fromkeys(pieces.get(op, ()), math.inf) | lengths | new
        for storage, spec in zip(op.makes, op.call.outputs, strict=False):
            varying = {n: lengths[n] for n in spec.shape if n in lengths}
            if varying:
                bounds[storage], storage.routing_depth = varying, depth
                largest = math.prod(varying.get(n, n) for n in spec.shape) * spec.dtype.itemsize
                storage.max_bytes = int(largest) if largest < NEVER else NEVER
    if bounds:
        trace.notes.append(
            f"The sizes of {len(bounds)} tensors depend on the data, and are planned as sampled. "
            "Their decisions give max_size_bytes."
        )


def _uneven_pieces(ops: Iterable[Op]) -> dict[Op, list[int]]:
    """The ops by which one line takes unequal pieces of one tensor, and each piece's lengths."""
    siblings: defaultdict[object, dict[Op, tuple[int, ...]]] = defaultdict(dict)
    for op in ops:
        if op.call and op.call.outputs:
            shape = op.call.outputs[0].shape
            for source in op.reads:
                if source.kind in ("activations", "inputs"):
                    key = source, op.line, unnumbered(op.scope), op.call.name, len(shape)
                    siblings[key][op] = shape
    pieces: defaultdict[Op, list[int]] = defaultdict(list)
    for shapes in siblings.values():
        for lengths in filter(_are_uneven, zip(*shapes.values(), strict=True)):
            for op, length in zip(shapes, lengths, strict=True):
                pieces[op].append(length)
    return pieces


def _are_uneven(lengths: tuple[int, ...]) -> bool:
    """Chunks of a fixed length and their remainder are not."""
    *others, last = lengths
    are_chunks = len(others) > 1 and len(set(others)) == 1 and last < others[0]
    return len(set(lengths)) > 1 and not are_chunks


def _new_lengths(call: Call) -> dict[int, float]:
    tags = getattr(call.op, "tags", ())
    if torch.Tag.dynamic_output_shape not in tags or not call.outputs or not call.outputs[0].shape:
        return {}
    shape = call.outputs[0].shape
    if call.name == "index":
        for position, spec in enumerate(call.args[1]):
            if spec is not None and spec.dtype is torch.bool:
                return {shape[min(position, len(shape) - 1)]: spec.numel}
        return {}
    return {shape[0]: call.inputs[0].numel if call.name in SELECTIONS else math.inf}
