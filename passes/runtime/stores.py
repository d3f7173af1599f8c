"""Where offloaded storages wait: pinned host memory for CUDA, and a file for the CPU."""

from __future__ import annotations

import os
import tempfile
from typing import Protocol

import torch
from torch import UntypedStorage

from ..errors import PlannerError
from ..ops import memory_of


class Parked(Protocol):
    """A storage's content, off the device. Dropping the object frees it."""

    def fetch(self) -> UntypedStorage: ...


class Store(Protocol):
    def park(self, storage: UntypedStorage) -> Parked: ...


class PinnedStore:
    def park(self, storage: UntypedStorage) -> Parked:
        return _Pinned(storage)


class _Pinned:
    def __init__(self, storage: UntypedStorage) -> None:
        self._device = storage.device
        self._host = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=True)
        self._host.untyped_storage().copy_(storage)

    def fetch(self) -> UntypedStorage:
        return self._host.to(self._device).untyped_storage()


class FileStore:
    """Files have no names, so a crash leaves none behind and processes cannot collide."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self._directory = os.fspath(directory)

    def park(self, storage: UntypedStorage) -> Parked:
        try:
            return _Filed(storage, self._directory)
        except OSError as error:
            raise PlannerError(f"Cannot offload to {self._directory}: {error}") from error


class _Filed:
    def __init__(self, storage: UntypedStorage, directory: str) -> None:
        self._nbytes = storage.nbytes()
        self._file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115
        self._file.write(memory_of(storage))

    def fetch(self) -> UntypedStorage:
        storage = UntypedStorage(self._nbytes)
        self._file.seek(0)
        self._file.readinto(memory_of(storage))
        return storage

    def __del__(self) -> None:
        if hasattr(self, "_file"):
            self._file.close()
