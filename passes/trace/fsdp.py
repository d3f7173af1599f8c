"""FSDP in a trace. The model runs on whole parameters, and hooks like FSDP's count its buffers.

No rank is asked for anything, so a laptop traces the same step as a member of the cluster. A unit
is gathered into one flat buffer, and copied from there into its parameters. Its gradients are
copied into another flat buffer, which is held until the next unit reduces.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..devices import device_of
from ..introspect.tensors import find_tensors
from ..ir.graph import Storage, ops_of, readers_of, results_of
from ..patches import replaced
from ..step.distributed import Parallelism
from ..step.workload import Workload
from ..torch_compat.fsdp import Unit, fsdp_slots
from ..torch_compat.tensors import map_tensors
from .observer import Observer

_LEAVES_ITS_UNIT = "it is used outside its FSDP unit, whose parameters are then not gathered"


def gathered(tensor: Tensor, parallelism: Parallelism, with_values: bool) -> Tensor:
    """A parameter as the forward sees it. Its values, if any, repeat this rank's shard."""
    unit = parallelism.unit_of(tensor)
    if unit is None:
        return tensor
    dtype = unit.param_dtype if unit.param_dtype and tensor.is_floating_point() else tensor.dtype
    if not with_values:
        return nn.Parameter(torch.empty(tensor.shape, dtype=dtype, device="meta"), False)
    whole: Any = tensor.detach()
    if hasattr(whole, "to_local"):
        own = whole.to_local()
        rows = torch.arange(len(whole), device=own.device) % max(1, len(own))
        whole = own[rows] if len(own) else own.new_ones(whole.shape)
    return nn.Parameter(whole.to(device_of([tensor]).place, dtype), False)


@dataclass(eq=False)
class _State:
    unit: Unit
    elements: dict[nn.Parameter, int]
    """Of each stand-in, with the padding that makes its shards equal."""
    arriving: list[Storage] = field(default_factory=list)
    gathered: list[Storage] | None = None
    still_to_run: set[nn.Module] = field(default_factory=set)
    started: int = 0
    in_backward: bool = False

    @property
    def sizes(self) -> list[int]:
        return [count * parameter.element_size() for parameter, count in self.elements.items()]


class Shards:
    def __init__(
        self, workload: Workload, originals: dict[nn.Parameter, nn.Parameter], observer: Observer
    ) -> None:
        parallelism, self._observer = workload.parallelism, observer
        # Asked for during the step, an original would answer as its stand-in.
        self._itemsizes = {stand_in: own.element_size() for stand_in, own in originals.items()}
        self._take = observer.builder.take
        self._accumulates = workload.grad_accumulation
        self._on_gloo = observer.planned.kind.is_host
        self._states = {unit.modules[0]: _State(unit, {}) for unit in parallelism.units}
        self._finished: list[_State] = []
        self._calls: list[range] = []
        self._copied_out: list[Storage] = []
        self._reducing: list[Storage] = []
        self._gloo_copy: list[Storage] = []
        self._whole_gradients: list[Storage] = []
        self._late_shards: list[int] = []
        self.records: dict[Tensor, Storage] = {}
        """Of each stand-in, this rank's shard."""
        for stand_in, original in originals.items():
            if unit := parallelism.unit_of(original):
                shard, resident = parallelism.shard(original), parallelism.resident(original)
                self._states[unit.modules[0]].elements[stand_in] = shard.numel * unit.ranks
                observer.builder.record_of(stand_in).nbytes = 0
                (self.records[stand_in],) = observer.builder.hold(
                    "parameters", [resident.dense_bytes]
                )

    @contextmanager
    def emulated(self) -> Iterator[None]:
        with ExitStack() as stack:
            for state in self._states.values():
                for module in state.unit.modules:
                    before, after = (partial(f, state) for f in (self._before, self._after))
                    stack.enter_context(replaced((slot, _idle) for slot in fsdp_slots(module)))
                    stack.enter_context(
                        module.register_forward_pre_hook(before, prepend=True, with_kwargs=True)
                    )
                    stack.enter_context(module.register_forward_hook(after))
            yield

    def finish(self, forward_end: int) -> None:
        """Call at the end of backward."""
        for state in self._states.values():
            self._after_backward(state)
        for state in self._states.values():
            self._free(state.arriving)
        self._free(self._reducing, self._gloo_copy, self._whole_gradients)
        if self._late_shards:
            self._take("gradients", self._late_shards)
        self._keep_what_leaves_a_unit(forward_end)

    # The forward

    def _before(self, state: _State, module: nn.Module, args: Any, kwargs: Any) -> Any:
        unit = state.unit
        inputs = self._cast((args, kwargs), unit.param_dtype if unit.casts_inputs else None)
        if state.still_to_run:
            return inputs
        state.still_to_run, state.started = set(unit.modules), self._observer.builder.op_index
        self._gather(state)
        if state.arriving:
            self._free(self._copied_out)
            self._copied_out, state.arriving = state.arriving, []
        self._copy_out(state)
        for other in unit.forward_prefetch:
            self._gather(self._states[other])
        tracked = [tensor for tensor in find_tensors(inputs) if tensor.requires_grad]
        if not (tracked and torch.is_grad_enabled()):
            return inputs
        marked = _OnGradients.apply(partial(self._after_backward, state), *tracked)
        views = dict(zip(map(id, tracked), marked, strict=True))
        return map_tensors(lambda tensor: views.get(id(tensor), tensor), inputs)

    def _after(self, state: _State, module: nn.Module, args: Any, output: Any) -> Any:
        state.still_to_run.discard(module)
        if not state.still_to_run:
            if state.unit.reshards:
                self._reshard(state)
            if state is next(iter(self._states.values())):
                self._free(self._copied_out)
            else:
                self._calls.append(range(state.started, self._observer.builder.op_index))
            previous = self._finished[-1] if self._finished else None
            self._finished.append(state)
            for tensor in find_tensors(output):
                if tensor.requires_grad:
                    tensor.register_hook(partial(self._before_backward, state, previous))
        return self._cast(output, state.unit.output_dtype)

    def _cast(self, values: Any, dtype: torch.dtype | None) -> Any:
        if dtype is None:
            return values
        with self._observer.unrecorded("FSDP casts it", intercepted=False):
            return map_tensors(lambda t: t.to(dtype) if t.is_floating_point() else t, values)

    # Backward

    def _before_backward(self, state: _State, previous: _State | None, gradient: Tensor) -> None:
        if not state.in_backward:
            state.in_backward = True
            self._gather(state)
            self._copy_out(state)
            self._free(state.arriving)
            ahead = [self._states[module] for module in state.unit.backward_prefetch]
            for other in ahead or filter(None, [previous]):
                self._gather(other)

    def _after_backward(self, state: _State) -> None:
        state.in_backward, unit = False, state.unit
        self._reshard(state)
        trained = [parameter for parameter in state.elements if parameter.grad is not None]
        if not trained:
            return
        elements = sum(state.elements[parameter] for parameter in trained)
        flat = elements * (unit.reduce_dtype or trained[0].dtype).itemsize
        shard = elements // unit.ranks * self._itemsizes[trained[0]]
        self._free(self._reducing)
        self._reducing = self._take("communication", [flat])
        if self._on_gloo:  # The CPU's kernel pads copies of the gradients.
            padded = [p for p in trained if state.elements[p] != p.numel()]
            self._free(
                self._take("communication", [state.elements[p] * p.itemsize for p in padded])
            )
        for parameter in trained:
            for record in self._observer.builder.records_of(find_tensors(parameter.grad)):
                record.kind = "gradients"
            parameter.grad = None
        self._communicate(flat)
        # FSDP's loop variable keeps the last gradient, and the result may have to be cast.
        uncast = flat // unit.ranks
        passing = self._take("communication", [trained[-1].nbytes, uncast * (uncast != shard)])
        reduced = self._take("gradients", [shard])
        self._free(passing)
        if not unit.syncs:
            self._whole_gradients += self._observer.builder.hold("gradients", [flat])
            self._late_shards += [] if unit.is_on_the_host else [shard]
        elif self._accumulates and not unit.is_on_the_host:
            self._observer.builder.hold("gradients", [shard])
        if self._accumulates or unit.is_on_the_host or not unit.syncs:
            self._free(reduced)

    # Buffers

    def _gather(self, state: _State) -> None:
        if state.gathered is None and not state.arriving and state.unit.ranks > 1:
            nbytes = sum(state.sizes)
            state.arriving = self._take("communication", [nbytes])
            cast = nbytes // state.unit.ranks if state.unit.param_dtype else 0
            if state.unit.is_on_the_host:  # Each shard comes over as it is.
                cast += (
                    sum(n * self._itemsizes[p] for p, n in state.elements.items())
                    // state.unit.ranks
                )
            self._free(self._take("communication", [cast]))
            self._communicate(nbytes)
            self._free(self._gloo_copy)

    def _communicate(self, nbytes: int) -> None:
        """gloo works on a copy. After a reduction, its thread may be slow to let go of that."""
        if self._on_gloo:
            copy = self._take("communication", [nbytes])
            self._free(self._gloo_copy)
            self._gloo_copy = copy

    def _copy_out(self, state: _State) -> None:
        if state.gathered is None:
            state.gathered = self._take("parameters", state.sizes)

    def _reshard(self, state: _State) -> None:
        self._free(state.gathered or [])
        state.gathered = None

    def _free(self, *groups: list[Storage]) -> None:
        for records in groups:
            while records:
                records.pop().freed = self._observer.builder.op_index

    def _keep_what_leaves_a_unit(self, forward_end: int) -> None:
        """Then every replay of a unit's ops falls within that unit's backward."""
        ops = ops_of(self._observer.builder.graph) if self._calls else []
        for call in self._calls:
            for storage in {s for op_index in call for s in results_of(ops[op_index].node)}:
                saved_later = any(save.packed > call.stop for save in storage.saves)
                later = range(call.stop, forward_end)
                if saved_later or any(op.op_index in later for op in readers_of(storage)):
                    storage.no_recompute = _LEAVES_ITS_UNIT


def _idle(*args: Any) -> None:
    """Takes the place of a hook of FSDP's own."""


class _OnGradients(torch.autograd.Function):
    """Calls back once the gradients of all its tensors are there."""

    @staticmethod
    def forward(ctx: Any, callback: Any, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.callback = callback
        return tensors

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        ctx.callback()
        return None, *gradients
