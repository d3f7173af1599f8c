"""Mark the storages whose size depends on the data, and bound them where that is possible."""

import math

import torch

from cost_models.call import Call
from cost_models.op_facts import SELECTIONS

from ..ir.graph import NEVER, Storage, Trace, forward_ops


def bound_data_sizes(trace: Trace) -> None:
    """Follow each such dimension through the forward, by its length in the sample."""
    bounds: dict[Storage, dict[int, float]] = {}  # Sampled length -> largest length.
    depths: dict[Storage, int] = {}
    for op in forward_ops(trace):
        new = _new_lengths(op.call) if op.call else {}
        depth = bool(new) + max((depths.get(read, 0) for read in op.reads), default=0)
        depths.update(dict.fromkeys((*op.makes, *op.writes), depth))
        if op.call is None:
            continue
        lengths = {n: most for read in op.reads for n, most in bounds.get(read, {}).items()}
        lengths |= new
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
