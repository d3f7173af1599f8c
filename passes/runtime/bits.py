"""Hold a mask of zeros and ones, such as dropout's, as one bit per element."""

from __future__ import annotations

import copy
import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ..introspect.tensors import memory_of

# Multiplying eight bytes of zero or one by this gathers them as bits in the top byte.
_GATHER = 0x0102040810204080


class PackedMask:
    scalings: tuple[tuple[Any, float], ...] = ()

    def __init__(self, mask: Tensor) -> None:
        """`mask` covers its whole storage."""
        self._dtype = mask.dtype
        self.numel = numel = mask.numel()
        flat = mask.as_strided((numel,), (1,), 0)
        if numel % 8:
            flags = flat.new_zeros(numel + -numel % 8, dtype=torch.bool)
            flags[:numel] = flat
        else:
            flags = flat.to(torch.bool, copy=True)
        self._bits = flags.view(torch.int64).mul_(_GATHER).view(torch.uint8)[7::8].clone()

    def then(self, op: Any, scalar: float) -> PackedMask:
        """The mask after `op(mask, scalar)` in place. Only the lookup table needs to know."""
        scaled = copy.copy(self)
        scaled.scalings = (*self.scalings, (op, scalar))
        return scaled

    def fetch(self) -> UntypedStorage:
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


def _array(storage: UntypedStorage, dtype: Any) -> Any:
    return np.frombuffer(memory_of(storage), dtype)


@functools.cache
def _bits_of_each_byte(device: torch.device) -> Tensor:
    every_byte = torch.arange(256, dtype=torch.uint8, device=device)
    return (every_byte[:, None] >> every_byte[:8]) & 1
