"""Fit a hardware file to this machine by timing the ops of a reference step, and of the user's."""

import statistics
import tempfile
import timeit
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from cost_models.call import Call
from cost_models.flops import family, flops
from cost_models.hardware import Hardware
from cost_models.roofline import moved_bytes, signature
from passes.actions.bits import PackedMask
from passes.actions.offload.scheduler import Scheduler
from passes.compiled.kernels import Kernel
from passes.devices.base import Device, Store
from passes.devices.extents import HostBudget
from passes.ir import PathLike, Progress, no_progress
from passes.ir.graph import calls_in
from passes.patches import attribute_set
from passes.probe import can_time, runnable
from passes.rewrite import plans_lifted
from passes.sandbox.rng import private_rng
from passes.step.workload import Workload, describe_step
from passes.trace import trace_step

from .hardware import load_hardware
from .host_time import host_seconds
from .measurement import now

_ROUNDS = 5
_CACHE_BYTES = 24 << 20
# Families whose time is that of their memory traffic, and so measure the bandwidth.
_STREAMING = ("add", "mul")


class _Reference(nn.Module):
    """The common families of ops, at sizes that keep a device busy."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.up, self.down = nn.Linear(width, 3 * width), nn.Linear(3 * width, width)
        self.norm = nn.LayerNorm(width)
        self.images = nn.Sequential(
            nn.Conv2d(32, 32, 3, padding=1),
            nn.BatchNorm2d(32),
            nn.ReLU(),
            nn.Conv2d(32, 64, 1),
            nn.GroupNorm(4, 64),
            nn.MaxPool2d(2),
            nn.Upsample(scale_factor=2),
        )

    def forward(self, tokens: Tensor, images: Tensor) -> Tensor:
        h = self.up(self.norm(tokens))
        h = F.gelu(h) + F.silu(h) * h.tanh() + h.sigmoid() * h.exp() + h.pow(3) + h.sin()
        h = F.dropout(h.softmax(-1) + h.log_softmax(-1) / h.mean(-1, keepdim=True), 0.1)
        heads = self.down(h).unflatten(-1, (-1, 32)).transpose(1, 2)
        fused = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        plain = F.scaled_dot_product_attention(heads, heads, heads, dropout_p=0.1)
        return torch.cat([fused, plain], -1).sum() + self.images(images).sum()


def calibrate_here(
    device: Device,
    workload: Workload | None = None,
    offload_dir: PathLike | None = None,
    progress: Progress = no_progress,
) -> Hardware:
    """With a workload, each of its distinct ops gets a time of its own."""
    clock = partial(_seconds, device=device)
    scale = 1 if device.kind.is_host else 8
    with private_rng(device, is_alone=True), device.place, _float32_as("ieee"):
        batch = torch.randn(6 * scale, 192, 192 * scale), torch.randn(8 * scale**2, 32, 48, 48)
        reference = _time_calls(describe_step(_Reference(192 * scale), batch), progress)
        tiny = torch.ones(1)
        launch = clock(lambda: [tiny + tiny for _ in range(100)]) / 100
        rates = _family_rates(reference) | _packing_rates(clock)
        matmul = rates.pop("matmul")
        seconds = _matmul_seconds(clock, 256 * scale)
        if not device.kind.is_host:
            with _float32_as("tf32"):
                square = torch.rand(256 * scale, 256 * scale)
                seconds["tf32"] = clock(partial(torch.mm, square, square))
        link = _link_rates(
            device.new_store(offload_dir or tempfile.gettempdir(), HostBudget()), clock
        )
        host = host_seconds(device, partial(_cold_seconds, device=device))
    own = _time_calls(workload, progress) if workload else {}
    streaming = [call for call in reference if family(call) in _STREAMING]
    measured = {
        "name": f"calibrated {device.kind.name}",
        "flops": {dtype: matmul * seconds["float32"] / each for dtype, each in seconds.items()},
        "op_flops": dict(sorted(rates.items())),
        "op_seconds": dict(sorted((signature(call), seconds) for call, seconds in own.items())),
        "memory_bandwidth": sum(map(moved_bytes, streaming)) / sum(reference[c] for c in streaming),
        "launch_seconds": launch,
        "efficiency": 1.0,
        **link,
        **host,
    }
    cards = [card["name"]] if (card := device.card()) else []
    known = load_hardware(None, device).model_dump() | {"cards": cards}
    return Hardware.model_validate(known | _rounded(measured))


@contextmanager
def _float32_as(precision: str) -> Iterator[None]:
    backends: Any = torch.backends
    with ExitStack() as undo:
        for library in (backends.cuda.matmul, backends.cudnn.conv):
            undo.callback(setattr, library, "fp32_precision", library.fp32_precision)
            library.fp32_precision = precision
        yield


def _time_calls(workload: Workload, progress: Progress) -> dict[Call, float]:
    with plans_lifted(workload.model), _kernels_timed(workload.device) as launches:
        trace = trace_step(workload, progress)
        for _ in range(_ROUNDS if launches else 0):
            trace_step(workload, progress)
    if trace.compilations:
        trace.compilations.undo()
    calls = [call for call in calls_in(trace.graph) if can_time(call, workload.device)]
    times: dict[Call, list[float]] = defaultdict(list)
    times |= {call: launches[call.op] for call in calls_in(trace.graph) if call.op in launches}
    # In rounds, so that a burst of noise cannot fall on all timings of one op.
    for done, call in enumerate(calls * _ROUNDS):
        progress("Timing ops", done, len(calls) * _ROUNDS)
        run = runnable(call, workload.device)
        if run() is not None:
            times[call].append(_cold_seconds(run, workload.device, rounds=1))
    return {call: statistics.median(seconds) for call, seconds in times.items()}


@contextmanager
def _kernels_timed(device: Device) -> Iterator[dict[Kernel, list[float]]]:
    """Inductor's check no index, so they are timed in the step and not on made-up data."""
    times: dict[Kernel, list[float]] = defaultdict(list)
    launch = Kernel.__call__

    def timed(kernel: Kernel, /, *args: Any, **kwargs: Any) -> list[Tensor]:
        start, made = now(device), launch(kernel, *args, **kwargs)
        times[kernel].append(now(device) - start)
        return made

    with attribute_set(Kernel, "__call__", timed):
        yield times


def _cold_seconds(work: Callable[[], object], device: Device, rounds: int = _ROUNDS) -> float:
    """In a real step an op finds neither its code nor its inputs in the nearest caches."""
    seconds = []
    for _ in range(rounds):
        torch.ones(_CACHE_BYTES, dtype=torch.uint8, device=device.place)
        seconds.append(_seconds(work, device, rounds=1))
    return statistics.median(seconds)


def _family_rates(times: dict[Call, float]) -> dict[str, float]:
    families: dict[str, list[Call]] = defaultdict(list)
    for call in times:
        if flops(call) >= 100_000 and family(call) not in _STREAMING:
            families[family(call)].append(call)
    return {
        name: sum(map(flops, calls)) / sum(times[call] for call in calls)
        for name, calls in families.items()
    }


Clock = Callable[[Callable[[], object]], float]


def _packing_rates(clock: Clock) -> dict[str, float]:
    mask = torch.rand(1 << 20).round()
    return {
        "pack_mask": mask.numel() / clock(partial(PackedMask.of, mask)),
        "unpack_mask": mask.numel() / clock(PackedMask.of(mask).unpack),
    }


def _matmul_seconds(clock: Clock, side: int) -> dict[str, float]:
    names = ("float32", "bfloat16", "float16", "float64")
    squares = (torch.rand(side, side).to(getattr(torch, name)) for name in names)
    seconds = (clock(partial(torch.mm, square, square)) for square in squares)
    return dict(zip(names, seconds, strict=True))


def _link_rates(store: Store, clock: Clock) -> dict[str, float]:
    storage = torch.ones(4 << 20).untyped_storage()
    scheduler = Scheduler(store, window=0, order={})
    packed = scheduler.pack("", storage)
    return {
        "offload_bandwidth": storage.nbytes() / clock(partial(scheduler.pack, "", storage)),
        "fetch_bandwidth": storage.nbytes() / clock(packed.unpack),
    }


def _seconds(work: Callable[[], object], device: Device, rounds: int = _ROUNDS) -> float:
    return statistics.median(
        timeit.repeat(work, timer=partial(now, device), repeat=rounds, number=1)
    )


def _rounded(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _rounded(item) for key, item in value.items()}
    return float(f"{value:.3g}") if isinstance(value, float) else value
