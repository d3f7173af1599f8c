"""Draw random numbers without rewinding what another thread draws meanwhile.

A prefetching loader shares the global generators, and would repeat its numbers if they were set
back. So while other threads live, this one draws from private copies.
"""

import copy
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .devices import device_at
from .devices.base import Device
from .modes import DispatchMode, Unobserved
from .modules import Slot, replaced
from .ops import OPS, OpInfo
from .tensors import FakeTensor, handles_dispatch, tensors_in

_COPIES: ContextVar[dict[torch.device, tuple[torch.Generator, Tensor]]] = ContextVar("copies")
"""By device, the private generator, and the state that the global one had at the start."""


def has_other_threads() -> bool:
    return threading.active_count() > 1


def torch_states() -> list[int]:
    """A digest of the generators that this thread draws from."""
    copies = _COPIES.get(None)
    generators = [own for own, _ in copies.values()] if copies else [torch.default_generator]
    with Unobserved():
        return [hash(generator.get_state().numpy().tobytes()) for generator in generators]


def generator_given(info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    at = info.generator_position
    return args[at] if at is not None and at < len(args) else kwargs.get("generator")


def generator_of(info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Generator:
    if (given := generator_given(info, args, kwargs)) is not None:
        return given
    tensors = tensors_in((*args, *kwargs.values()))
    return device_at(kwargs.get("device") or (tensors[0].device if tensors else "cpu")).generator()


def generator_at(state: Tensor, place: torch.device) -> torch.Generator:
    return torch.Generator(place).set_state(state)


def run_with(
    generator: torch.Generator, info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]
) -> Any:
    assert info.seeded
    if (at := info.generator_position) is not None and at < len(args):
        return info.seeded(*args[:at], generator, *args[at + 1 :], **kwargs)
    return info.seeded(*args, **kwargs | {"generator": generator})


def run_aside(op: Any, info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op within `draws_aside`."""
    copies = _COPIES.get(None)
    may_draw = info.draws(args) or getattr(op, "namespace", "") != "aten"
    is_fake = may_draw and any(isinstance(t, FakeTensor) for t in tensors_in(args))
    if is_fake or not (copies and may_draw) or generator_given(info, args, kwargs) is not None:
        return op(*args, **kwargs)
    if info.seeded and (place := generator_of(info, args, kwargs).device) in copies:
        return run_with(copies[place][0], info, args, kwargs)
    # It takes no generator. Once another thread has been seen to draw, nothing is set back.
    shared = [(device_at(place).generator(), start) for place, (_, start) in copies.items()]
    with ExitStack() as undo:
        for generator, start in shared:
            if _is_at(generator, start):
                undo.callback(generator.set_state, start)
        return op(*args, **kwargs)


class OpsAside(DispatchMode):
    """For code that runs under no other mode of ours."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(handles_dispatch, types)):
            return NotImplemented
        return run_aside(op, OPS[op], args, kwargs or {})


@contextmanager
def draws_aside(device: Device, is_alone: bool = False) -> Iterator[dict[int, Any]]:
    """Leave no trace of this thread's draws. Ops must go through `run_aside`, unless `is_alone`.

    It yields, by the id of each of Python's and NumPy's functions, the one that takes its place.
    """
    with ExitStack() as undo:
        if is_alone or not has_other_threads():
            undo.enter_context(device.generators_restored())
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state())
            yield {}
            return
        copies = {}
        for generator in (torch.default_generator, device.generator()):
            start = generator.get_state()
            copies[generator.device] = generator_at(start, generator.device), start
            undo.callback(_undo_seeding, generator, start)
        undo.callback(_COPIES.reset, _COPIES.set(copies))
        changes = list(_redirections())
        undo.enter_context(replaced(changes))
        yield {id(slot.function): function for slot, function in changes}


def _redirections() -> Iterator[tuple[Slot, Callable[..., Any]]]:
    thread = threading.get_ident()

    def either(shared: Any, private: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (private if threading.get_ident() == thread else shared)(*args, **kwargs)

    pythons = random.Random()
    pythons.setstate(random.getstate())
    numpys = np.random.RandomState(copy.deepcopy(np.random.get_bit_generator()))  # type: ignore[attr-defined]
    for home, private in ((random, pythons), (np.random, numpys)):
        for name in (name for name in home.__all__ if hasattr(private, name)):
            shared = getattr(home, name)
            yield Slot(vars(home), name, shared), partial(either, shared, getattr(private, name))


def _undo_seeding(generator: torch.Generator, start: Tensor) -> None:
    """Only a forward that calls `manual_seed` leaves it at the very start of a stream."""
    seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    if _is_at(generator, seeded.get_state()):
        generator.set_state(start)


def _is_at(generator: torch.Generator, state: Tensor) -> bool:
    with Unobserved():
        return torch.equal(generator.get_state(), state)
