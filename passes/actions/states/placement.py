"""Keep a model's weights, gradients and optimizer state where its plan puts them."""

from __future__ import annotations

import functools
import itertools
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from ...devices.base import Device
from ...devices.cuda import refuse_graph_capture
from ...introspect.modules import blocks_of
from ...introspect.tensors import HOST_STORAGE, find_tensors, is_offloaded
from ...introspect.user_code import Warner
from ...ir import PathLike
from ...ir.errors import PlannerError
from ...ir.names import node_name
from ...ir.plan import PlanData
from ...patches import Patch, remove_hooks
from ...torch_compat.autograd import after_backward, in_backward
from ...torch_compat.fsdp import local_part, shards_by_gathered
from ...torch_compat.optimizers import takes_hooks
from .block_order import BlockOrder
from .buckets import Bucket, InBuckets, updates_are_independent
from .host_storage import WAITING, HostPool, may_be_numpys, refuse_shared_memory
from .nodes import (
    GRADIENTS,
    OPTIMIZER_STATE,
    WEIGHTS,
    Optimizing,
    offloaded_in,
    state_kind,
)
from .prefetcher import WeightPrefetcher, WorkingSet
from .waiting import adopt_state

_ACTIVE: weakref.WeakSet[States] = weakref.WeakSet()


def prefetches(plan: PlanData) -> bool:
    """The CPU computes on a mapped file as it does on any memory."""
    return plan.assumptions.device != "cpu"


class States:
    """Parameters are looked up in each forward, since loading or moving a model replaces them."""

    def __init__(self, plan: PlanData, device: Device, directory: PathLike | None) -> None:
        offloaded = offloaded_in(plan)
        self._offloaded, self._in_buckets = set(offloaded), Optimizing.of(plan).steps_in_buckets
        sizes = (size for node, size in offloaded.items() if state_kind(node) == GRADIENTS)
        self.host_pool = HostPool(device, directory if offloaded else directory or os.curdir)
        self.prefetches = prefetches(plan)
        self._prefetcher = WeightPrefetcher(self.host_pool, self.prefetches, max(sizes, default=0))
        self.block_order = BlockOrder(self._prefetcher, self._end_with_backward)
        self.optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._blocks = WeakIdKeyDictionary()
        self._hooked = WeakIdKeyDictionary()
        self._handles: list[Any] = []
        self._stepped: Bucket = []
        self._is_ending, self._warner = False, Warner()
        undo = ExitStack()
        undo.enter_context(_watching_optimizers)
        undo.callback(remove_hooks, self._handles)
        self.close = weakref.finalize(self, undo.close)
        _ACTIVE.add(self)

    def serves(self, plan: PlanData, device: Device) -> bool:
        offloaded = offloaded_in(plan).keys()
        return offloaded == self._offloaded and device is self.host_pool.device and self.close.alive

    def give_up(self, parameters: list[nn.Parameter]) -> list[Optimizer]:
        """Of the plans that share a parameter, the one that ran last places it."""
        if not any(parameter in self._blocks for parameter in parameters):
            return []
        optimizers = list(self.optimizers)
        self._prefetcher.recover()
        remove_hooks(self._handles)
        for table in (self._handles, self._hooked, self._blocks, self.optimizers):
            table.clear()
        return optimizers

    def _is_out(self, parameter: Tensor, kind: str) -> bool:
        block = self._blocks.get(parameter)
        return block is not None and node_name(block, kind) in self._offloaded

    def _tensors(
        self, parameter: Tensor, optimizers: Iterable[Optimizer]
    ) -> list[tuple[str, Tensor]]:
        found = [(WEIGHTS, parameter), (GRADIENTS, parameter.grad)]
        for optimizer in optimizers:
            found += [(OPTIMIZER_STATE, t) for t in find_tensors(optimizer.state.get(parameter))]
        own = ((kind, local_part(tensor)) for kind, tensor in found if tensor is not None)
        return [(kind, tensor) for kind, tensor in own if self.host_pool.can_move(tensor)]

    def place(self, model: nn.Module, optimizers: Iterable[Optimizer] = ()) -> None:
        if self._offloaded and self.host_pool.process != os.getpid():
            raise PlannerError(
                "This process was forked from one whose states are offloaded, and would write to "
                "that one's weights. Apply the plan after forking, or start workers with spawn."
            )
        shards = shards_by_gathered(model)  # FSDP's root is gathered before its forward.
        blocks = {b: [shards.get(id(p), p) for p in own] for b, own in blocks_of(model).items()}
        self._blocks.update((p, block) for block, members in blocks.items() for p in members)
        parameters = [p for members in blocks.values() for p in members]
        handed_over = [other.give_up(parameters) for other in _active() if other is not self]
        for optimizer in itertools.chain(optimizers, *handed_over):
            self._attach(optimizer)
        self._prefetcher.recover()
        self._is_ending = False
        self._settle(parameters)
        self.block_order.follow(model, blocks, self._offloaded)

    def _settle(self, parameters: Iterable[Tensor]) -> None:
        goes_out: dict[torch.UntypedStorage, bool] = {}
        optimizers = list(self.optimizers)
        for parameter in parameters:
            for kind, tensor in self._tensors(parameter, optimizers):
                if goes_out.setdefault(tensor.untyped_storage(), self._is_out(parameter, kind)):
                    refuse_shared_memory(node_name(self._blocks[parameter], kind), tensor)
            wants_hook = parameter.requires_grad and self._is_out(parameter, GRADIENTS)
            if wants_hook and parameter not in self._hooked:
                self._hooked[parameter] = True
                hook = _weakly(self._after_accumulation)
                self._handles.append(parameter.register_post_accumulate_grad_hook(hook))
        for storage in (s for s, is_out in goes_out.items() if is_out):
            if may_be_numpys(storage):
                self._warner.warn(
                    "numpy",
                    "A tensor that may share its memory with NumPy cannot be offloaded, so the "
                    "step may exceed the budget. Delete the arrays and views that refer to it.",
                )
            else:
                self.host_pool.send(storage, is_ours=False)
        for storage in (s for s, is_out in goes_out.items() if not is_out and s in HOST_STORAGE):
            if storage not in WAITING:
                self.host_pool.bring_back(storage)

    def restore(self, model: nn.Module) -> None:
        """Bring everything back, if it fits."""
        self._prefetcher.recover()
        tensors = (
            t
            for p in dict.fromkeys([*model.parameters(), *self._blocks])
            for _, t in self._tensors(p, self.optimizers)
        )
        offloaded = dict.fromkeys(
            filter(is_offloaded, (tensor.untyped_storage() for tensor in tensors))
        )
        room = self.host_pool.device.available_bytes()
        if room is not None and sum(storage.nbytes() for storage in offloaded) > room:
            self._warner.warn(
                "room",
                "The offloaded states do not fit the device, so they stay in host memory. They "
                "are whole and usable there, but slow.",
            )
        else:
            for storage in offloaded:
                self.host_pool.bring_back(storage)

    # Forward and backward

    @contextmanager
    def forward(self, model: nn.Module) -> Iterator[None]:
        if in_backward():  # A checkpoint around the whole model runs it again.
            yield
            return
        self.place(model)
        with self.block_order.following() if self._prefetcher.fetches else nullcontext():
            yield
        if not torch.is_grad_enabled():
            self._end_pass()

    def _after_accumulation(self, parameter: Tensor) -> None:
        if parameter.grad is not None and self.host_pool.can_move(parameter.grad):
            self._end_with_backward()
            self._prefetcher.send(parameter.grad)

    def _end_with_backward(self) -> None:
        if not self._is_ending:
            self._is_ending = True
            after_backward(self._end_pass)

    def _end_pass(self) -> None:
        self._is_ending = False
        self.block_order.rest()
        device, stream = self.host_pool.device, self.block_order.stream
        with device.on_stream(stream):
            self._prefetcher.finish()
            self._prefetcher.check()
        if stream != device.stream():  # Backward was called from another, which goes on now.
            device.synchronize()

    # The optimizer

    def _attach(self, optimizer: Optimizer) -> None:
        if optimizer not in self.optimizers:
            self.optimizers.add(optimizer)
            if not takes_hooks(optimizer):
                return
            self._handles += [
                optimizer.register_load_state_dict_pre_hook(_weakly(self._before_loading)),
                optimizer.register_load_state_dict_post_hook(_weakly(self._settle_state)),
            ]

    def before_step(self, optimizer: Optimizer) -> None:
        if not any(p in self._blocks for p in _parameters(optimizer)):
            return
        refuse_graph_capture()
        self._attach(optimizer)
        self._prefetcher.recover()
        self._stepped = []
        if self._in_buckets and self._can_split(optimizer):
            visit = functools.partial(_weakly(self._visit), weakref.proxy(optimizer))
            optimizer.param_groups = InBuckets(optimizer, visit)

    def _can_split(self, optimizer: Optimizer) -> bool:
        if not (can_split := updates_are_independent(optimizer)):
            self._warner.warn(
                "split",
                f"{type(optimizer).__name__} cannot step a few parameters at a time, as the "
                "planned optimizer could, so its step may exceed the budget. Plan with this one.",
            )
        return can_split

    def _visit(self, optimizer: Optimizer, bucket: Bucket, following: Bucket) -> None:
        def load(parameters: Bucket) -> WorkingSet:
            trained = (p for p in parameters if p.grad is not None)
            return WorkingSet((), [t for p in trained for _, t in self._tensors(p, [optimizer])])

        for parameter in self._stepped:  # The first step makes state, and some make it anew.
            for kind, tensor in self._tensors(parameter, [optimizer]):
                if kind == OPTIMIZER_STATE and self._is_out(parameter, kind):
                    self._prefetcher.send(tensor)
        self._stepped = bucket
        if self._prefetcher.fetches:
            # Only torch's own code runs between buckets, and it writes nothing unseen.
            self._prefetcher.advance(load(bucket), load(following), is_watched=False)
            if not bucket:
                self._prefetcher.finish(is_watched=False)

    def after_step(self, optimizer: Optimizer) -> None:
        if isinstance(groups := optimizer.param_groups, InBuckets):
            groups.whole[:] = groups[:]
            optimizer.param_groups = groups.whole
        if optimizer in self.optimizers:
            self._prefetcher.recover()
            self._settle_state(optimizer)

    def _settle_state(self, optimizer: Optimizer) -> None:
        self._settle(p for p in _parameters(optimizer) if p in self._blocks)

    def _before_loading(self, optimizer: Optimizer, saved: dict[str, Any]) -> None:
        def leaves(parameter: Tensor) -> bool:
            return not parameter.is_cpu and self._is_out(parameter, OPTIMIZER_STATE)

        adopt_state(saved, _parameters(optimizer), self.host_pool, leaves)


def _parameters(optimizer: Optimizer) -> Iterator[Tensor]:
    return (parameter for group in optimizer.param_groups for parameter in group["params"])


def _weakly(method: Any) -> Any:
    """A hook must not keep the plan, and through it the model, alive."""
    reference = weakref.WeakMethod(method)
    return lambda *args: (alive := reference()) and alive(*args)


def before_step(optimizer: Optimizer, *arguments: Any) -> None:
    """Call it again if the plan is made inside the step's closure."""
    for states in _active():
        states.before_step(optimizer)


def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    for states in _active():
        states.after_step(optimizer)


def _active() -> list[States]:
    return [] if torch.compiler.is_compiling() else [s for s in _ACTIVE if s.close.alive]


@Patch
@contextmanager
def _watching_optimizers() -> Iterator[None]:
    """Global hooks, since the optimizer may be built after `apply`, or deep inside a trainer."""
    with (
        register_optimizer_step_pre_hook(before_step),
        register_optimizer_step_post_hook(_after_step),
    ):
        yield
