"""What a model has on the device between its steps."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from ...devices.base import Device
from ...introspect.tensors import find_tensors, storages_of
from ...torch_compat.fsdp import unsynced_gradients
from ...torch_compat.modules import buffers_of, is_sharded, parameters_of

_DENSE_TYPES = nn.Parameter, Tensor


class Resident(NamedTuple):
    """In bytes, at a call. It is found in each step, so a tensor that is shared counts twice."""

    weights: int
    trained: int
    """The part of the weights that requires a gradient."""
    gradients: int
    idle_gradients: int
    """Those of weights that are frozen now."""
    buffers: int
    optimizer_state: int
    outputs: int = 0
    """Earlier ones, which the loop still holds."""
    others: int = 0
    """On an accelerator, whatever else the loop has put there."""
    graphs: int = 0
    """Not bytes: how many earlier calls have a graph that no backward has freed."""


class Tables:
    """The dicts in which modules keep their tensors. They show one that is replaced later."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._parameters = list(filter(None, map(parameters_of, modules)))
        self._buffers = list(map(buffers_of, modules))
        has_ranks = torch.distributed.is_initialized()  # `within` makes these at each call.
        self._units = weakref.WeakSet(filter(is_sharded, modules) if has_ranks else ())

    def parameters(self) -> list[nn.Parameter]:
        return _in(self._parameters)

    def _gradients(self, parameters: list[nn.Parameter]) -> list[Tensor]:
        unsynced = (gradient for unit in self._units for gradient in unsynced_gradients(unit))
        return [*gradients_of(parameters), *unsynced]

    def tensors(self, optimizers: Iterable[Optimizer]) -> Iterator[Tensor]:
        yield from (parameters := self.parameters())
        yield from self._gradients(parameters)
        yield from _in(self._buffers)
        yield from find_tensors([optimizer.state for optimizer in optimizers])

    def resident(self, optimizers: Iterable[Optimizer], device: Device) -> Resident:
        parameters = self.parameters()
        frozen = [p for p in parameters if not p.requires_grad]
        gradients = self._gradients(parameters)
        idle = gradients_of(frozen) if gradients else ()
        state = [t for each in optimizers for own in each.state.values() for t in _state_in(own)]
        weights = bytes_of(parameters, device)
        others = (bytes_of(own, device) for own in (gradients, idle, _in(self._buffers), state))
        return Resident(weights, weights - bytes_of(frozen, device), *others)


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for p in parameters if p.is_leaf and (gradient := p.grad) is not None]


def bytes_of(tensors: Iterable[Tensor], device: Device) -> int:
    on_host, total = device.kind.is_host, 0
    for tensor in tensors:
        if tensor.is_cpu is not on_host:
            continue
        if type(tensor) in _DENSE_TYPES and tensor.layout is torch.strided:
            total += tensor.nbytes
        else:
            total += sum(storage.nbytes() for storage in storages_of(tensor))
    return total


def _in(tables: list[dict[str, Any]]) -> list[Any]:
    return [tensor for table in tables if table for tensor in table.values() if tensor is not None]


def _state_in(own: Any) -> Iterable[Tensor]:
    if type(own) is dict and all(type(value) is Tensor for value in own.values()):
        return own.values()
    return find_tensors(own)
