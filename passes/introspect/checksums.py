"""Checksums of whole storages. They show what no version counter does.

That is a write through `.data`, NumPy or a raw pointer, or a kernel that now gives other bits.
"""

import functools
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage
from xxhash import xxh3_64_intdigest

from cost_models.call import TensorSpec

from ..ir.errors import PlannerError
from ..torch_compat.autograd import after_backward, in_backward
from ..torch_compat.modes import Unobserved
from .tensors import memory_of

Checksum = int | Tensor
"""On a GPU it stays there, since reading it would stall the queue."""

HOST = torch.device("cpu")
_WORDS = (torch.int64, torch.int32, torch.int16, torch.uint8)
_COLUMNS = (977, 983, 991, 997, 1009, 1013, 1019, 1021)
# CUDA sums a longer column in stages, through a buffer of some megabytes.
_MOST_ROWS = 2048
_MOST_LOOSE = 8


def checksum(storage: UntypedStorage, nbytes: int | None = None) -> Checksum:
    """Of its first `nbytes`, or of all."""
    if storage.device == HOST:
        return host_checksum(storage, nbytes)
    return device_checksum(storage, storage.nbytes() if nbytes is None else nbytes)


def host_checksum(storage: UntypedStorage, nbytes: int | None = None) -> int:
    return xxh3_64_intdigest(memory_of(storage, nbytes))


def checksum_of_elements(tensor: Tensor) -> Checksum:
    """For a tensor whose storage may have bytes that nothing wrote."""
    with Unobserved():
        span, size = TensorSpec.of(tensor).span, tensor.element_size()
        start = tensor.storage_offset() * size
        if span > tensor.numel() or start % _WORDS[0].itemsize:
            return checksum(tensor.detach().clone().untyped_storage())
        storage = tensor.untyped_storage()
        return checksum(storage[start:] if start and span else storage, span * size)


def device_checksum(storage: UntypedStorage, nbytes: int) -> Tensor:
    """Words are summed in a prime number of columns, so that moving them changes it too."""
    dtype, shape, stride = _layout(nbytes)
    with Unobserved():
        words = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, 0, shape, stride)
        sums = words.sum(1, dtype=dtype).view(-1)
        # A sum's top bit is a float's sign. Its high half is weighed apart, so that it cannot wrap.
        parts = sums.view(torch.int32) if dtype is torch.int64 else sums
        return torch.arange(1, 2 * len(parts) + 1, 2, device=storage.device).mul_(parts).sum()


@functools.lru_cache(maxsize=4096)
def _layout(nbytes: int) -> tuple[torch.dtype, tuple[int, ...], tuple[int, ...]]:
    """Batches of rows, which overlap a little so that one kernel reaches the last word.

    Their height is odd, since an even number of flipped signs in one column would cancel.
    """
    dtype = next(word for word in _WORDS if nbytes % word.itemsize == 0)
    count = nbytes // dtype.itemsize
    if count < _COLUMNS[-1]:
        return dtype, (1, 1, count), (0, 0, 1)
    columns = min(_COLUMNS, key=count.__mod__)
    rows, tail = divmod(count, columns)
    batches = -(-rows // _MOST_ROWS)
    batches += batches % 2 and not rows % 2
    step = rows // batches
    step -= (rows - (batches - 1) * step) % 2 == 0
    height = rows - (batches - 1) * step
    return dtype, (batches, height, columns + tail), (step * columns, columns, 1)


class Comparisons:
    """Raises if two checksums differ. On a GPU it finds that out once, at the end of backward."""

    def __init__(self, waits: bool = False) -> None:
        """If it `waits`, it finds that out only in `conclude`."""
        self._waits = waits
        self._errors: list[Callable[[], PlannerError]] = []
        self._differ: list[Tensor] = []
        """A flag for each. They are stacked now and then, since each takes a whole block."""
        self._stacked: list[Tensor] = []
        self._failed: Callable[[], PlannerError] | None = None

    def compare(self, first: Checksum, second: Checksum, error: Callable[[], PlannerError]) -> None:
        """`error` is kept until the end, so it must hold no tensor."""
        if isinstance(first, Tensor):
            self._errors.append(error)
            with Unobserved():
                self._differ.append(first != second)
            if len(self._differ) == _MOST_LOOSE:
                self._stack()
        elif first != second:
            self._failed = self._failed or error
        else:
            return
        if self._waits:
            return
        if not (isinstance(first, Tensor) and in_backward()):
            self.conclude()
        elif len(self._errors) == 1:
            after_backward(self.conclude)

    def _stack(self) -> None:
        if self._differ:
            with Unobserved():
                self._stacked = [torch.cat([*self._stacked, torch.stack(self._differ)])]
            self._differ = []

    def conclude(self) -> None:
        self._stack()
        failed, stacked, errors = self._failed, self._stacked, self._errors
        self._failed, self._stacked, self._errors = None, [], []
        with Unobserved():
            if stacked and (count := int(stacked[0].sum())):
                failed = errors[int(stacked[0].nonzero()[count - 1])]
        if failed:
            raise failed()
