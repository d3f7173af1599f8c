"""A last line of defence: compare a few elements of each rebuilt tensor with the original's.

It catches what no version counter shows, such as a weight changed through `.data`, or a kernel
that now picks another algorithm. It cannot catch a change to a few elements elsewhere.
"""

import functools
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from cost_models.memory import SAMPLE_WORDS

from ..ir.errors import PlannerError
from ..torch.autograd import after_backward, in_backward
from ..torch.tensors import HOST_WORDS

Sample = bytes | Tensor
_CPU = torch.device("cpu")


class Named(Protocol):
    @property
    def name(self) -> str: ...


def sample(storage: UntypedStorage) -> Sample:
    if storage.device != _CPU:
        return device_sample(storage)
    first, (span, stride) = storage.data_ptr() // 4, _span(storage.nbytes())
    return HOST_WORDS[first : first + span : stride].tobytes()


@functools.lru_cache(maxsize=4096)
def _span(nbytes: int) -> tuple[int, int]:
    stride = _stride(words := nbytes // 4)
    return min(words, SAMPLE_WORDS * stride), stride


def device_sample(storage: UntypedStorage) -> Tensor:
    words = storage.nbytes() // 4
    flat = torch.empty(0, dtype=torch.int32, device=storage.device)
    return flat.set_(storage, 0, (min(words, SAMPLE_WORDS),), (_stride(words),)).clone()


def _stride(words: int) -> int:
    return max(1, (words // SAMPLE_WORDS - 1) | 1)  # Odd, so that it does not stay in one column.


class SpotChecks:
    """On a GPU the verdict is read once, at the end of backward, since reading stalls the queue."""

    def __init__(self) -> None:
        self._differs: Tensor | None = None
        self._names: list[str] = []

    def compare(self, what: Named, expected: Sample, storage: UntypedStorage) -> None:
        if isinstance(expected, bytes):
            if expected != sample(storage):
                raise _mismatch(what.name)
        elif in_backward():
            self.compare_later(what.name, expected, storage)
        elif not torch.equal(expected, device_sample(storage)):
            raise _mismatch(what.name)

    def compare_later(self, name: str, expected: Tensor, storage: UntypedStorage) -> None:
        position = (expected != device_sample(storage)).any() * (len(self._names) + 1)
        if self._differs is None:
            after_backward(self._conclude)
        self._differs = position if self._differs is None else self._differs.maximum(position)
        self._names.append(name)

    def _conclude(self) -> None:
        differs, names, self._differs, self._names = self._differs, self._names, None, []
        if differs is not None and (position := int(differs)):
            raise _mismatch(names[position - 1])


def _mismatch(name: str) -> PlannerError:
    return PlannerError(
        f"Recomputing {name} gave other values than the forward did. Something that it is computed "
        "from was changed unseen (through .data, NumPy or a raw pointer), or a backend setting "
        "differs between forward and backward. Discard this step's gradients. Make that change "
        "after backward, or pin this module to keep."
    )
