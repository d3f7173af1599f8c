"""Where CUDA offloads to: pinned host memory."""

import mmap
import os
import weakref
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ..introspect.tensors import as_bytes
from ..ir.errors import PlannerError
from .base import Bytes, Wait
from .extents import ExtentPool, HostBudget, Lease

_PORTABLE_AND_MAPPED = 3


def pinned_bytes(place: torch.device, nbytes: int) -> Bytes:
    """Of just that size. torch's own pool rounds up to a power of two, and keeps each block."""
    runtime: Any = torch.cuda.cudart()
    try:
        mapping = mmap.mmap(-1, nbytes)
        region = np.frombuffer(mapping, np.uint8)
        status = runtime.cudaHostRegister(region.ctypes.data, nbytes, _PORTABLE_AND_MAPPED)
        torch.cuda.check_error(int(status))
    except (OSError, torch.cuda.CudaError) as error:
        _clear_last_error(place)
        raise PlannerError(
            f"Cannot pin {nbytes} more bytes of host memory to offload to: {error}. Free some "
            "RAM, or plan again with a smaller host_budget."
        ) from error
    unpin = weakref.finalize(region, _unpin, place, region.ctypes.data, mapping, os.getpid())
    unpin.atexit = False
    return region


def _unpin(place: torch.device, address: int, mapping: mmap.mmap, process: int) -> None:
    if process == os.getpid():
        torch.cuda.synchronize(place)  # Queued kernels may still use it.
        runtime: Any = torch.cuda.cudart()
        runtime.cudaHostUnregister(address)


def _clear_last_error(place: torch.device) -> None:
    """CUDA keeps it for the next launch, which should be ours and not the user's."""
    with suppress(RuntimeError):
        torch.ones(1, device=place)


class SideStreams:
    """Copies beside the compute stream. Events order them: `record_stream` would delay frees."""

    def __init__(self, place: torch.device) -> None:
        self.place, self._out, self._in = place, torch.cuda.Stream(place), torch.cuda.Stream(place)

    def copy_out(self, target: Tensor, source: Tensor) -> Wait:
        return _beside(self._out, partial(target.copy_, source, non_blocking=True))[1]

    def copy_in(self, target: Tensor, source: Tensor) -> Wait:
        return _beside(self._in, partial(target.copy_, source, non_blocking=True))[1]

    def beside(self, work: Callable[[], Any]) -> tuple[Any, Wait]:
        return _beside(self._out, work)


def _beside(side: torch.cuda.Stream, work: Callable[[], Any]) -> tuple[Any, Wait]:
    compute = torch.cuda.current_stream(side.device)
    # Going out, the producer must be done. Coming in, so must the block's last user.
    side.wait_stream(compute)
    with torch.cuda.stream(side):
        result = work()
    return result, partial(compute.wait_event, side.record_event())


class PinnedStore:
    def __init__(self, place: torch.device, budget: HostBudget) -> None:
        self._place, self._out, self._in = place, torch.cuda.Stream(place), torch.cuda.Stream(place)
        self._pool = ExtentPool(lambda _, nbytes: pinned_bytes(place, nbytes), budget)
        budget.pools.add(self._pool)
        self._has_fetched = False

    def copy_out(self, storage: UntypedStorage) -> tuple[Lease[Bytes], Wait]:
        lease = self._pool.lease(storage.nbytes())
        if self._has_fetched:  # A copy may still be reading what was given back.
            self._has_fetched = False
            self._out.wait_stream(self._in)
        return lease, _beside(self._out, partial(_copy, lease, as_bytes(storage), True))[1]

    def copy_in(self, buffer: Lease[Bytes]) -> tuple[UntypedStorage, Wait]:
        storage, self._has_fetched = UntypedStorage(buffer.nbytes, device=self._place), True
        return storage, _beside(self._in, partial(_copy, buffer, as_bytes(storage), False))[1]


def _copy(lease: Lease[Bytes], on_device: Tensor, goes_out: bool) -> None:
    for chunk, there, here in lease.parts:
        pair = torch.from_numpy(chunk[there]), on_device[here]
        target, source = pair if goes_out else pair[::-1]
        target.copy_(source, non_blocking=True)
