"""Where offloaded storages wait: pinned host memory for CUDA, and a file for the CPU.

A store only starts copies. It never allocates or frees device memory, and never decides when.
"""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import IO, Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from ..errors import PlannerError
from ..ops import as_bytes, memory_of

Wait = Callable[[], None]
"""After it returns, the training thread may use or free the copy's device storage."""


class Store(Protocol):
    def copy_out(self, storage: UntypedStorage) -> tuple[Any, Wait]:
        """Also returns the host buffer, which goes back to the pool when it is dropped."""

    def copy_in(self, buffer: Any, storage: UntypedStorage) -> Wait:
        """The buffer's `copy_out` has been waited for."""


class PinnedStore:
    """Copies run on side streams. Events order them, since `record_stream` would delay frees."""

    def __init__(self) -> None:
        self._streams: dict[tuple[torch.device, str], torch.cuda.Stream] = {}

    def copy_out(self, storage: UntypedStorage) -> tuple[Tensor, Wait]:
        if storage.device.type != "cuda":
            raise PlannerError(
                "This plan offloads from a GPU, and the model is not on one. Move it there, or "
                "say where to offload to: plan.apply(model, offload_dir=...)."
            )
        buffer = pinned_buffer(storage.nbytes())
        return buffer, self._copy(buffer, as_bytes(storage), storage.device, "out")

    def copy_in(self, buffer: Tensor, storage: UntypedStorage) -> Wait:
        return self._copy(as_bytes(storage), buffer, storage.device, "in")

    def _copy(self, target: Tensor, source: Tensor, device: torch.device, way: str) -> Wait:
        if (device, way) not in self._streams:
            self._streams[device, way] = torch.cuda.Stream(device)
        side, compute = self._streams[device, way], torch.cuda.current_stream(device)
        # Going out, the producer must be done. Coming in, so must the block's last user.
        side.wait_stream(compute)
        with torch.cuda.stream(side):
            target.copy_(source, non_blocking=True)
        return partial(compute.wait_event, side.record_event())


def pinned_buffer(nbytes: int) -> Tensor:
    """torch pools these across steps, and reuses one only once its copies are done."""
    try:
        return torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)
    except RuntimeError as error:
        raise PlannerError(
            f"Cannot pin {nbytes} more bytes of host memory to offload to: {error} "
            "Plan again with a smaller host_budget, or with offload=False."
        ) from error


class _Extent:
    """A place in the file."""

    def __init__(self, offset: int) -> None:
        self.offset = offset


class _Worker:
    """Runs jobs in order, on a thread that ends whenever there are none left."""

    def __init__(self) -> None:
        self._jobs: deque[tuple[Future[OSError | None], Callable[[], OSError | None]]] = deque()
        self._lock, self._running = threading.Lock(), False

    def submit(self, job: Callable[[], OSError | None]) -> Future[OSError | None]:
        done: Future[OSError | None] = Future()
        with self._lock:
            self._jobs.append((done, job))
            if not self._running:
                threading.Thread(target=self._work, name="planner-offload").start()
                self._running = True
        return done

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs:
                    self._running = False
                    return
                done, job = self._jobs.popleft()
            done.set_result(job())


class FileStore:
    """One file without a name, so a crash leaves nothing behind and processes cannot collide."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = os.path.abspath(directory)
        self._file: IO[bytes] | None = None
        self._free: dict[int, list[int]] = defaultdict(list)
        self._worker = _Worker()
        self.reserved_bytes = 0

    def copy_out(self, storage: UntypedStorage) -> tuple[_Extent, Wait]:
        # Sizes round up so that other batches reuse the extents. What is unwritten takes no disk.
        size = 1 << (storage.nbytes() - 1).bit_length()
        if not self._free[size]:
            self._free[size].append(self.reserved_bytes)
            self.reserved_bytes += size
        extent = _Extent(self._free[size].pop())
        # The one worker goes in order, so the extent's next writer cannot overtake its last user.
        weakref.finalize(extent, self._free[size].append, extent.offset)
        return extent, self._start(os.pwritev, extent, storage)

    def copy_in(self, buffer: _Extent, storage: UntypedStorage) -> Wait:
        return self._start(os.preadv, buffer, storage)

    def _start(self, move: Any, extent: _Extent, storage: UntypedStorage) -> Wait:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
        except OSError as error:
            raise self._failure(error) from error
        # The worker gets bare memory, so that storages are freed by the training thread alone.
        job = move, self._file.fileno(), memory_of(storage), extent.offset
        return partial(self._finish, self._worker.submit(partial(_move_all, *job)))

    def _finish(self, copy: Future[OSError | None]) -> None:
        if error := copy.result():
            raise self._failure(error)

    def _failure(self, error: OSError) -> PlannerError:
        return PlannerError(
            f"Cannot offload to {self._directory}: {error.strerror}. Make room there, or apply "
            "the plan with another offload_dir."
        )


def _move_all(move: Any, descriptor: int, memory: memoryview, offset: int) -> OSError | None:
    try:
        while memory:
            moved = move(descriptor, [memory], offset)
            if not moved:
                return OSError(0, "the file was cut short")
            memory, offset = memory[moved:], offset + moved
    except OSError as error:
        return error.with_traceback(None)
    return None
