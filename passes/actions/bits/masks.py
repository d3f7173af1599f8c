"""Pack a mask into bits, and unpack it. On the CPU that is NumPy's work, which is faster at it."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ...introspect.tensors import memory_of

# Multiplying eight bytes of zero or one by this gathers them as bits in the top byte.
_GATHER = 0x0102040810204080
_BITS_OF_EACH_BYTE = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], 1, bitorder="little")
_WORDS = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64}
# NumPy goes by parts of this many elements, since no plan counts its temporaries.
_PART = 1 << 17

Scalings = tuple[tuple[Any, float], ...]


@dataclass
class PackedMask:
    bits: Tensor
    dtype: torch.dtype
    scalings: Scalings = ()
    word: int | None = None
    """The bytes of each element that is not zero, where they were read from the mask."""

    @staticmethod
    def of(mask: Tensor) -> PackedMask:
        """`mask` has only zeros and ones, and covers its whole storage."""
        if _is_for_numpy(mask):
            return PackedMask(_packed_by_numpy(mask, _words_of(mask), None)[0], mask.dtype)
        flat = mask.as_strided((numel := mask.numel(),), (1,), 0)
        if numel % 8:
            flags = flat.new_zeros(numel + -numel % 8, dtype=torch.bool)
            flags[:numel] = flat
        else:
            flags = flat.to(torch.bool, copy=True)
        bits = flags.view(torch.int64).mul_(_GATHER).view(torch.uint8)[7::8].clone()
        return PackedMask(bits, mask.dtype)

    @staticmethod
    def if_two_valued(tensor: Tensor) -> PackedMask | None:
        """For any CPU tensor that covers its storage. None unless it is a scaled mask."""
        if not _is_for_numpy(tensor):
            return None
        words = _words_of(tensor)
        word = int(words[0] or words[:64].max() or words.max())
        bits, others = _packed_by_numpy(tensor, words, word or None)
        return None if others else PackedMask(bits, tensor.dtype, word=word)

    def then(self, op: Any, scalar: float) -> PackedMask | None:
        """The mask after `op(mask, scalar)` in place. Only the lookup table needs to know."""
        return replace(self, scalings=(*self.scalings, (op, scalar))) if self.word is None else None

    def unpack(self) -> Tensor:
        """Flat, and padded to a multiple of eight elements."""
        bits = self.bits
        if not bits.is_cpu:
            table = _scaled(_bits_of_each_byte(bits.device), self.dtype, self.scalings)
            return table.index_select(0, bits.long()).view(-1)
        rows = array_of(bits.untyped_storage())
        source = _host_table(self.dtype, self.scalings, self.word)
        mask = bits.new_empty(8 * len(rows), dtype=self.dtype)
        target = array_of(mask.untyped_storage()).reshape(len(rows), -1)
        for start in range(0, len(rows), _PART):
            source.take(rows[start : start + _PART], 0, target[start : start + _PART], "clip")
        return mask


def _is_for_numpy(mask: Tensor) -> bool:
    return mask.is_cpu and mask.element_size() in _WORDS


def _words_of(mask: Tensor) -> Any:
    return array_of(mask.untyped_storage(), _WORDS[mask.element_size()])


def array_of(storage: UntypedStorage, dtype: Any = np.uint8) -> Any:
    return np.frombuffer(memory_of(storage), dtype)


def _packed_by_numpy(mask: Tensor, words: Any, word: int | None) -> tuple[Tensor, int]:
    """Also counts the elements that are neither zero nor `word`, if that is given."""
    bits, others = mask.new_empty(-(-len(words) // 8), dtype=torch.uint8), 0
    target = array_of(bits.untyped_storage())
    for start in range(0, len(words), _PART):
        part = words[start : start + _PART]
        flags = part != 0 if word is None else part == word
        target[start // 8 : (start + _PART) // 8] = np.packbits(flags, bitorder="little")
        if word is not None:
            others += int(np.count_nonzero(part) - np.count_nonzero(flags))
    return bits, others


def _scaled(table: Tensor, dtype: torch.dtype, scalings: Scalings) -> Tensor:
    table = table.to(dtype, copy=True)
    for op, scalar in scalings:
        op(table, scalar)
    return table


@functools.cache
def _bits_of_each_byte(device: torch.device) -> Tensor:
    every_byte = torch.arange(256, dtype=torch.uint8, device=device)
    return (every_byte[:, None] >> every_byte[:8]) & 1


@functools.lru_cache(maxsize=16)
def _host_table(dtype: torch.dtype, scalings: Scalings, word: int | None) -> Any:
    """For each byte of bits, the bytes of its eight elements."""
    if word is not None:
        return np.array([0, word], _WORDS[dtype.itemsize])[_BITS_OF_EACH_BYTE].view(np.uint8)
    table = _scaled(torch.from_numpy(_BITS_OF_EACH_BYTE), dtype, scalings)
    return np.array(memory_of(table.untyped_storage()), np.uint8).reshape(256, -1)
