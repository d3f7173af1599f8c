"""A CUDA card. Its work is queued, its allocator caches, and it offloads to pinned memory."""

import math
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import UntypedStorage

from cost_models.call import Call
from cost_models.devices import CUDA
from cost_models.flops import family
from cost_models.op_facts import ATOMIC_ON_CUDA, SAFE_TO_PROBE_ON_CUDA

from ..introspect.ops import OpInfo
from ..ir import PathLike
from ..ir.errors import PlannerError
from ..patches import Patch
from ..torch_compat.backends import allocator_settings, current_cuda_stream, set_allocator_settings
from .base import Allocated, Device, HostMemory, Store
from .extents import HostBudget
from .host_memory import PinnedMemory
from .pinned import PinnedStore

_MOST_MULTIPROCESSORS = 192


class Cuda(Device):
    kind, autocast_key, fuses_class_weights = CUDA, "AutocastCUDA", True

    def why_not_replayed(self, info: OpInfo, args: tuple[Any, ...]) -> str | None:
        if info.name in ATOMIC_ON_CUDA:
            return f"{info.name} adds in an order that changes from run to run on a GPU"
        if "convolution" not in info.name:
            return None
        # cuDNN's choices are cached for each thread, and backward has a thread of its own.
        if torch.backends.cudnn.benchmark:
            return "under cudnn.benchmark, backward's thread may pick another algorithm for it"
        is_forward = info.name in ("convolution", "_convolution") and not args[6]
        is_fixed = torch.backends.cudnn.deterministic or _is_deterministic()
        if not (is_forward or is_fixed or info.name == "cudnn_convolution"):
            return "a transposed convolution needs cudnn.deterministic to give the same bits twice"
        return None

    def least_rows_of_a_sum(self, is_inner: bool, is_realigned: bool) -> int | None:
        """`Reduce.cuh` gives a row more blocks until there are four for each multiprocessor."""
        if not is_inner or is_realigned:
            return None
        if not torch.cuda.is_initialized():
            return 4 * _MOST_MULTIPROCESSORS + 1
        return 4 * torch.cuda.get_device_properties(self.place).multi_processor_count + 1

    def aligned_rows(self, row_elements: int) -> int:
        """The order of a row's sum depends on its address modulo 16, which is 8 halves."""
        return 8 // math.gcd(8, row_elements)

    def can_probe(self, call: Call) -> bool:
        """An assert on the device ends the process's context, so only what is known may run.

        Matrix products may not, since cuBLAS keeps a workspace for each thread, nor attention's
        backward, which reads its seeds on the host.
        """
        kind, inputs = family(call), call.inputs
        if call.op.namespace != "aten":
            return False
        if kind.startswith("convolution"):
            return bool(torch.backends.cudnn.enabled)  # Otherwise it is a matrix product.
        if kind == "attention":  # Its integer arguments are lengths.
            return all(spec.dtype.is_floating_point for spec in inputs)
        is_safe = torch.Tag.pointwise in call.op.tags or kind in SAFE_TO_PROBE_ON_CUDA
        return is_safe and all(spec.numel for spec in inputs)

    def settings(self) -> tuple[str, ...]:
        switches = {
            "cudnn.benchmark": torch.backends.cudnn.benchmark,
            "deterministic algorithms": _is_deterministic(),
            "a stream of its own": torch.cuda.is_initialized() and self.stream(),
        }
        return tuple(name for name, is_on in switches.items() if is_on)

    def tries_kernels(self) -> bool:
        return torch.backends.cudnn.benchmark

    def generator(self) -> torch.Generator:
        index = self.place.index
        return torch.cuda.default_generators[
            torch.cuda.current_device() if index is None else index
        ]

    def stream(self) -> Hashable:
        stream = current_cuda_stream(-1 if self.place.index is None else self.place.index)
        return stream if stream[0] else None

    def on_stream(self, stream: Any) -> AbstractContextManager[None]:
        if stream == self.stream():
            return nullcontext()
        fields = dict(zip(("stream_id", "device_index", "device_type"), stream or (), strict=False))
        own = torch.cuda.Stream(**fields) if fields else torch.cuda.default_stream(self.place)
        return torch.cuda.stream(own)

    def peak_bytes(self, work: Callable[[], object], resident: Iterable[UntypedStorage]) -> int:
        torch.cuda.reset_peak_memory_stats(self.place)
        work()
        return torch.cuda.max_memory_allocated(self.place)

    def taken_bytes(self, work: Callable[[], object]) -> int:
        def ever_requested() -> int:
            statistics = torch.cuda.memory_stats_as_nested_dict(self.place)
            return statistics["requested_bytes"]["all"]["allocated"]

        before = ever_requested()
        work()
        return ever_requested() - before

    def allocated(self) -> Allocated:
        # `memory_allocated` would first flatten all statistics, which takes five times as long.
        own = torch.cuda.memory_stats_as_nested_dict(self.place)["allocated_bytes"]["all"]
        return Allocated(own["current"], own["peak"])

    def release_cache(self) -> None:
        torch.cuda.empty_cache()

    def new_store(self, directory: PathLike | None, budget: HostBudget) -> Store:
        return PinnedStore(self.place, budget)

    def host_memory(self, directory: PathLike | None) -> HostMemory:
        return PinnedMemory(self.place)

    def card(self) -> dict[str, Any]:
        own = torch.cuda.get_device_properties(self.place)
        # torch 2.11 does not say. The larger of its two sizes is safe.
        size = getattr(torch.backends.cuda, "cublas_workspace_size", lambda: 32 << 20)()
        return {
            "name": own.name,
            "capability": (own.major, own.minor),
            "multiprocessors": own.multi_processor_count,
            "memory_bytes": own.total_memory,
            "headroom_bytes": max(10**9, own.total_memory // 20),
            # The forward's thread and backward's have one each, and perhaps one for cuBLASLt.
            "workspace_bytes": 2 * (size + (1 << 20)),
        }

    def available_bytes(self) -> int:
        """Gaps between live blocks are left out, since nothing may fit them."""
        self.release_cache()
        free, total = torch.cuda.mem_get_info(self.place)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(self.place))
        return min(free, allowed - torch.cuda.memory_reserved(self.place))

    def can_expand_segments(self) -> bool:
        if torch.cuda.get_allocator_backend() != "native":
            return False
        given, is_expandable = allocator_settings()
        return is_expandable or (not given and sys.platform == "linux" and not torch.version.hip)

    def expanding_segments(self) -> AbstractContextManager[None]:
        return _expandable_segments


@Patch
@contextmanager
def _expandable_segments() -> Iterator[None]:
    if allocator_settings()[1]:
        yield
        return
    torch.cuda.empty_cache()  # Segments of the old kind would stay as they are.
    set_allocator_settings(ours := "expandable_segments:True")
    try:
        yield
    finally:
        if allocator_settings()[0] == ours:
            set_allocator_settings("expandable_segments:False")
            set_allocator_settings("")


_is_deterministic = torch.are_deterministic_algorithms_enabled


def refuse_graph_capture() -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise PlannerError(
            "A planned step cannot be captured in a CUDA graph, since it waits for the device to "
            "check what it has brought back. Run it eagerly, or capture it without a plan."
        )
