"""The one seam between the planner and a device: its generator, allocator, kernels and store."""

import functools
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from ..ir.errors import PlannerError
from .base import Device
from .cpu import Cpu
from .cuda import Cuda

_BY_TYPE: dict[str, type[Device]] = {"cpu": Cpu, "meta": Cpu, "cuda": Cuda}
_EMULATED: ContextVar[Device | None] = ContextVar("emulated", default=None)


@functools.cache
def device_at(place: torch.device | str) -> Device:
    """A model on `meta` is traced as if on the CPU. The device need not be at hand."""
    place = torch.device(place)
    if place.type not in _BY_TYPE:
        raise PlannerError(
            f"The model is on {place}. Plans run on the CPU and on CUDA only, since the memory of "
            f"{place.type}'s kernels and allocator is not modelled. Use one of those two, or "
            "torch.utils.checkpoint."
        )
    return _BY_TYPE[place.type](place)


def device_of(tensors: Iterable[Tensor]) -> Device:
    """The one accelerator that some of these are on, or else the CPU."""
    found = map(device_at, set(map(_place_of, tensors)))
    apart = sorted((device for device in found if not device.kind.is_host), key=str)
    if len(apart) > 1:
        raise PlannerError(
            f"The model is on {', '.join(map(str, apart))}. A plan covers one device: move the "
            "model to one, or shard it with fully_shard."
        )
    return apart[0] if apart else device_at("cpu")


def _place_of(tensor: Any) -> torch.device:
    """A shard that FSDP keeps on the host is computed with on its mesh's device."""
    if type(tensor).__name__ == "DTensor" and tensor.device_mesh.device_type == "cuda":
        return torch.device("cuda", torch.cuda.current_device())
    return tensor.device


@contextmanager
def emulating(device: Device | None) -> Iterator[None]:
    """Trace on the CPU for a device that is not at hand."""
    token = _EMULATED.set(device)
    try:
        yield
    finally:
        _EMULATED.reset(token)


def planned_device(tensor: Tensor) -> Device:
    """Whose rules hold for this tensor."""
    return _EMULATED.get() or device_at(tensor.device)
