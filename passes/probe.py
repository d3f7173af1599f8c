"""Find the memory that kernels really take by running each distinct call once, on zeros."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch.profiler import record_function

from cost_models.call import Call, TensorSpec
from cost_models.flops import flops
from cost_models.memory import Footprint

from .ops import OPS, storages_of, tensors_in
from .torch_private import allocator_events, run_as_inside_a_mode

MAX_BYTES = 256 << 20
MAX_FLOPS = 5 * 10**10
_START, _END = "planner::probe", "planner::probed"


def can_probe(call: Call) -> bool:
    info = OPS[call.op]
    specs = (*call.inputs, *call.outputs)
    nbytes = sum(spec.span * spec.dtype.itemsize for spec in specs)
    safe = getattr(call.op, "namespace", "") == "aten" and not info.only_allocates
    return safe and nbytes <= MAX_BYTES and flops(call) <= MAX_FLOPS


def probe(calls: Iterable[Call], device: torch.device) -> dict[Call, Footprint]:
    """Calls that fail on zeros are left out."""
    on_cuda = device.type == "cuda"
    run_all = _probe_cuda if on_cuda else _probe_cpu
    # A new thread starts without the caller's autocast, modes and profiler.
    with (
        torch.random.fork_rng([device] if on_cuda else []),
        warnings.catch_warnings(action="ignore"),
        ThreadPoolExecutor(1) as thread,
    ):
        return thread.submit(run_all, list(calls), device).result()


def runnable(call: Call, device: torch.device) -> Callable[[], object]:
    """The call on made-up data, for timing. It returns None if the op rejects that data."""
    args, kwargs = _arguments(call, device)
    for tensor in tensors_in((*args, *kwargs.values())):
        if tensor.is_floating_point() and tensor.numel():
            # Some kernels branch on their values, and zeros would flatter them.
            flat = tensor.as_strided((TensorSpec.of(tensor).span,), (1,))
            flat.uniform_(0.1, 1)
    return partial(_attempt, call, args, kwargs)


def _probe_cpu(calls: list[Call], device: torch.device) -> dict[Call, Footprint]:
    events: list[int | str] = []
    with allocator_events(events):
        result_bytes = [_run(call, device) for call in calls]
    stream, found = iter(events), {}
    for call, results in zip(calls, result_bytes, strict=True):
        next(event for event in stream if event == _START)
        during = itertools.takewhile(lambda event: event != _END, stream)
        peak = max(itertools.accumulate((e for e in during if isinstance(e, int)), initial=0))
        if results is not None:
            found[call] = Footprint(max(0, peak - sum(results)), results)
    return found


def _probe_cuda(calls: list[Call], device: torch.device) -> dict[Call, Footprint]:
    found = {}
    for call in calls:
        arguments = _arguments(call, device)
        torch.cuda.reset_peak_memory_stats(device)
        result = _attempt(call, *arguments)
        if result is not None:
            peak = torch.cuda.max_memory_allocated(device)
            found[call] = Footprint(
                peak - torch.cuda.memory_allocated(device), _new_bytes(result, *arguments)
            )
    return found


def _run(call: Call, device: torch.device) -> tuple[int, ...] | None:
    """The bytes of the call's new results."""
    args, kwargs = _arguments(call, device)
    with record_function(_START):
        results = _attempt(call, args, kwargs)
    with record_function(_END):
        return None if results is None else _new_bytes(results, args, kwargs)


def _new_bytes(
    results: list[torch.Tensor], args: list[Any], kwargs: dict[str, Any]
) -> tuple[int, ...]:
    given = {s for t in tensors_in((*args, *kwargs.values())) for s in storages_of(t)}
    made = dict.fromkeys(storage for tensor in results for storage in storages_of(tensor))
    return tuple(storage.nbytes() for storage in made if storage not in given)


def _attempt(call: Call, args: list[Any], kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    try:
        return tensors_in([run_as_inside_a_mode(lambda: call.op(*args, **kwargs))])
    except (RuntimeError, IndexError, TypeError, ValueError):
        return None


def _arguments(call: Call, device: torch.device) -> tuple[list[Any], dict[str, Any]]:
    def build(value: Any) -> Any:
        if isinstance(value, TensorSpec):
            flat = torch.zeros(value.span, dtype=value.dtype, device=device)
            return flat.as_strided(value.shape, value.stride)
        return [build(item) for item in value] if isinstance(value, tuple) else value

    return build(call.args), {key: build(value) for key, value in call.kwargs}
