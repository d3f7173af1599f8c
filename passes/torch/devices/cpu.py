"""The CPU. Its allocator is read through the profiler, and it offloads to a file."""

import itertools
import os
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import UntypedStorage
from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

from cost_models.devices import CPU

from ...ir import PathLike
from ...ir.errors import PlannerError
from .. import AUTOGRAD
from ..tensors import is_away
from .base import Device, HostMemory, Store
from .file_store import FileStore
from .host_memory import MappedFile


class Cpu(Device):
    kind, autocast_key = CPU, "AutocastCPU"

    def generator(self) -> torch.Generator:
        return torch.default_generator

    def peak_bytes(self, work: Callable[[], object], resident: Iterable[UntypedStorage]) -> int:
        if profiler_is_running():
            raise PlannerError(
                "measure reads the allocator through the profiler. Stop yours first."
            )
        return sum(s.nbytes() for s in resident if not is_away(s)) + self.taken_bytes(work)

    def taken_bytes(self, work: Callable[[], object]) -> int:
        return max(accumulate(allocator_changes(work), initial=0))

    def new_store(self, directory: PathLike | None, overlaps: bool) -> Store:
        return FileStore(_checked(directory))

    def host_memory(self, directory: PathLike | None) -> HostMemory:
        return MappedFile(_checked(directory))


def _checked(directory: PathLike | None) -> PathLike:
    if directory is None:
        raise PlannerError(
            "This plan offloads, and the model is not on a GPU. Move it to one, or say where "
            "to offload to: plan.apply(model, offload_dir=...)."
        )
    if not os.path.isdir(directory):
        raise PlannerError(f"offload_dir {directory} is not a directory. Create it first.")
    return directory


def allocator_changes(work: Callable[[], object]) -> list[int]:
    """This thread's changes in allocated CPU bytes during `work`.

    The legacy profiler belongs to one thread, so it can run beside a user's own profiler.
    """
    config = ProfilerConfig(
        ProfilerState.CPU, False, True, False, False, False, _ExperimentalConfig()
    )
    AUTOGRAD._enable_profiler_legacy(config)
    try:
        work()
    finally:
        threads = AUTOGRAD._disable_profiler_legacy()
    events = itertools.chain.from_iterable(threads)
    return [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]


def profiler_is_running() -> bool:
    return AUTOGRAD._profiler_enabled()
