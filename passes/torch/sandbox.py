"""Run the user's model on stand-ins for its tensors, then put every piece of state back.

The model's own objects run, since hooks and loss functions refer to them. So everything mutable
that can be reached from them is noted first, and put back afterwards.
"""

import dataclasses
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .devices.base import Device
from .draws import draws_aside
from .iterators import ReadAhead, is_opaque_iterator
from .reachable import CONTAINERS, Place, places_in, reachable
from .tensors import map_tensors, tensors_of_batch
from .workload import Workload

_MAX_ARRAY = 64 << 20

StandIn = Callable[[Tensor], Tensor]


@contextmanager
def sandbox(workload: Workload, stand_in: StandIn, is_alone: bool = False) -> Iterator[Workload]:
    """Yield the workload with `stand_in(t)` in the place of each parameter, buffer and input."""
    model, batch = workload.model, (workload.args, workload.kwargs, workload.target)
    originals = (*model.parameters(), *model.buffers(), *tensors_of_batch(batch))
    replacements = {id(t): _dressed(stand_in(t), t) for t in {id(t): t for t in originals}.values()}
    with state_restored((model, batch, workload.loss_fn), workload.device, replacements, is_alone):
        args, kwargs, target = map_tensors(lambda t: replacements.get(id(t), t), batch)
        yield dataclasses.replace(workload, args=args, kwargs=kwargs, target=target)


@contextmanager
def state_restored(
    root: Any, device: Device, replacements: Mapping[int, Any] | None = None, is_alone: bool = False
) -> Iterator[None]:
    """Put back all that `root` leads to. Meanwhile it holds `replacements`, which go by id.

    `is_alone` is for `draws_aside`.
    """
    with ExitStack() as undo:
        things = list(reachable(root))
        places = [(place, place.get(), thing) for thing in things for place in places_in(thing)]
        swaps = undo.enter_context(draws_aside(device, is_alone)) | dict(replacements or {})
        undo.callback(torch.clear_autocast_cache)
        for place, value, _ in places:
            if is_opaque_iterator(value):
                ahead = swaps[id(value)] = swaps.get(id(value)) or ReadAhead(value)
                undo.callback(_rewind, place, ahead)
        for thing in things:
            _restore_later(thing, undo)
        for place, value, thing in places:
            if not isinstance(thing, CONTAINERS) and (place.is_assigned or id(value) in swaps):
                undo.callback(_put_back, place, value)
        for place, value, _ in places:
            if id(value) in swaps:
                place.put(swaps[id(value)])
        yield


def _put_back(place: Place, value: Any) -> None:
    if place.get() is not value:
        place.put(value)


def _rewind(place: Place, ahead: ReadAhead) -> None:
    place.put(ahead.rewound())


def _dressed(tensor: Tensor, original: Tensor) -> Tensor:
    if isinstance(original, nn.Parameter):
        tensor = nn.Parameter(tensor, original.requires_grad)
    else:
        tensor.requires_grad_(original.requires_grad)
    for key, value in vars(original).items():
        vars(tensor).setdefault(key, value)
    return tensor


def _restore_later(thing: Any, undo: ExitStack) -> None:
    if thing is torch.default_generator:
        return
    if isinstance(thing, CONTAINERS):
        undo.callback(_refill, thing, _contents(thing))
    elif isinstance(thing, (torch.Generator, np.random.RandomState)):
        undo.callback(thing.set_state, thing.get_state())  # type: ignore[arg-type]
    elif isinstance(thing, random.Random) and not isinstance(thing, random.SystemRandom):
        undo.callback(thing.setstate, thing.getstate())
    elif isinstance(thing, np.random.Generator):
        undo.callback(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    elif isinstance(thing, np.ndarray) and thing.flags.writeable and thing.nbytes <= _MAX_ARRAY:
        undo.callback(np.copyto, thing, thing.copy())


def _contents(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, before: list[Any]) -> None:
    if list(map(id, _contents(container))) == list(map(id, before)):
        return
    container.clear()
    if isinstance(container, dict):
        half = len(before) // 2
        for key, value in zip(before[:half], before[half:], strict=True):
            container[key] = value
    elif isinstance(container, set):
        container.update(before)
    else:
        container.extend(before)
