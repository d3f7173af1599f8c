"""Which kernels torch picks, and what its allocators say."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from . import C, Private, needs
from .modes import Unobserved

_CUDA, _CONVOLUTIONS = Private("torch._C", "CUDA"), Private("torch._C", "Planning a convolution")
_PROFILER = Private("torch._C._autograd", "Measuring memory on the CPU")
_PRECISIONS = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv")]
_SWITCHES = [
    getattr(C, f"_get_{name}")
    for name in (
        *("mkldnn_enabled", "mkldnn_deterministic", "nnpack_enabled", "deterministic_algorithms"),
        *("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic"),
        *(f"cublas_allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16")),
    )
]


def backend_flags() -> list[object]:
    precisions = (C._get_fp32_precision_getter(*pair) for pair in _PRECISIONS)
    return [*precisions, *(switch() for switch in _SWITCHES)]


def convolution_backend(
    shape: Sequence[int], weight: Sequence[int], dtype: torch.dtype, settings: Sequence[Any]
) -> str:
    """On the CPU. `settings` are the op's arguments from `stride` to `groups`."""
    with Unobserved():
        one = torch.empty(1, dtype=dtype, device="cpu")
        operands = one.expand(shape), one.expand(weight), None
        return _CONVOLUTIONS._select_conv_backend(*operands, *settings).name


def allocator_changes(work: Callable[[], object]) -> list[int]:
    """This thread's changes in allocated CPU bytes during `work`.

    The legacy profiler belongs to one thread, so it can run beside a user's own profiler.
    """
    with needs(_PROFILER.feature):
        from torch._C._profiler import ProfilerConfig, ProfilerState, _ExperimentalConfig

    switches = False, True, False, False, False  # Only `profile_memory` is on.
    config = ProfilerConfig(ProfilerState.CPU, *switches, _ExperimentalConfig())
    _PROFILER._enable_profiler_legacy(config)
    try:
        work()
    finally:
        threads = _PROFILER._disable_profiler_legacy()
    events = itertools.chain.from_iterable(threads)
    return [event.cpu_memory_usage() for event in events if event.kind() == "memory_alloc"]


def profiler_is_running() -> bool:
    return _PROFILER._profiler_enabled()


@needs("CUDA")
def allocator_settings() -> tuple[str, bool]:
    """What CUDA's allocator was last told, and whether its segments are expandable."""
    settings = torch.cuda.memory._snapshot()["allocator_settings"]
    return settings["PYTORCH_CUDA_ALLOC_CONF"], settings["expandable_segments"]


def set_allocator_settings(settings: str) -> None:
    _CUDA._accelerator_setAllocatorSettings(settings)


current_cuda_stream: Callable[[int], tuple[int, int, int]] = _CUDA._cuda_getCurrentStream
"""By the device's index, or -1. It builds no `Stream` object."""
