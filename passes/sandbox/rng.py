"""Draw random numbers without rewinding what another thread draws meanwhile.

A prefetching loader shares the global generators, and would repeat its numbers if they were set
back. So while other threads live, this one draws from private copies.
"""

import copy
import pickle
import random
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..devices import device_at
from ..devices.base import Device
from ..introspect.checksums import checksum
from ..introspect.ops import OPS, OpInfo
from ..introspect.tensors import tensors_in
from ..patches import Slot, replaced
from ..torch_compat.modes import DispatchMode, Unobserved
from ..torch_compat.tensors import FakeTensor, handles_dispatch

_COPIES: ContextVar[dict[torch.device, tuple[torch.Generator, Tensor]]] = ContextVar("copies")
"""By device, the private generator, and the state that the global one had at the start."""


def has_other_threads() -> bool:
    return threading.active_count() > 1


class RngState(NamedTuple):
    """The states of the global generators."""

    python: Any
    numpy: Any
    torch: dict[torch.device, Tensor]

    @staticmethod
    def now(device: Device | None = None) -> "RngState":
        """Without a device, only Python's and NumPy's."""
        generators = {torch.default_generator, device.generator()} if device else ()
        with Unobserved():
            states = {generator.device: _state_of(generator) for generator in generators}
        return RngState(random.getstate(), np.random.get_state(legacy=False), states)

    def digest(self) -> object:
        states = [checksum(state.untyped_storage()) for state in self.torch.values()]
        return self.python, pickle.dumps(self.numpy), states


def _state_of(generator: torch.Generator) -> Tensor:
    """In NumPy's memory, like all that planning keeps to put back. The least budget has no room."""
    with Unobserved():
        return torch.from_numpy(generator.get_state().numpy().copy())


@contextmanager
def rng_state_set(generator: torch.Generator, start: Tensor) -> Iterator[None]:
    """Afterwards the generator is where it is now."""
    if generator.device.type == "cpu":
        before = _state_of(generator)
        generator.set_state(start)
        undo = partial(generator.set_state, before)
    else:  # After `set_state`, cuDNN's RNNs would seed their dropout anew.
        undo = partial(generator.graphsafe_set_state, generator.graphsafe_get_state())
        generator.graphsafe_set_state(generator_at(start, generator.device))
    try:
        yield
    finally:
        undo()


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


def run_with_private_rng(op: Any, info: OpInfo, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run an op within `private_rng`."""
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
            if generator.device.type != "cpu" or _is_at(generator, start):
                undo.enter_context(rng_state_set(generator, start))
        return op(*args, **kwargs)


class PrivateRngMode(DispatchMode):
    """For code that runs under no other mode of ours."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(handles_dispatch, types)):
            return NotImplemented
        return run_with_private_rng(op, OPS[op], args, kwargs or {})


@contextmanager
def private_rng(
    device: Device, start: RngState | None = None, is_alone: bool = False
) -> Iterator[dict[int, Any]]:
    """Leave no trace of the random numbers that this thread draws, which go on from `start`.

    Ops must go through `run_with_private_rng`, unless `is_alone`.
    It yields what `private_python_rng` does.
    """
    now = RngState.now(device)
    start, is_alone = start or now, is_alone or not has_other_threads()
    with ExitStack() as undo:
        copies = {}
        for generator in {torch.default_generator, device.generator()}:
            place = generator.device
            if is_alone:
                undo.enter_context(rng_state_set(generator, start.torch[place]))
            else:
                copies[place] = generator_at(start.torch[place], place), now.torch[place]
                undo.callback(_undo_seeding, generator, now.torch[place])
        undo.callback(_COPIES.reset, _COPIES.set(copies))
        yield undo.enter_context(private_python_rng(start, is_alone))


@contextmanager
def private_python_rng(start: RngState, is_alone: bool) -> Iterator[dict[int, Any]]:
    """It yields, by the id of each of Python's and NumPy's functions, the one in its place."""
    with ExitStack() as undo:
        if is_alone:
            undo.callback(random.setstate, random.getstate())
            undo.callback(np.random.set_state, np.random.get_state(legacy=False))
            random.setstate(start.python)
            np.random.set_state(start.numpy)
        changes = [] if is_alone else list(_redirections(start))
        undo.enter_context(replaced(changes))
        yield {id(slot.function): function for slot, function in changes}


def _redirections(start: RngState) -> Iterator[tuple[Slot, Callable[..., Any]]]:
    thread = threading.get_ident()

    def either(shared: Any, private: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (private if threading.get_ident() == thread else shared)(*args, **kwargs)

    pythons = random.Random()
    pythons.setstate(start.python)
    numpys = np.random.RandomState(copy.deepcopy(np.random.get_bit_generator()))  # type: ignore[attr-defined]
    numpys.set_state(start.numpy)
    for namespace, private in ((random, pythons), (np.random, numpys)):
        for name in (name for name in namespace.__all__ if hasattr(private, name)):
            shared = getattr(namespace, name)
            yield (
                Slot(vars(namespace), name, shared),
                partial(either, shared, getattr(private, name)),
            )


def _undo_seeding(generator: torch.Generator, start: Tensor) -> None:
    """Only a forward that calls `manual_seed` leaves it at the very start of a stream."""
    seeded = torch.Generator(generator.device).manual_seed(generator.initial_seed())
    if _is_at(generator, seeded.get_state()) and not _is_at(generator, start):
        generator.set_state(start)


def _is_at(generator: torch.Generator, state: Tensor) -> bool:
    with Unobserved():
        return torch.equal(generator.get_state(), state)
