"""Hold a mask of zeros and ones, such as dropout's, as one bit per element."""

from __future__ import annotations

import torch
from torch import Tensor, UntypedStorage

# Multiplying eight bytes of zero or one by this gathers them as bits in the top byte.
_GATHER = 0x0102040810204080


class PackedMask:
    def __init__(self, mask: Tensor) -> None:
        """`mask` covers its whole storage."""
        self._dtype, numel = mask.dtype, mask.numel()
        flags = torch.empty(-(-numel // 8) * 8, dtype=torch.bool, device=mask.device)
        flags[numel:] = False
        flags[:numel] = mask.as_strided((numel,), (1,), 0)
        self._bits = flags.view(torch.int64).mul_(_GATHER).view(torch.uint8)[7::8].clone()

    def fetch(self) -> UntypedStorage:
        every_byte = torch.arange(256, dtype=torch.uint8, device=self._bits.device)
        table = ((every_byte[:, None] >> every_byte[:8]) & 1).to(self._dtype)
        return table.index_select(0, self._bits.int()).untyped_storage()
