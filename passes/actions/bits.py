"""Hold a mask of zeros and ones, such as dropout's, as one bit per element."""

from __future__ import annotations

import copy
import functools
import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from cost_models.call import TensorSpec
from cost_models.devices import DeviceKind
from cost_models.hardware import Hardware
from cost_models.op_facts import ALLOCATIONS, MASK_DRAWS, SCALINGS

from ..introspect.tensors import covers, memory_of
from ..ir.actions import Choices, Packed, SavedStorage, SavedTensorAction
from ..ir.problem import PackedCost
from ..lower.problem import Lowered
from ..simulate.references import Lifetime, Outcome
from ..torch_compat.modes import Unobserved

# Multiplying eight bytes of zero or one by this gathers them as bits in the top byte.
_GATHER = 0x0102040810204080
# The bits of each byte, made once for all masks, and their copy in a mask's dtype.
_BIT_TABLE_BYTES, _LOOKUP_TABLE_BYTES = 2048, 16 << 10
_COMPARED_BY_NUMPY = {torch.float32: np.float32, torch.bool: np.uint8}
_PART = 1 << 17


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
        return PackedCost(
            self,
            value,
            device_bytes=hardware.kind.allocated_bytes(-(-mask.numel // 8)),
            seconds=(
                _seconds("pack_mask", mask, 4, hardware),
                _seconds("unpack_mask", mask, 1, hardware),
            ),
            scratch_bytes=(flags, flags + _LOOKUP_TABLE_BYTES),
        )

    def simulate(self, lowered: Lowered, choices: Choices, outcome: Outcome) -> None:
        outcome.lifetimes.append(Lifetime(_BIT_TABLE_BYTES, 0, lowered.problem.op_count))

    def pack_result(self, tensor: Tensor) -> PackedMask | None:
        if tensor.dtype is not torch.bool or not covers(tensor):
            return None
        with Unobserved():
            return PackedMask(tensor)

    def packs_on_return(self, tensor: TensorSpec, kind: DeviceKind) -> bool:
        """To read a GPU's values would stall its queue."""
        return tensor.dtype is torch.bool or (kind.is_host and tensor.dtype.is_floating_point)

    def pack_on_return(self, tensor: Tensor) -> PackedMask | None:
        if tensor.is_cpu and tensor.is_floating_point() and covers(tensor):
            return _packed_if_two_valued(tensor)
        return self.pack_result(tensor)

    def write(
        self, packed: Packed | None, op: Any, name: str, args: Any, kwargs: dict[str, Any]
    ) -> PackedMask | None:
        """Neither drawing a mask nor scaling it needs a replay."""
        if name in MASK_DRAWS and covers(args[0]):
            op(*args, **kwargs)
            return PackedMask(args[0])
        if isinstance(packed, PackedMask) and _is_scaling(name, args, kwargs) and covers(args[0]):
            op(*args)
            return packed.then(op, args[1])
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


class PackedMask:
    scalings: tuple[tuple[Any, float], ...] = ()

    def __init__(self, mask: Tensor, bits: Tensor | None = None) -> None:
        """`mask` covers its whole storage."""
        self._dtype, self.numel = mask.dtype, mask.numel()
        self._bits = _bits_of(mask) if bits is None else bits

    def then(self, op: Any, scalar: float) -> PackedMask:
        """The mask after `op(mask, scalar)` in place. Only the lookup table needs to know."""
        scaled = copy.copy(self)
        scaled.scalings = (*self.scalings, (op, scalar))
        return scaled

    def unpack(self) -> UntypedStorage:
        table = _bits_of_each_byte(self._bits.device).to(self._dtype, copy=True)
        for op, scalar in self.scalings:
            op(table, scalar)
        rows = self._bits.long()
        if not rows.is_cpu:
            return table.index_select(0, rows).untyped_storage()
        # For rows this short, NumPy's gather is three times as fast as torch's.
        mask = table.new_empty(len(rows), 8).untyped_storage()
        source = _array(table.untyped_storage(), np.uint8).reshape(256, -1)
        target = _array(mask, np.uint8).reshape(len(rows), -1)
        source.take(_array(rows.untyped_storage(), np.int64), 0, target, "clip")
        return mask


def _bits_of(mask: Tensor) -> Tensor:
    if mask.is_cpu and mask.dtype in _COMPARED_BY_NUMPY:  # It takes a third less time than torch.
        source = _array(mask.untyped_storage(), _COMPARED_BY_NUMPY[mask.dtype])
        return _packed_by_numpy(mask, source)[0]
    flat = mask.as_strided((numel := mask.numel(),), (1,), 0)
    if numel % 8:
        flags = flat.new_zeros(numel + -numel % 8, dtype=torch.bool)
        flags[:numel] = flat
    else:
        flags = flat.to(torch.bool, copy=True)
    return flags.view(torch.int64).mul_(_GATHER).view(torch.uint8)[7::8].clone()


def _packed_if_two_valued(mask: Tensor) -> PackedMask | None:
    """None unless each element has the very bits of zero, or of one scale that is at least one."""
    words = _array(mask.untyped_storage(), f"u{mask.element_size()}")
    first = int(words[:64].argmax())
    first = first if words[first] else int(words.argmax())
    scale = mask.as_strided((), (), first).item() if words[first] else 1.0
    bits, others = _packed_by_numpy(mask, words, words[first] or None)
    if others or not 1 <= scale < math.inf:
        return None
    packed = PackedMask(mask, bits)
    packed.scalings = ((Tensor.mul_, scale),)
    return packed


def _packed_by_numpy(mask: Tensor, source: Any, scale: Any = None) -> tuple[Tensor, int]:
    """Also counts what is neither zero nor `scale`. It goes by parts, as no plan counts flags."""
    bits, others = mask.new_empty(-(-len(source) // 8), dtype=torch.uint8), 0
    target = _array(bits.untyped_storage(), np.uint8)
    for start in range(0, len(source), _PART):
        flags = (part := source[start : start + _PART]) != 0
        target[start // 8 : (start + _PART) // 8] = np.packbits(flags, bitorder="little")
        if scale is not None:
            others += int(np.count_nonzero(flags) - np.count_nonzero(part == scale))
    return bits, others


def _array(storage: UntypedStorage, dtype: Any) -> Any:
    return np.frombuffer(memory_of(storage), dtype)


@functools.cache
def _bits_of_each_byte(device: torch.device) -> Tensor:
    every_byte = torch.arange(256, dtype=torch.uint8, device=device)
    return (every_byte[:, None] >> every_byte[:8]) & 1
