"""Hold a mask of zeros and ones, such as dropout's, as one bit per element."""

from __future__ import annotations

from typing import Any, ClassVar

import torch
from torch import Tensor

from cost_models.call import TensorSpec
from cost_models.devices import DeviceKind
from cost_models.hardware import Hardware
from cost_models.op_facts import ALLOCATIONS, MASK_DRAWS, SCALINGS

from ...introspect.tensors import covers
from ...ir.actions import Choices, Packed, SavedStorage, SavedTensorAction
from ...ir.graph import Op
from ...ir.problem import PackedCost
from ...lower.problem import Lowered
from ...simulate.references import Lifetime, Outcome
from ...torch_compat.modes import Unobserved
from . import draws
from .masks import PackedMask

# The bits of each byte, made once for all masks, and their copy in a mask's dtype.
_BIT_TABLE_BYTES, _LOOKUP_TABLE_BYTES = 2048, 16 << 10
# A mask is drawn faster only on the tape, where each of dropout's four ops takes two.
_RECORDS_OF_DROPOUT = 8


class Bits(SavedTensorAction):
    word, flag, reason = "checkpoint", "as_bits", "a mask, so bits hold it without loss"
    feature, replays = "masks as bits", True
    fields: ClassVar = {flag: (bool, False)}

    def price(self, saved: SavedStorage) -> PackedCost | None:
        masks, hardware = _masks_among(saved), saved.hardware
        if len(masks) != 1:
            return None
        value, _, mask = masks[0]
        flags = hardware.kind.allocated_bytes(mask.numel + -mask.numel % 8)
        gain = sum(self.seconds_saved_on_the_tape(op, hardware.kind) for _, op in saved.writes)
        gain = max(0.0, gain - _RECORDS_OF_DROPOUT * saved.record_seconds)
        return PackedCost(
            self,
            value,
            device_bytes=hardware.kind.allocated_bytes(-(-mask.numel // 8)),
            seconds=(
                max(0.0, _seconds("pack_mask", mask, 4, hardware) - gain),
                _seconds("unpack_mask", mask, 1, hardware),
            ),
            scratch_bytes=(flags, flags + _LOOKUP_TABLE_BYTES),
        )

    def seconds_saved_on_the_tape(self, op: Op, kind: DeviceKind) -> float:
        return draws.seconds_saved(op) if kind.is_host else 0.0

    def simulate(self, lowered: Lowered, choices: Choices, outcome: Outcome) -> None:
        outcome.lifetimes.append(Lifetime(_BIT_TABLE_BYTES, 0, lowered.problem.op_count))

    def pack_result(self, tensor: Tensor) -> PackedMask | None:
        if tensor.dtype is not torch.bool or not covers(tensor):
            return None
        with Unobserved():
            return PackedMask.of(tensor)

    def packs_on_return(self, tensor: TensorSpec, kind: DeviceKind) -> bool:
        """To read a GPU's values would stall its queue."""
        return tensor.dtype is torch.bool or (kind.is_host and tensor.dtype.is_floating_point)

    def pack_on_return(self, tensor: Tensor) -> PackedMask | None:
        if tensor.is_cpu and tensor.is_floating_point() and covers(tensor):
            return PackedMask.if_two_valued(tensor)
        return self.pack_result(tensor)

    def write(
        self, packed: Packed | None, op: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> PackedMask | None:
        """Neither drawing a mask nor scaling it needs a replay."""
        if name in MASK_DRAWS and covers(args[0]):
            if args[0].is_cpu and draws.can_draw(TensorSpec.of(args[0]), args[1:], kwargs):
                return draws.draw(*args)
            op(*args, **kwargs)
            return PackedMask.of(args[0])
        is_scaled = _is_scaling(name, args, kwargs) and covers(args[0])
        if is_scaled and isinstance(packed, PackedMask) and (scaled := packed.then(op, args[1])):
            op(*args)
            return scaled
        return None


BITS = Bits()


def _masks_among(saved: SavedStorage) -> list[tuple[int, int, TensorSpec]]:
    """Each of its values that is a mask, with the op index at which that is made."""
    storage, allocated_bytes = saved.storage, saved.hardware.kind.allocated_bytes
    masks: list[tuple[int, int, TensorSpec]] = []
    for value, op in saved.writes:
        call, results = op.call, op.makes or op.writes
        if not call or call.name in ALLOCATIONS or len(results) != len(call.outputs):
            continue
        spec = call.outputs[results.index(storage)] if storage in results else None
        if not spec or storage.nbytes != allocated_bytes(spec.dense_bytes):
            continue
        follows_a_mask = masks and masks[-1][1] == op.op_index - 1
        if call.name in MASK_DRAWS or spec.dtype is torch.bool:
            masks.append((value, op.op_index, spec))
        elif follows_a_mask and _is_scaling(call.name, call.args, call.kwargs):
            masks[-1] = value, op.op_index, spec  # Scaling it changes only the lookup table.
    return masks


def _is_scaling(name: str, args: tuple[Any, ...], kwargs: object) -> bool:
    return name in SCALINGS and len(args) == 2 and isinstance(args[1], (int, float)) and not kwargs


def _seconds(family: str, mask: TensorSpec, more_bytes: int, hardware: Hardware) -> float:
    """`more_bytes` is the traffic for each element, besides that of the mask itself."""
    rate = hardware.op_flops.get(family, hardware.flops["float32"])
    traffic = mask.numel * (mask.dtype.itemsize + more_bytes) / hardware.memory_bandwidth
    return 4 * hardware.launch_seconds + max(mask.numel / rate, traffic) / hardware.efficiency
