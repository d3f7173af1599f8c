"""Where the CPU offloads to: a file, written by a worker thread."""

import functools
import os
import tempfile
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import IO

from torch import UntypedStorage

from ..introspect.tensors import memory_of
from ..ir.errors import PlannerError
from .base import Wait
from .extents import ExtentPool, HostBudget, Lease


class _Chunk:
    def __init__(self, offset: int, nbytes: int) -> None:
        self.offset, self.process = offset, os.getpid()


@functools.cache
def _worker(process: int) -> ThreadPoolExecutor:
    """One thread, so jobs run in order. A forked process has none of its parent's threads."""
    return ThreadPoolExecutor(1, "planner-offload")


class FileStore:
    """One file without a name, so a crash leaves nothing behind and processes cannot collide."""

    def __init__(self, directory: str | os.PathLike[str], budget: HostBudget) -> None:
        self._directory, self._budget = os.path.abspath(directory), budget
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._process = os.getpid()
        self._file: IO[bytes] | None = None
        self._pool = ExtentPool(_Chunk, self._budget)

    def copy_out(self, storage: UntypedStorage) -> tuple[Lease[_Chunk], Wait]:
        if self._process != os.getpid():  # A forked child must not share its parent's file.
            self._start_afresh()
        # The one worker goes in order, so an extent's next writer cannot overtake its last user.
        lease = self._pool.lease(storage.nbytes())
        return lease, self._start("write", lease, storage)

    def copy_in(self, buffer: Lease[_Chunk]) -> tuple[UntypedStorage, Wait]:
        if any(chunk.process != os.getpid() for chunk, _, _ in buffer.parts):
            raise PlannerError(
                "This process was forked between a forward and its backward, and what that "
                "forward offloaded belongs to the parent. Run both in one process."
            )
        storage = UntypedStorage(buffer.nbytes)
        return storage, self._start("readinto", buffer, storage)

    def _start(self, method: str, lease: Lease[_Chunk], storage: UntypedStorage) -> Wait:
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(buffering=0, dir=self._directory)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
        except OSError as error:
            raise self._failure(error) from error
        # The worker gets bare memory, so that storages are freed by the training thread alone.
        memory = memory_of(storage)
        parts = [(chunk.offset + there.start, memory[here]) for chunk, there, here in lease.parts]
        job = self._file, method, parts
        return partial(self._finish, _worker(os.getpid()).submit(_move_all, *job))

    def _finish(self, copy: Future[OSError | None]) -> None:
        if error := copy.result():
            raise self._failure(error)

    def _failure(self, error: OSError) -> PlannerError:
        return PlannerError(
            f"Cannot offload to {self._directory}: {error.strerror}. Make room there, or apply "
            "the plan with another offload_dir."
        )


def _move_all(file: IO[bytes], method: str, parts: list[tuple[int, memoryview]]) -> OSError | None:
    try:
        for offset, memory in parts:
            file.seek(offset)
            while memory:
                moved = getattr(file, method)(memory)
                if not moved:
                    return OSError(0, "the file was cut short")
                memory = memory[moved:]
    except OSError as error:
        return error.with_traceback(None)
    return None
