"""Where CUDA offloads to: pinned host memory."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ..introspect.tensors import as_bytes
from ..ir.errors import PlannerError
from ..torch_compat.backends import pinned_allocator
from .base import Wait


class StockStore:
    """`save_on_cpu` makes these copies, on the compute stream.

    It is given each storage as bytes, since it would make a tensor of other strides contiguous.
    """

    def __init__(self) -> None:
        self._stock = torch.autograd.graph.save_on_cpu(pin_memory=True)

    def copy_out(self, storage: UntypedStorage) -> tuple[Any, Wait]:
        with _pinning(storage.nbytes()):
            return self._stock.pack_hook(as_bytes(storage)), lambda: None

    def copy_in(self, buffer: Any) -> tuple[UntypedStorage, Wait]:
        return self._stock.unpack_hook(buffer).untyped_storage(), lambda: None


class SideStreams:
    """Copies beside the compute stream. Events order them: `record_stream` would delay frees."""

    def __init__(self, place: torch.device) -> None:
        self.place, self._out, self._in = place, torch.cuda.Stream(place), torch.cuda.Stream(place)

    def copy_out(self, target: Tensor, source: Tensor) -> Wait:
        return self._copy(target, source, self._out)

    def copy_in(self, target: Tensor, source: Tensor) -> Wait:
        return self._copy(target, source, self._in)

    def beside(self, work: Callable[[], Any]) -> tuple[Any, Wait]:
        return self._run(work, self._out)

    def _copy(self, target: Tensor, source: Tensor, side: torch.cuda.Stream) -> Wait:
        return self._run(partial(target.copy_, source, non_blocking=True), side)[1]

    def _run(self, work: Callable[[], Any], side: torch.cuda.Stream) -> tuple[Any, Wait]:
        compute = torch.cuda.current_stream(self.place)
        # Going out, the producer must be done. Coming in, so must the block's last user.
        side.wait_stream(compute)
        with torch.cuda.stream(side):
            result = work()
        return result, partial(compute.wait_event, side.record_event())


class PinnedStore:
    def __init__(self, place: torch.device) -> None:
        self._streams = SideStreams(place)

    def copy_out(self, storage: UntypedStorage) -> tuple[Tensor, Wait]:
        buffer = pinned_buffer(storage.nbytes())
        return buffer, self._streams.copy_out(buffer, as_bytes(storage))

    def copy_in(self, buffer: Tensor) -> tuple[UntypedStorage, Wait]:
        storage = UntypedStorage(len(buffer), device=self._streams.place)
        return storage, self._streams.copy_in(as_bytes(storage), buffer)


def pinned_buffer(nbytes: int) -> Tensor:
    """From torch's pool. Unlike `empty`, a bare storage is not filled in deterministic mode."""
    with _pinning(nbytes):
        return as_bytes(UntypedStorage(nbytes, allocator=pinned_allocator()))


@contextmanager
def _pinning(nbytes: int) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise PlannerError(
            f"Cannot pin {nbytes} more bytes of host memory to offload to: {error} "
            "Plan again with a smaller host_budget, or with offload=False."
        ) from error
