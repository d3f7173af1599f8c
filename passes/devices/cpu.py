"""The CPU. Its allocator is read through the profiler, and it offloads to a file."""

import os
from collections.abc import Callable, Iterable
from itertools import accumulate

import torch
from torch import UntypedStorage

from cost_models.devices import CPU

from ..introspect.tensors import is_offloaded
from ..ir import PathLike
from ..ir.errors import PlannerError
from ..torch_compat.backends import allocator_changes, profiler_is_running
from .base import Device, HostMemory, Store
from .extents import HostBudget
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
        return sum(s.nbytes() for s in resident if not is_offloaded(s)) + self.taken_bytes(work)

    def taken_bytes(self, work: Callable[[], object]) -> int:
        return max(accumulate(allocator_changes(work), initial=0))

    def new_store(self, directory: PathLike | None, budget: HostBudget) -> Store:
        return FileStore(_checked(directory), budget)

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
