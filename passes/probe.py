"""Find the memory that kernels really take by running each distinct call once, on zeros."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, UntypedStorage, fx

from cost_models import CostModel
from cost_models.call import Call, TensorSpec
from cost_models.flops import family, flops
from cost_models.hardware import Hardware
from cost_models.memory import Footprint
from cost_models.op_facts import REDUCTIONS
from cost_models.roofline import Roofline

from .devices.base import Device
from .introspect.ops import OPS
from .introspect.tensors import all_storages, is_bare, tensors_in
from .ir.graph import calls_in, ops_of
from .sandbox import without_effects
from .sandbox.rng import private_rng, run_with_private_rng
from .sandbox.threads import on_a_new_thread
from .torch_compat.modes import run_as_inside_a_mode

MAX_BYTES = 256 << 20
MAX_FLOPS = 5 * 10**10
_ALIGNMENT, _PARTS = 64, 16

Smaller = Mapping[Call, Callable[[int], Call]]
"""The calls that a plan may never run whole, each with a way to divide its rows."""


def can_probe(call: Call, device: Device) -> bool:
    # No formula knows cuDNN's workspaces, which reach several times the operands.
    is_needed = not device.kind.is_host and family(call).startswith("convolution")
    return (is_needed or _is_within(call, 1)) and device.can_probe(call)


def can_time(call: Call, device: Device) -> bool:
    """Calibration has the device to itself, and an accelerator needs larger calls to be busy."""
    is_within = _is_within(call, 1 if device.kind.is_host else 8)
    return is_within and (family(call) == "matmul" or device.can_probe(call))


def _is_within(call: Call, scale: int) -> bool:
    info = OPS[call.op]
    is_plain = getattr(call.op, "namespace", "") == "aten" and not info.only_allocates
    is_all_effect = info.is_collective or info.has_effects or (info.refusal and not info.written)
    if info.is_foreign and not is_all_effect:
        # Its kernel need not check an index.
        is_plain = not any(spec.dtype in (torch.int32, torch.int64) for spec in call.inputs)
    return is_plain and _nbytes(call) <= scale * MAX_BYTES and flops(call) <= scale**2 * MAX_FLOPS


def _nbytes(call: Call) -> int:
    return sum(spec.span * spec.dtype.itemsize for spec in (*call.inputs, *call.outputs))


class Probed:
    """A cost model that has run the small calls on a device, and asks `base` about the rest."""

    def __init__(
        self,
        base: CostModel,
        calls: Iterable[Call],
        device: Device,
        readable: UntypedStorage | None,
        smaller: Smaller = MappingProxyType({}),
    ) -> None:
        """Those among `smaller` are run on two small parts of their rows instead."""
        self.seconds, self._estimate, self._kind = base.seconds, base.footprint, device.kind.name
        own = [call for call in calls if self._is_own(call) and can_probe(call, device)]
        parts = {c: [smaller[c](n) for n in (2 * _PARTS, _PARTS)] for c in own if c in smaller}
        calls = (part for call in own for part in parts.get(call, [call]))
        self._measured = probe(dict.fromkeys(calls), device, readable)
        for call, pair in parts.items():
            if call not in self._measured and all(part in self._measured for part in pair):
                least, more = (self._measured[part].scratch_bytes for part in pair)
                few, twice = map(_nbytes, pair)
                rest = max(0, more - least) * (_nbytes(call) - twice) // max(1, twice - few)
                # Only a long reduction is done in stages, so a part does not show their buffer.
                staged = self._estimate(call).scratch_bytes * (family(call) in REDUCTIONS)
                self._measured[call] = Footprint(max(max(least, more) + rest, staged), ())
        self._ratios: dict[Any, tuple[int, float]] = {}
        """No formula knows a custom op. One too large to run is taken to be like its largest."""
        for call, footprint in self._measured.items():
            if OPS[call.op].is_foreign and (nbytes := _nbytes(call)):
                own_ratio = nbytes, footprint.scratch_bytes / nbytes
                self._ratios[call.op] = max(own_ratio, self._ratios.get(call.op, own_ratio))

    def footprint(self, call: Call) -> Footprint:
        if not self._is_own(call):  # It runs on the host.
            return Footprint(0, ())
        if call in self._measured:
            return self._measured[call]
        estimate, ratio = self._estimate(call), self._ratios.get(call.op, (0, 0.0))[1]
        return estimate._replace(
            scratch_bytes=max(estimate.scratch_bytes, int(ratio * _nbytes(call)))
        )

    def _is_own(self, call: Call) -> bool:
        return any(spec.device == self._kind for spec in (*call.inputs, *call.outputs))


def cost_model_for(
    graph: fx.Graph,
    hardware: Hardware,
    device: Device | None,
    resident: Iterable[Tensor] = (),
    smaller: Smaller = MappingProxyType({}),
) -> CostModel:
    """`device` is the model's, or None if that is on `meta`.

    Planning has to fit the budget too, so a probe takes no more than its op does in any plan. It
    reads the weights or batch that are `resident` instead of a copy, and leaves a large embedding
    to its formula.
    """
    if device is None or device.kind is not hardware.kind:
        return Roofline(hardware)
    always = (op for op in ops_of(graph) if op.call and op.call not in smaller)
    touched = ({*op.reads, *op.makes} for op in always)
    room = max((sum(s.nbytes for s in own if s.made_by_step) for own in touched), default=0)
    calls = (call for call in calls_in(graph) if call.name != "embedding" or _nbytes(call) <= room)
    smaller = {call: divided for call, divided in smaller.items() if _nbytes(call) > room}
    storages = (t.untyped_storage() for t in resident if is_bare(t) and device.holds(t))
    aligned = (storage for storage in storages if not storage.data_ptr() % _ALIGNMENT)
    largest = max(aligned, key=UntypedStorage.nbytes, default=None)
    return Probed(Roofline(hardware), calls, device, largest, smaller)


def probe(
    calls: Iterable[Call], device: Device, readable: UntypedStorage | None = None
) -> dict[Call, Footprint]:
    """Calls that fail on zeros, or for which there is no room, are left out.

    Those that only read their operands, and never branch on them, may read `readable`.
    """
    found = ((call, own) for call in calls if (own := _footprint(call, device, readable)))

    def run() -> dict[Call, Footprint]:
        with private_rng(device):
            return dict(found)

    with warnings.catch_warnings(action="ignore"):
        footprints = on_a_new_thread(run)
        device.release_cache()
    return footprints


def run_and_measure(call: Callable[[], Any], device: Device) -> tuple[Any, int]:
    """For a call that cannot be made up again: its result, and its peak with that result."""
    outcome = []

    def measured() -> int:
        return device.taken_bytes(lambda: outcome.append(run_as_inside_a_mode(call)))

    taken = on_a_new_thread(measured) if device.kind.is_host else measured()
    return outcome.pop(), taken


def runnable(call: Call, device: Device) -> Callable[[], object]:
    """The call on made-up data, for timing. It returns None if the op rejects that data."""
    args, kwargs = _arguments(call, device)
    for tensor in tensors_in((*args, *kwargs.values())):
        if tensor.is_floating_point() and tensor.numel():
            # Some kernels branch on their values, and zeros would flatter them.
            flat = tensor.as_strided((TensorSpec.of(tensor).span,), (1,))
            flat.uniform_(0.1, 1)
    return partial(_attempt, call, args, kwargs)


def _footprint(call: Call, device: Device, readable: UntypedStorage | None) -> Footprint | None:
    info = OPS[call.op]
    is_product = family(call).startswith(("matmul", "convolution"))
    only_reads = is_product and not (info.is_custom or info.written)
    try:
        args, kwargs = _arguments(call, device, readable if only_reads else None)
    except torch.OutOfMemoryError:
        return None
    outcome: list[list[torch.Tensor] | None] = []
    if device.tries_kernels() and family(call).startswith("convolution"):
        _attempt(call, args, kwargs)
    taken = device.taken_bytes(lambda: outcome.append(_attempt(call, args, kwargs)))
    if outcome[0] is None:
        return None
    given = set(all_storages(tensors_in((*args, *kwargs.values()))))
    made = dict.fromkeys(all_storages(outcome[0]))
    sizes = tuple(s.nbytes() * device.holds(s) for s in made if s not in given)
    return Footprint(max(0, taken - sum(sizes)), sizes)


def _attempt(call: Call, args: list[Any], kwargs: dict[str, Any]) -> list[torch.Tensor] | None:
    work = partial(
        run_as_inside_a_mode, run_with_private_rng, call.op, info := OPS[call.op], args, kwargs
    )
    try:
        return tensors_in([without_effects(call.op, work) if info.is_foreign else work()])
    except Exception:  # A custom op may raise anything.
        return None


def _arguments(
    call: Call, device: Device, readable: UntypedStorage | None = None
) -> tuple[list[Any], dict[str, Any]]:
    build = partial(_made_up, device, readable)
    return build(call.args), {key: build(value) for key, value in call.kwargs}


def _made_up(device: Device, readable: UntypedStorage | None, value: Any) -> Any:
    if isinstance(value, tuple) and not isinstance(value, TensorSpec):
        return [_made_up(device, readable, item) for item in value]
    if not isinstance(value, TensorSpec):
        return value
    place = "cpu" if value.device == "cpu" else device.place
    nbytes = value.span * value.dtype.itemsize
    if readable is not None and value.device == readable.device.type and nbytes <= len(readable):
        empty = torch.empty(0, dtype=value.dtype, device=place)
        return empty.set_(readable, 0, value.shape, value.stride)
    flat = torch.zeros(value.span, dtype=value.dtype, device=place)
    return flat.as_strided(value.shape, value.stride)
