"""Run a module under stock `checkpoint`, and hold its second run to its first."""

import itertools
import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ..ir.errors import PlannerError
from ..torch.autograd import active_hooks
from ..torch.checkpointing import repeats_a_tensor, survives_the_host
from ..torch.compiler import never_a_compiled_frame
from ..torch.devices.base import Device
from ..torch.draws import has_other_threads
from ..torch.modes import Unobserved
from ..torch.modules import buffers_of, children_of, forward_hooks_of, parameters_of
from ..torch.tensors import covers, find_tensors, is_plain, version_of
from .draws import digest
from .spot_checks import Sample, SpotChecks, sample

_PLAIN = (bool, int, float, str)
# The region itself is in one of these while the forward runs.
_SLOTS = ("forward", "_compiled_call_impl")


class ModuleRegion:
    def __init__(self, path: str, module: nn.Module, offloads: bool, draws: bool) -> None:
        self.name, self.modules, self.draws = path, list(module.modules()), draws
        self._offloads = offloads

    def run(
        self, function: Callable[..., Any], device: Device, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        held: tuple[Any, ...] = ()
        if repeats_a_tensor(args, kwargs):
            held, args = args, ()
        offloads = self._offloads and not device.kind.is_host and survives_the_host(args)
        with torch.autograd.graph.save_on_cpu(pin_memory=True) if offloads else nullcontext():
            call = _Call(self, function, held, kwargs, device)
            return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False)


def stock_region(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """For the compiler, which refuses side effects itself."""
    return checkpoint(partial(function, **kwargs), *args, use_reentrant=False)


class _Call:
    def __init__(
        self,
        region: ModuleRegion,
        function: Callable[..., Any],
        held: tuple[Any, ...],
        kwargs: dict[str, Any],
        device: Device,
    ) -> None:
        """`held` are the positional arguments, if `checkpoint` is not to save them."""
        self._region, self._function, self._held, self._kwargs = region, function, held, kwargs
        self._generators = list({torch.default_generator, device.generator()})
        self._state: tuple[list[Any], list[int]] | None = None
        self._samples: list[Sample | None] = []
        self._checks = SpotChecks()
        self._starts: list[tuple[torch.Generator, Tensor]] = []
        self._stops: set[tuple[int, ...]] | None = None
        """With other threads about, where the generators may be when the second run stops."""

    @never_a_compiled_frame
    def _enter(self) -> bool:
        if self._state is None:
            self._state = self._take_state()
            return True
        if not self._is_unchanged():
            raise self._error(
                "its mode, hooks, attributes, weights or inputs have changed since the forward",
                "Make that change after backward",
            )
        return False

    def __call__(self, *args: Any) -> Any:
        is_first = self._enter()
        pack, unpack = active_hooks()
        watching = partial(self._watch, pack, None if is_first else itertools.count())
        with (
            self._first_run(args) if is_first else self._second_run(),
            torch.autograd.graph.saved_tensors_hooks(watching, unpack),
        ):
            return self._function(*self._held, *args, **self._kwargs)

    @contextmanager
    def _first_run(self, args: tuple[Any, ...]) -> Iterator[None]:
        given, is_shared = list(find_tensors(args)), has_other_threads()
        with Unobserved():
            versions = list(map(version_of, given))
            if self._region.draws or not is_shared:
                self._starts = [(each, each.get_state()) for each in self._generators]
        self._stops = set() if is_shared and self._starts else None
        yield
        with Unobserved():
            self._note_a_stop()
            self._starts = [(g, s) for g, s in self._starts if not torch.equal(g.get_state(), s)]
            is_pure = versions == list(map(version_of, given))
        if not (is_pure and self._is_unchanged()):
            raise self._error(
                "it changes its buffers, attributes or inputs, which it did not on the sample",
                "Plan again in this mode",
            )

    @contextmanager
    def _second_run(self) -> Iterator[None]:
        with Unobserved():
            current = [(generator, generator.get_state()) for generator, _ in self._starts]
            for generator, start in self._starts:
                generator.set_state(start)
        try:
            yield
        finally:  # `checkpoint` ends the run with an exception, once it has its last tensor.
            with Unobserved():
                is_disturbed = current and self._stops and self._digests() not in self._stops
                for generator, state in current:
                    generator.set_state(state)
            if is_disturbed:
                raise self._error(
                    "another thread drew from torch's generator while it ran",
                    "Give that thread a torch.Generator of its own",
                )

    def _digests(self) -> tuple[int, ...]:
        return tuple(map(digest, self._generators))

    def _note_a_stop(self) -> None:
        if self._stops is not None:
            self._stops.add(self._digests())

    @never_a_compiled_frame
    def _watch(
        self, pack: Callable[[Tensor], Any], count: Iterator[int] | None, tensor: Tensor
    ) -> Any:
        with Unobserved():
            # Results without a derivative, such as attention's seeds, may be partly unwritten.
            is_sampled = tensor.grad_fn is not None and is_plain(tensor) and covers(tensor)
            if count is None:
                self._samples.append(sample(tensor.untyped_storage()) if is_sampled else None)
                self._note_a_stop()
            elif (at := next(count)) < len(self._samples) and is_sampled:
                self._compare(self._samples[at], tensor)
        return pack(tensor)

    def _compare(self, expected: Sample | None, tensor: Tensor) -> None:
        if expected is not None:
            self._checks.compare(self._region, expected, tensor.untyped_storage())

    def _take_state(self) -> tuple[list[Any], list[int]]:
        outer, *inner = self._region.modules
        values = [value for key, value in vars(outer).items() if key not in _SLOTS]
        tensors = list(find_tensors((self._held, self._kwargs)))
        for module in inner:
            values += vars(module).values()
            values += forward_hooks_of(module)
        for module in self._region.modules:
            values += children_of(module).values()
            tensors += (*parameters_of(module).values(), *buffers_of(module).values())
        with Unobserved():
            versions = [version_of(t) for t in tensors if t is not None and not t.is_inference()]
        return values + tensors, versions

    def _is_unchanged(self) -> bool:
        assert self._state
        (before, versions), (values, now) = self._state, self._take_state()
        if versions != now or len(before) != len(values):
            return False
        return all(map(operator.is_, before, values)) or all(
            a is b or (type(a) in _PLAIN and type(b) is type(a) and a == b)
            for a, b in zip(before, values, strict=True)
        )

    def _error(self, cause: str, way_out: str) -> PlannerError:
        return PlannerError(
            f"{self._region.name} is checkpointed whole, and {cause}. Discard this step's "
            f"gradients. {way_out}, or pin the module to keep."
        )
