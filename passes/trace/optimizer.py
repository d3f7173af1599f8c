"""Find any optimizer's state and temporaries by stepping a copy of it on fake tensors."""

import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adafactor, Optimizer

from cost_models.hardware import Hardware
from cost_models.optimizer import (
    STATE_TENSORS,
    OptimizerMemory,
    Update,
    optimizer_memory,
    with_clipping,
)

from ..devices.base import Device
from ..introspect.modules import blocks_of
from ..introspect.objects import is_framework_class
from ..introspect.ops import OpInfo
from ..introspect.scopes import Scopes
from ..introspect.tensors import find_tensors, is_bare, is_plain
from ..ir.errors import PlannerError
from ..ir.graph import NEVER, Trace, ops_of, storages_in
from ..probe import cost_model_for
from ..sandbox import state_restored
from ..sandbox.journal import unwatched
from ..sandbox.rng import draws_aside
from ..step.distributed import Parallelism
from ..step.optimizers import Optimizers, fresh_twin
from ..step.pieces import InPieces, cut, updates_are_independent
from ..step.workload import Workload
from ..torch_compat.optimizers import foreach_by_default, step_without_hooks
from .executors import FakeExecutor, RealExecutor
from .observer import Observer

# Wrapped Python scalars, which kernels allocate for themselves.
_SCALARS = 64
# What a line search holds while it calls the model: points, directions and gradients.
_WORKING_VECTORS = 14


def trace_optimizer(
    optimizer: Optimizer,
    device: Device,
    hardware: Hardware,
    parallelism: Parallelism,
    in_pieces: bool = False,
    sparse_rows: Mapping[int, int] | None = None,
) -> tuple[OptimizerMemory, dict[Tensor, list[int]]]:
    """Also returns the sizes of the plain tensors in each parameter's state."""
    fakes: dict[Tensor, Tensor] = {}
    executor, planned_for = (RealExecutor if sparse_rows else _SizesOnly)(device), hardware.kind
    observer = Observer(executor, Scopes({}))
    observer.ledger.phase = "backward"

    def stand_in(parameter: Tensor) -> Tensor:
        own = parameter
        if sparse_rows:
            return fakes.setdefault(own, _with_a_sparse_gradient(own, sparse_rows[id(own)]))
        if parallelism.unit_of(parameter):
            own = torch.empty(parallelism.resident(parameter).shape, dtype=own.dtype, device="meta")
        fake = nn.Parameter(executor.stand_in(own), parameter.requires_grad)
        if fake.requires_grad:
            fake.grad = torch.empty_like(fake)
        return fakes.setdefault(parameter, fake)

    try:
        twin = fresh_twin(optimizer, stand_in)
        if in_pieces:
            twin.param_groups = InPieces(twin)
        # Some look a parameter's settings up through the module that holds it.
        extras = {k: v for k, v in vars(twin).items() if k not in ("state", "param_groups")}
        tables = {
            t.untyped_storage()
            for t in find_tensors(extras)
            if is_bare(t) and not isinstance(t, nn.Parameter)
        }
        replacements = {id(own): fake for own, fake in fakes.items()}
        with (
            state_restored(twin, draws_aside(device), lambda t: replacements.get(id(t))),
            foreach_by_default(not planned_for.is_host),
            observer,
            unwatched() if is_framework_class(type(twin)) else nullcontext(),
        ):
            step_without_hooks(twin)
            step_without_hooks(twin)
            observer.ledger.stopped = True
            plain = {p: filter(is_plain, find_tensors(twin.state.get(f))) for p, f in fakes.items()}
            sizes = {p: [t.untyped_storage().nbytes() for t in own] for p, own in plain.items()}
    except Exception as error:
        raise PlannerError(
            f"Cannot find the memory of {type(optimizer).__name__} without running it for "
            f"real: {error}. Plan with optimizer='none', and take the size of its state "
            "and temporaries off the budget yourself."
        ) from error
    finally:
        observer.ledger.stopped = True
        executor.restore()

    graph = observer.ledger.graph
    state = sum(planned_for.allocated_bytes(table.nbytes()) for table in tables)
    changes = np.zeros(observer.ledger.tick + 1, np.int64)
    for storage in storages_in(graph):
        nbytes = planned_for.allocated_bytes(storage.nbytes)
        if storage.freed == NEVER:
            state += nbytes if storage.kind == "temporaries" or storage.nbytes <= 8 else 0
        else:
            changes[storage.born] += nbytes
            changes[storage.freed] -= nbytes
    model = cost_model_for(graph, hardware, device)
    scratch = [model.footprint(o.call)[0] if o.call else o.scratch_bytes for o in ops_of(graph)]
    peak = np.max(np.cumsum(changes)[:-1] + scratch, initial=0)
    return OptimizerMemory(state, int(peak) + _SCALARS), sizes


def _with_a_sparse_gradient(like: Tensor, rows: int) -> Tensor:
    """Real, since there are no fake sparse tensors. Distinct rows take the most memory."""
    twin = nn.Parameter(torch.zeros_like(like))
    indices = torch.arange(rows, device=like.device)[None] % len(like)
    values = twin.new_ones(rows, *like.shape[1:])
    twin.grad = torch.sparse_coo_tensor(indices, values, like.shape, check_invariants=False)
    return twin


def _history_bytes(optimizer: Optimizer, hardware: Hardware) -> int:
    """A quasi-Newton method keeps two flat vectors for each past step, once it has taken it."""
    total = 0
    for group in optimizer.param_groups:
        flat = hardware.kind.allocated_bytes(sum(p.nbytes for p in group["params"]))
        scalars = 4 * hardware.kind.allocated_bytes(8)
        if "history_size" in group:
            total += (2 * group["history_size"] + _WORKING_VECTORS) * (flat + scalars)
    return total


class _SizesOnly(FakeExecutor):
    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.name == "_local_scalar_dense" and not self.has_values(args[0]):
            return 1.0  # Some scale their update by a norm, which changes no size.
        return super().run(op, info, args, kwargs)


def memory_of_update(
    optimizers: Optimizers, trace: Trace, workload: Workload, hardware: Hardware
) -> OptimizerMemory:
    return _in_turn([_memory_of_one(each, trace, workload, hardware) for each in optimizers])


def _in_turn(memories: list[OptimizerMemory]) -> OptimizerMemory:
    states, temporaries = zip(*memories, strict=True)
    return OptimizerMemory(sum(states), max(temporaries))


def _memory_of_one(
    optimizer: str | Optimizer,
    trace: Trace,
    workload: Workload,
    hardware: Hardware,
) -> OptimizerMemory:
    trained = trace.trained
    if optimizer == "adafactor" and trained:  # No formula knows the scratch of its matmuls.
        optimizer = Adafactor(
            torch.empty(spec.shape, dtype=spec.dtype, device="meta", requires_grad=True)
            for spec in trained
        )
    if isinstance(optimizer, str):
        memory = optimizer_memory(optimizer, [spec.dense_bytes for spec in trained], hardware.kind)
    elif history := _history_bytes(optimizer, hardware):
        memory = OptimizerMemory(history, 0)
    else:
        rows = {key: n * (1 + workload.grad_accumulation) for key, n in trace.sparse_rows.items()}
        place = workload.device, hardware, workload.parallelism
        dense = fresh_twin(optimizer, lambda p: None if id(p) in rows else _cast(p, workload))
        memory = trace_optimizer(dense, *place)[0]
        if rows:
            twin = fresh_twin(optimizer, lambda p: p if id(p) in rows else None)
            sparse = trace_optimizer(twin, *place, sparse_rows=rows)[0]
            memory = OptimizerMemory(*map(operator.add, memory, sparse))
    return with_clipping(memory, len(trained), hardware.kind)


def _cast(parameter: Tensor, workload: Workload) -> Tensor:
    if not workload.dtype:
        return parameter
    return workload.cast(parameter.detach().to("meta")).requires_grad_(parameter.requires_grad)


def describe_update(
    optimizers: Optimizers, whole: OptimizerMemory, workload: Workload, hardware: Hardware
) -> Update:
    """What a plan that offloads states needs to know of the optimizers."""
    updates = [_update_of_one(each, whole, workload, hardware) for each in optimizers]
    split = [update.in_pieces for update in updates if update.in_pieces]
    return Update(
        state={b: [n for update in updates for n in update.state[b]] for b in updates[0].state},
        in_pieces=_in_turn(split) if len(split) == len(updates) else None,
        piece_bytes=max(update.piece_bytes for update in updates),
        piece_state_bytes=max(update.piece_state_bytes for update in updates),
    )


def _update_of_one(
    optimizer: str | Optimizer, whole: OptimizerMemory, workload: Workload, hardware: Hardware
) -> Update:
    kind, blocks = hardware.kind, blocks_of(workload.model)
    trained: list[Tensor] = [p for p in workload.model.parameters() if p.requires_grad]
    if optimizer == "adafactor" and trained:
        optimizer = Adafactor(trained)
    if isinstance(optimizer, str):
        pieces, can_split = cut([trained])[0], True
        sizes = {p: [p.nbytes] * STATE_TENSORS.get(optimizer, 0) for p in trained}
        steps = (optimizer_memory(optimizer, [p.nbytes for p in piece], kind) for piece in pieces)
        split = whole._replace(temporary_bytes=max(step.temporary_bytes for step in steps))
    else:
        pieces = [p for group in cut([g["params"] for g in optimizer.param_groups]) for p in group]
        can_split = updates_are_independent(optimizer)
        place = workload.device, hardware, workload.parallelism
        split, sizes = trace_optimizer(optimizer, *place, can_split)

    def largest(of: Callable[[Tensor], Iterable[int]]) -> int:
        own = ([n for p in piece if p.requires_grad for n in of(p)] for piece in pieces)
        return max(sum(map(kind.allocated_bytes, each)) for each in own)

    return Update(
        state={b: [n for p in members for n in sizes.get(p, ())] for b, members in blocks.items()},
        in_pieces=with_clipping(split, len(trained), kind) if can_split else None,
        piece_bytes=largest(lambda p: [p.nbytes]),
        piece_state_bytes=largest(lambda p: sizes.get(p, ())),
    )
