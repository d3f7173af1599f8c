"""Host memory that a device can address: a mapped file for the CPU, and pinned RAM for CUDA."""

import ctypes
import mmap
import os
import platform
import sys
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from ..introspect.tensors import as_bytes
from ..ir import PathLike
from ..ir.errors import PlannerError
from ..torch_compat.modes import Unobserved
from ..torch_compat.tensors import CAN_SWAP_MEMORY
from .base import Bytes, Wait
from .pinned import SideStreams, pinned_bytes


def why_no_host_memory() -> str | None:
    if not CAN_SWAP_MEMORY:
        return f"torch {torch.__version__} cannot move a storage: upgrade to 2.13 or later"
    if sys.platform != "linux" or "microsoft" in platform.release().lower():
        return "it needs Linux. Windows and WSL cannot map that much host memory for a device"
    return None


class MappedFile:
    """One file without a name. Python maps it, since torch's own mappings count as allocated."""

    def __init__(self, directory: PathLike) -> None:
        self._directory = os.path.abspath(directory)
        self._file: IO[bytes] | None = None
        self._rest: Bytes = np.empty(0, np.uint8)
        self._end = 0

    def reserve(self, nbytes: int) -> Bytes:
        size = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        try:
            if self._file is None:
                self._file = tempfile.TemporaryFile(dir=self._directory)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            if len(self._rest) < size:  # Each mapping takes a descriptor, so they double.
                length = max(size, self._end)
                self._file.truncate(self._end + length)
                mapping = mmap.mmap(self._file.fileno(), length, offset=self._end)
                self._rest, self._end = np.frombuffer(mapping, np.uint8), self._end + length
            # Otherwise a full disk would kill the process at the first write.
            os.posix_fallocate(self._file.fileno(), self._end - len(self._rest), size)
        except OSError as error:
            raise PlannerError(
                f"Cannot offload to {self._directory}: {error.strerror}. Make room there, or "
                "apply the plan with another offload_dir."
            ) from error
        region, self._rest = self._rest[:size], self._rest[size:]
        return region

    def mapped(self, host_array: Bytes) -> UntypedStorage:
        return torch.from_numpy(host_array).untyped_storage()

    def copy_out(self, target: Tensor, source: Tensor) -> Wait:
        target.copy_(source)
        return lambda: None

    copy_in = copy_out

    def beside(self, work: Callable[[], Any]) -> tuple[Any, Wait]:
        return work(), lambda: None


class PinnedMemory(SideStreams):
    _is_tried = False

    def reserve(self, nbytes: int) -> Bytes:
        region = pinned_bytes(self.place, nbytes)
        if _device_pointer(region.ctypes.data) != region.ctypes.data:
            raise _cannot_map("it gives registered memory another address on the device")
        if not self._is_tried:
            self._try_copies(region[: mmap.PAGESIZE])
            self._is_tried = True
        return region

    def _try_copies(self, host_array: Bytes) -> None:
        """`.cpu()` names the direction of its copy, and for mapped memory CUDA leaves that open."""
        with Unobserved():
            pattern = torch.arange(len(host_array), device="cpu").to(torch.uint8)

            def survives(tensor: Tensor) -> bool:
                return torch.equal(tensor.copy_(pattern).copy_(tensor.clone()).cpu(), pattern)

            ordinary, mapped = pattern.to(self.place), as_bytes(self.mapped(host_array))
            if survives(ordinary) and not survives(mapped):
                raise _cannot_map("its copies to and from registered memory give other bytes")
            torch.cuda.current_stream(self.place).synchronize()

    def mapped(self, host_array: Bytes) -> UntypedStorage:
        return torch.as_tensor(_OnDevice(host_array), device=self.place).untyped_storage()


def _device_pointer(address: int) -> int | None:
    """torch has no binding for this, but loads CUDA's runtime for the whole process."""
    pointer = ctypes.c_void_p()
    ask = ctypes.CDLL(None).cudaHostGetDevicePointer
    return None if ask(ctypes.byref(pointer), ctypes.c_void_p(address), 0) else pointer.value


def _cannot_map(why: str) -> PlannerError:
    return PlannerError(
        f"This GPU cannot work on host memory in place: {why}. Plan with offload=False and "
        "without offload_states, or pin the states and outputs to keep."
    )


class _OnDevice:
    """The storage that torch makes of it keeps it alive."""

    def __init__(self, host_array: Bytes) -> None:
        self._host_array = host_array
        self.__cuda_array_interface__ = host_array.__array_interface__ | {"version": 2}
