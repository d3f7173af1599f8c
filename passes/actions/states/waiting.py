"""States that wait on the host for a while: during generation, or until a trainer has a plan."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.optim import Optimizer

from ...devices import device_of
from ...devices.base import Device
from ...devices.extents import HostIsFull
from ...introspect.tensors import is_offloaded, is_plain, viewing
from ...patches import attribute_set
from ...torch_compat.fsdp import local_part
from ...torch_compat.modes import Unobserved
from ...torch_compat.tensors import map_tensors
from .host_storage import WAITING, HostPool, can_move, may_be_numpys
from .nodes import PAGE_BYTES


def movable(tensors: Iterable[Tensor], device: Device) -> list[UntypedStorage]:
    own = (t for t in map(local_part, tensors) if can_move(t, device))
    storages = dict.fromkeys(t.untyped_storage() for t in own if not (t.is_cpu and t.is_shared()))
    return [each for each in storages if not (is_offloaded(each) or may_be_numpys(each))]


@contextmanager
def on_the_host(storages: Iterable[UntypedStorage], nbytes: int, pool: HostPool) -> Iterator[None]:
    """The first of these that make up `nbytes`, as far as the host has room."""
    sent = []
    try:
        with suppress(HostIsFull), Unobserved():
            for storage in storages:
                if nbytes > 0:
                    pool.send(storage, is_ours=False)
                    sent.append(storage)
                    WAITING.add(storage)
                    nbytes -= storage.nbytes()
        yield
    finally:
        WAITING.difference_update(sent)
        for storage in sent:
            pool.bring_back(storage)


def adopt_state(
    saved: dict[str, Any],
    parameters: Iterable[Tensor],
    pool: HostPool,
    leaves: Callable[[Tensor], bool],
) -> None:
    """In a state dict that is about to be loaded. torch would put it all on the device at once."""
    keys = (key for group in saved["param_groups"] for key in group["params"])
    state = saved["state"] = dict(saved["state"])
    for key, parameter in zip(keys, parameters, strict=False):
        if key in state and leaves(parameter):
            state[key] = map_tensors(partial(_adopted, pool, parameter), state[key])


def _adopted(pool: HostPool, parameter: Tensor, tensor: Tensor) -> Tensor:
    """A checkpoint's tensor, as state of this parameter that has never been on its device."""
    if not (tensor.is_cpu and is_plain(tensor) and tensor.nbytes > PAGE_BYTES):
        return tensor
    tensor = tensor.to(parameter.dtype) if parameter.is_floating_point() else tensor
    return viewing(pool.adopted(tensor.untyped_storage()), tensor)


@contextmanager
def loaded_to_the_host() -> Iterator[None]:
    """For optimizer state that is resumed before there is a plan, which then places it."""
    load_state_dict, load = Optimizer.load_state_dict, torch.load

    def before(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if not (device := device_of(parameters)).kind.is_host:
            pool = HostPool(device, None)
            adopt_state(saved, parameters, pool, lambda p: is_plain(p) and device.holds(p))

    @wraps(load_state_dict)
    def loading(optimizer: Optimizer, saved: dict[str, Any]) -> None:
        with optimizer.register_load_state_dict_pre_hook(before):
            load_state_dict(optimizer, saved)

    def to_the_host(file: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
        is_a_card = isinstance(map_location, torch.device)
        return load(file, "cpu" if is_a_card else map_location, *args, **kwargs)

    with (
        attribute_set(Optimizer, "load_state_dict", loading),
        attribute_set(torch, "load", to_the_host),
    ):
        yield
