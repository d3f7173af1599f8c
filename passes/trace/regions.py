"""Module calls in a trace: when each ran, and, as a region, whether running it twice would show."""

import pickle
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from cost_models.memory import SAMPLE_BYTES

from ..ir.graph import ModuleCall, Op, ops_of
from ..ir.regions import IllegalRegion, Regions
from ..torch.checkpointing import region_slots, repeats_a_tensor, survives_the_host
from ..torch.compiler import never_a_compiled_frame
from ..torch.modes import Unobserved, without_function_modes
from ..torch.modules import (
    GlobalHooks,
    buffers_of,
    is_sharded,
    module_paths,
    parameters_of,
    replaced,
    wrapped_by,
)
from ..torch.ops import OPS
from ..torch.reachable import CONTAINERS, places_in, reachable
from .autograd import TracedSaves
from .observer import Observer


@contextmanager
def module_calls(model: nn.Module, observer: Observer) -> Iterator[list[ModuleCall]]:
    """Those that autograd records, in the order of their starts."""
    paths, ledger, thread = module_paths(model), observer.ledger, threading.get_ident()
    calls: list[ModuleCall] = []
    running: list[tuple[nn.Module, int]] = []

    @never_a_compiled_frame
    def enter(module: nn.Module, args: tuple[Any, ...]) -> None:
        if torch.compiler.is_compiling() or threading.get_ident() != thread:
            return
        if paths.get(id(module)) and torch.is_grad_enabled():
            with without_function_modes():
                given = [arg for arg in args if isinstance(arg, Tensor)]
                known = survives_the_host(args) and [
                    ledger.known(t.untyped_storage()) for t in given
                ]
            parent, ticks = running[-1][1] if running else -1, range(ledger.tick, ledger.tick)
            running.append((module, len(calls)))
            movable = tuple(filter(None, known or ()))
            calls.append(
                ModuleCall(paths[id(module)], type(module).__name__, ticks, parent, movable)
            )

    @never_a_compiled_frame
    def leave(module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and running and running[-1][0] is module:
            call = calls[at := running.pop()[1]]
            calls[at] = call._replace(ticks=range(call.ticks.start, ledger.tick))

    with GlobalHooks(enter, leave):
        yield calls


class TracedRegions:
    def __init__(self, regions: Regions, observer: Observer, saves: TracedSaves) -> None:
        self._regions, self._observer, self._saves = regions, observer, saves
        self._ticks: list[tuple[str, range]] = []
        self._illegal: dict[str, str] = {}
        self._as_called: list[tuple[str, list[Any], tuple[list[Any], list[Any]]]] = []
        self.drawing: set[str] = set()

    @contextmanager
    def around_forward(self, model: nn.Module) -> Iterator[None]:
        slots = region_slots(model, self._regions) if self._regions else {}
        with replaced(
            (slot, partial(self._run, path, module, slot.holder.get(slot.key, slot.function)))
            for path, (module, slot) in slots.items()
        ):
            try:
                yield
            except Exception:  # A side effect may well be its cause.
                self._refuse()
                raise
            while self._as_called:
                path, tables, state = self._as_called.pop()
                if _state_of(tables, draws=False)[0] != state[0]:
                    self._illegal.setdefault(
                        path, "its weights or attributes change after its call"
                    )
        ops, observer = ops_of(self._observer.ledger.graph) if slots else [], self._observer
        for path, ticks in self._ticks:
            own = ops[ticks.start : ticks.stop]
            if reason := next(
                filter(None, (_why_not_twice(op, ticks, observer) for op in own)), None
            ):
                self._illegal[path] = reason
            if any(op.call and OPS[op.call.op].may_draw(op.call.args) for op in own):
                self.drawing.add(path)
            if not observer.planned.kind.is_host:  # The samples that its second run is held to.
                observer.ledger.hold("temporaries", [SAMPLE_BYTES] * len(ticks))
        self._refuse()

    def _refuse(self) -> None:
        if self._illegal:
            raise IllegalRegion(self._illegal)

    def _run(
        self,
        path: str,
        module: nn.Module,
        function: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        ledger, saves = self._observer.ledger, self._saves
        start, things = ledger.tick, list(reachable((module, args, kwargs)))
        before = _state_of(things)
        if repeats_a_tensor(args, kwargs):
            function, args = partial(function, *args), ()
        host = torch.autograd.graph.saved_tensors_hooks(saves.pack_on_host, saves.unpack)
        with (
            self._observer.unrecorded("its module is checkpointed whole", intercepted=False),
            host if self._regions[path] else nullcontext(),
            saves.with_values(),
        ):
            output = checkpoint(
                partial(function, **kwargs), *args, use_reentrant=False, determinism_check="none"
            )
        self._ticks.append((path, range(start, ledger.tick)))
        if _state_of(things)[0] != before[0]:
            self._illegal[path] = (
                "it changes a Python object, such as a cache (use_cache=False?) or a generator"
            )
        tables = [t for m in module.modules() for t in (vars(m), parameters_of(m), buffers_of(m))]
        self._as_called.append((path, tables, _state_of(tables, draws=False)))
        if any(is_sharded(m) or wrapped_by(m) for m in module.modules() if m is not module):
            self._illegal[path] = "a part of it is sharded or wrapped"
        return output


def _state_of(things: list[Any], draws: bool = True) -> tuple[list[Any], list[Any]]:
    """What to compare, and the objects that its ids stand for."""
    values = [place.get() for thing in things for place in places_in(thing)]
    states: list[Any] = [random.getstate(), pickle.dumps(np.random.get_state())] if draws else []
    for thing in things:
        if isinstance(thing, CONTAINERS):
            values += thing
        elif isinstance(thing, torch.Generator) and thing is not torch.default_generator:
            with Unobserved():
                states.append(thing.get_state().numpy().tobytes())
        elif isinstance(
            thing, (random.Random, np.random.RandomState, np.random.Generator, np.ndarray)
        ):
            states.append(None if isinstance(thing, random.SystemRandom) else pickle.dumps(thing))
    return [states, [v if type(v) in (int, float, str) else id(v) for v in values]], values


def _why_not_twice(op: Op, ticks: range, observer: Observer) -> str | None:
    if any(not storage.made_by_step or storage.born < ticks.start for storage in op.writes):
        return "it writes to a buffer or to its input"
    if op.call is None:
        return None
    info = OPS[op.call.op]
    if info.is_collective or info.varies or info.has_effects:
        return info.refusal
    return observer.planned.why_not_replayed(info, op.call.args)
