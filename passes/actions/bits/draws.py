"""Draw a mask on the CPU straight into bits.

torch's kernel takes one word from the generator for each element, and branches on it. That branch
is often mispredicted, so it is faster to take the same words in bulk and compare them all at once.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cost_models.call import TensorSpec
from cost_models.op_facts import MASK_DRAWS

from ...ir.graph import Op
from ...torch_compat.modes import Unobserved
from .masks import PackedMask, array_of

# The low bits of a word make a double in [0, 1), which is compared with the probability.
_MANTISSAS = 1 << 53
_DTYPES = frozenset({torch.float32, torch.float64, torch.bfloat16, torch.float16})
# In elements. The words of one part stay in the cache, and a smaller mask would gain nothing.
_PART, _LEAST = 1 << 16, 1 << 14
_SAVED_SHARE = 0.3


def can_draw(mask: TensorSpec, arguments: tuple[Any, ...], kwargs: object) -> bool:
    """Whether `draw` stands for the CPU's `bernoulli_` with these further arguments."""
    if kwargs or len(arguments) != 1 or type(probability := arguments[0]) is not float:
        return False
    is_suitable = mask.numel >= _LEAST and mask.is_contiguous and mask.dtype in _DTYPES
    return is_suitable and 0 <= probability <= 1 and _draws_as_torch_does(mask.dtype)


def seconds_saved(op: Op) -> float:
    """If `draw` can take this op's place on the CPU."""
    call = op.call
    if call and call.name in MASK_DRAWS and can_draw(call.args[0], call.args[1:], call.kwargs):
        return _SAVED_SHARE * op.node.meta["cost"].seconds
    return 0.0


def draw(mask: Tensor, probability: float, generator: torch.Generator | None = None) -> PackedMask:
    """Fill `mask` too, and leave the generator where `mask.bernoulli_(probability)` would."""
    flat, count, limit = mask.view(-1), mask.numel(), math.ceil(probability * _MANTISSAS)
    bits = mask.new_empty(-(-count // 8), dtype=torch.uint8)
    target, words = array_of(bits.untyped_storage()), np.empty(min(count, _PART), np.int64)
    for start in range(0, count, _PART):
        flags = _mantissas(words[: count - start], generator) < limit
        target[start // 8 : (start + _PART) // 8] = np.packbits(flags, bitorder="little")
        flat[start : start + _PART].copy_(torch.from_numpy(flags.view(np.uint8)))
    return PackedMask(bits, mask.dtype)


def _mantissas(words: Any, generator: torch.Generator | None) -> Any:
    torch.from_numpy(words).random_(-(1 << 63), None, generator=generator)
    words &= _MANTISSAS - 1
    return words


@functools.cache
def _draws_as_torch_does(dtype: torch.dtype) -> bool:
    """Some builds draw with MKL. A probability on each side of one draw shows any rounding too."""
    with Unobserved():
        edge = int(_mantissas(np.empty(1, np.int64), _seeded())[0]) / _MANTISSAS
        ours, theirs = (
            torch.frombuffer(bytearray(_LEAST * dtype.itemsize), dtype=dtype) for _ in range(2)
        )
        for probability in edge, math.nextafter(edge, 1):
            draw(ours, probability, own := _seeded())
            theirs.bernoulli_(probability, generator=(stock := _seeded()))
            if not (ours.equal(theirs) and own.get_state().equal(stock.get_state())):
                return False
    return True


def _seeded() -> torch.Generator:
    return torch.Generator("cpu").manual_seed(0)
