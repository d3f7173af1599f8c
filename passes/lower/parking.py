"""The prices of the actions that hold a node's content in another form."""

import torch

from cost_models.hardware import Hardware
from cost_models.masks import packing_scratch, packing_seconds
from cost_models.memory import CHECKSUM_BYTES
from cost_models.op_facts import ALLOCATIONS, MASK_DRAWS
from cost_models.roofline import fetch_seconds, offload_seconds

from ..introspect.ops import is_scaling
from ..ir.actions import OFFLOAD, PACK
from ..ir.graph import Op, Storage
from ..ir.problem import Parking


def offloading(storage: Storage, hardware: Hardware, record_seconds: float) -> Parking:
    nbytes = storage.nbytes
    return Parking(
        OFFLOAD,
        device_bytes=_checksum_bytes(hardware),
        host_bytes=hardware.kind.offloaded_bytes(nbytes),
        seconds=(2 * record_seconds, 0.0),
        link_seconds=(offload_seconds(nbytes, hardware), fetch_seconds(nbytes, hardware)),
    )


def packing(
    writes: list[tuple[int, int, Op]], storage: Storage, hardware: Hardware
) -> list[Parking]:
    """`writes` has each of the storage's values, with the tick and the op that made it."""
    masks = []
    for value, tick, op in writes:
        call, results = op.call, op.makes or op.writes
        if not call or call.name in ALLOCATIONS or len(results) != len(call.outputs):
            continue
        spec = call.outputs[results.index(storage)] if storage in results else None
        if not spec or storage.nbytes != hardware.kind.allocated_bytes(spec.dense_bytes):
            continue
        if call.name in MASK_DRAWS or spec.dtype is torch.bool:
            masks.append((value, tick, spec))
        elif (
            masks
            and masks[-1][1] == tick - 1
            and is_scaling(call.name, call.args)
            and not call.kwargs
        ):
            masks[-1] = value, tick, spec  # Scaling it changes only the lookup table.
    if len(masks) != 1:
        return []
    value, _, spec = masks[0]
    bits, seconds = (
        hardware.kind.allocated_bytes(-(-spec.numel // 8)) + _checksum_bytes(hardware),
        packing_seconds(spec, hardware),
    )
    return [
        Parking(PACK, value, bits, seconds=seconds, scratch_bytes=packing_scratch(spec, hardware))
    ]


def _checksum_bytes(hardware: Hardware) -> int:
    return 0 if hardware.kind.is_host else hardware.kind.allocated_bytes(CHECKSUM_BYTES)
