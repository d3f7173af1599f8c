"""Run a module under stock `checkpoint`, and hold its second run to its first."""

import operator
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cost_models.op_facts import SAVE_UNWRITTEN_BYTES

from ...devices.base import Device, Store
from ...introspect.checksums import Checksum, Comparisons, checksum, checksum_of_elements
from ...introspect.grad_fns import is_saved_by_its_maker
from ...introspect.tensors import covers, find_tensors, is_plain
from ...ir.errors import PlannerError
from ...ir.transforms import Installed, Wrapper
from ...patches import Slot
from ...runtime.originals import Original
from ...runtime.random_ops import digest
from ...runtime.values import mismatch
from ...sandbox import state_restored
from ...sandbox.rng import RngState, has_other_threads, private_python_rng, rng_state_set
from ...step.checkpointing import repeats_a_tensor, survives_the_host
from ...torch_compat.autograd import active_hooks, running_node
from ...torch_compat.compiler import never_a_compiled_frame
from ...torch_compat.modes import Unobserved
from ...torch_compat.modules import buffers_of, children_of, forward_hooks_of, parameters_of
from ...torch_compat.tensors import base_of, version_of
from .inputs import save_in
from .nodes import Regions, region_slots
from .stock import checkpoint

StoreOn = Callable[[Device], Store]

_PLAIN = (bool, int, float, str)
# The region itself is in one of these while the forward runs.
_SLOTS = ("forward", "_compiled_call_impl")


class CheckpointedModules(Installed):
    wrapped: Regions

    def __init__(self, regions: Regions, drawing: Collection[str], store_on: StoreOn) -> None:
        self.wrapped, self._drawing, self._store_on = regions, drawing, store_on

    def wrappers(self, model: nn.Module) -> Iterator[Wrapper]:
        slots = region_slots(model, self.wrapped) if self.wrapped else {}
        for path, (module, slot) in slots.items():
            store_on = self._store_on if self.wrapped[path] else None
            region = ModuleRegion(path, module, store_on, path in self._drawing)
            yield Wrapper(path, slot, partial(region.around, slot))


class ModuleRegion:
    def __init__(self, path: str, module: nn.Module, store_on: StoreOn | None, draws: bool) -> None:
        """With `store_on`, its inputs are offloaded."""
        self.name, self.modules, self.draws = path, list(module.modules()), draws
        self._store_on = store_on

    def around(self, slot: Slot, device: Device) -> Callable[..., Any]:
        function = slot.holder.get(slot.key) or self.modules[0].forward
        return partial(self.run, function, device)

    def run(
        self, function: Callable[..., Any], device: Device, /, *args: Any, **kwargs: Any
    ) -> Any:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        held: tuple[Any, ...] = ()
        if repeats_a_tensor(args, kwargs):
            held, args = args, ()
        store_on = self._store_on if not device.kind.is_host and survives_the_host(args) else None
        with save_in(store_on(device), device) if store_on else nullcontext():
            call = _Call(self, function, held, kwargs, device)
            return checkpoint(call, *args, use_reentrant=False, preserve_rng_state=False)


class _Saved(NamedTuple):
    packed: Any
    original: Original | None
    nbytes: int
    requires_grad: bool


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
        self._sources: list[Checksum] = []
        """Of the weights, buffers and inputs that the first run started from."""
        self._comparisons, self._mismatch = Comparisons(), partial(mismatch, region.name)
        self._starts: list[tuple[torch.Generator, Tensor]] = []
        self._rng: RngState | None = None
        self._stops: set[tuple[int, ...]] | None = None
        """With other threads about, where the generators may be when the second run stops."""

    @never_a_compiled_frame
    def _enter(self, args: tuple[Any, ...]) -> bool:
        is_first = self._state is None
        if is_first:
            self._state = self._take_state()
        elif not self._is_unchanged():
            raise self._error(
                "its mode, hooks, attributes, weights or inputs have changed since the forward",
                "Make that change after backward",
            )
        assert self._state
        with Unobserved():
            tensors = (t for t in (*self._state[0], *args) if isinstance(t, Tensor))
            sources = [checksum_of_elements(tensor) for tensor in tensors if is_plain(tensor)]
        for first, second in zip(self._sources, sources, strict=False):
            self._comparisons.compare(first, second, self._mismatch)
        self._sources = self._sources or sources
        return is_first

    def __call__(self, *args: Any) -> Any:
        if not self._enter(args):
            with self._second_run():
                return self._function(*self._held, *args, **self._kwargs)
        pack, unpack = active_hooks()
        hooks = partial(self._pack, pack), partial(self._unpack, unpack)
        with self._first_run(args), torch.autograd.graph.saved_tensors_hooks(*hooks):
            return self._function(*self._held, *args, **self._kwargs)

    @contextmanager
    def _first_run(self, args: tuple[Any, ...]) -> Iterator[None]:
        given, is_shared = list(find_tensors(args)), has_other_threads()
        with Unobserved():
            versions, self._rng = list(map(version_of, given)), RngState.now()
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
        assert self._rng
        root = self._region.modules[0], self._held, self._kwargs
        with ExitStack() as undo:
            with Unobserved():
                for generator, start in self._starts:
                    undo.enter_context(rng_state_set(generator, start))
            # On a path that the sample did not take, its Python may have effects after all.
            draws = private_python_rng(self._rng, not has_other_threads())
            try:
                with state_restored(root, draws):
                    yield
            finally:  # `checkpoint` ends the run with an exception, once it has its last tensor.
                with Unobserved():
                    is_disturbed = (
                        self._starts and self._stops and self._digests() not in self._stops
                    )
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
    def _pack(self, pack: Callable[[Tensor], Any], tensor: Tensor) -> _Saved:
        with Unobserved():
            self._note_a_stop()
            base = base_of(tensor)
            is_watched = is_plain(tensor) and not isinstance(base, nn.Parameter) and covers(base)
            is_an_input = is_watched and not is_saved_by_its_maker(tensor)
            storage = tensor.untyped_storage() if is_watched else None
            original = None if storage is None else Original.of(tensor, storage, is_an_input)
            nbytes = 0 if storage is None else storage.nbytes()
        return _Saved(pack(tensor), original, nbytes, tensor.requires_grad)

    @never_a_compiled_frame
    def _unpack(self, unpack: Callable[[Any], Tensor], saved: _Saved) -> Tensor:
        tensor, node = unpack(saved.packed), running_node()
        is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
        may_be_unwritten = is_custom or type(node).__name__ in SAVE_UNWRITTEN_BYTES
        if saved.original and (saved.requires_grad or not may_be_unwritten):
            with Unobserved():
                if saved.original.is_rebound:
                    raise self._mismatch()
                storage = tensor.untyped_storage()
                # An input that comes back from the host has left the rest of its storage there.
                if storage is not saved.original.storage and storage.nbytes() == saved.nbytes:
                    pair = saved.original.checksum(), checksum(storage)
                    self._comparisons.compare(*pair, self._mismatch)
        return tensor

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
