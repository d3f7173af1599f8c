"""Find any optimizer's state and temporaries by stepping a copy of it on fake tensors."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adafactor, Optimizer

from cost_models.call import TensorSpec
from cost_models.hardware import Hardware
from cost_models.optimizer import OptimizerMemory, optimizer_memory, with_clipping

from ..devices.base import Device
from ..introspect.objects import ATOMS, is_framework_class
from ..introspect.ops import OpInfo
from ..introspect.scopes import Scopes
from ..introspect.tensors import all_storages, find_tensors, is_bare, is_plain
from ..ir.errors import PlannerError
from ..ir.graph import NEVER, Trace, ops_of, storages_in
from ..probe import cost_model_for
from ..sandbox import state_restored
from ..sandbox.journal import unwatched
from ..sandbox.rng import private_rng
from ..step.distributed import Parallelism
from ..step.optimizers import Optimizers, fresh_twin, held_by, instances, start_training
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
    prepare: Callable[[Optimizer], None] = lambda twin: None,
    sparse_rows: Mapping[int, int] | None = None,
) -> tuple[OptimizerMemory, dict[Tensor, list[int]]]:
    """Also returns the sizes of the plain tensors in each parameter's state.

    `prepare` may change the copy before it steps.
    """
    fakes: dict[Tensor, Tensor] = {}
    executor, planned_for = (RealExecutor if sparse_rows else _SizesOnly)(device), hardware.kind
    observer = Observer(executor, Scopes({}))
    observer.builder.phase = "backward"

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
        prepare(twin)
        # Some look a parameter's settings up through the module that holds it.
        extras = {k: v for k, v in vars(twin).items() if k not in ("state", "param_groups")}
        tables = {
            t.untyped_storage()
            for t in find_tensors(extras)
            if is_bare(t) and not isinstance(t, nn.Parameter)
        }
        replacements = {id(own): fake for own, fake in fakes.items()}
        with (
            state_restored(twin, private_rng(device), lambda t: replacements.get(id(t))),
            foreach_by_default(not planned_for.is_host),
            observer,
            unwatched() if is_framework_class(type(twin)) else nullcontext(),
        ):
            start_training(twin)
            step_without_hooks(twin)
            step_without_hooks(twin)
            observer.builder.stopped = True
            plain = {p: filter(is_plain, find_tensors(twin.state.get(f))) for p, f in fakes.items()}
            sizes = {p: [t.untyped_storage().nbytes() for t in own] for p, own in plain.items()}
    except Exception as error:
        raise PlannerError(
            f"Cannot find the memory of {type(optimizer).__name__} without running it for "
            f"real: {error}. Plan with optimizer='none', and take the size of its state "
            "and temporaries off the budget yourself."
        ) from error
    finally:
        observer.builder.stopped = True
        executor.restore()

    graph = observer.builder.graph
    state = sum(planned_for.allocated_bytes(table.nbytes()) for table in tables)
    changes = np.zeros(observer.builder.op_index + 1, np.int64)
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


def all_optimizers(given: Optimizers, trace: Trace, workload: Workload) -> Optimizers:
    """With those that were seen to step. They take the place of a name if they hold all weights."""
    if given == ["none"]:
        return given
    known = list(dict.fromkeys([*instances(given), *workload.updating, *trace.updates]))
    names = [each for each in given if isinstance(each, str)]
    return [*known, *(names if trace.trained.keys() - held_by(known) or not known else ())]


def memory_of_update(
    given: Optimizers, trace: Trace, workload: Workload, hardware: Hardware
) -> OptimizerMemory:
    """A name stands for the trained parameters that no instance holds."""
    optimizers = all_optimizers(given, trace, workload)
    held = held_by(known := instances(optimizers))
    rest = [spec for key, spec in trace.trained.items() if key not in held]
    names = [each for each in optimizers if isinstance(each, str)]
    memories = [_memory_by_name(name, rest, trace, workload, hardware) for name in names]
    for optimizer, memory in _memories(known, given, trace, workload, hardware).items():
        memories.append(memory._replace(state_bytes=memory.state_bytes + _idle_bytes(optimizer)))
    return with_clipping(in_turn(memories), len(trace.trained), hardware.kind)


def size_updates(trace: Trace, workload: Workload, hardware: Hardware) -> None:
    for optimizer, memory in _memories(trace.updates, [], trace, workload, hardware).items():
        for temporaries in trace.updates[optimizer]:
            temporaries.nbytes = memory.temporary_bytes


def in_turn(memories: list[OptimizerMemory]) -> OptimizerMemory:
    states, temporaries = zip(*memories, strict=True)
    return OptimizerMemory(sum(states), max(temporaries))


def _idle_bytes(optimizer: Optimizer) -> int:
    """The state that it keeps for parameters that are frozen now."""
    idle = [own for p, own in optimizer.state.items() if not getattr(p, "requires_grad", True)]
    return sum(storage.nbytes() for storage in set(all_storages(find_tensors(idle))))


def _memory_by_name(
    name: str, specs: list[TensorSpec], trace: Trace, workload: Workload, hardware: Hardware
) -> OptimizerMemory:
    if name != "adafactor" or not specs:
        return optimizer_memory(name, [spec.dense_bytes for spec in specs], hardware.kind)
    # No formula knows the scratch of its matmuls.
    like = (torch.empty(s.shape, dtype=s.dtype, device="meta", requires_grad=True) for s in specs)
    return _memory_of_one(Adafactor(like), trace, workload, hardware)


def _memories(
    optimizers: Iterable[Optimizer],
    given: Optimizers,
    trace: Trace,
    workload: Workload,
    hardware: Hardware,
) -> dict[Optimizer, OptimizerMemory]:
    """There may be one for each parameter, and then most are alike."""
    by_form: dict[Hashable, OptimizerMemory] = {}
    found = {}
    for optimizer in optimizers:
        if (form := _form(optimizer, trace)) not in by_form:
            try:
                by_form[form] = _memory_of_one(optimizer, trace, workload, hardware)
            except PlannerError:
                if optimizer in given:
                    raise
                # Nobody has named it, so it must not stop training. Real steps show its state.
                own = [p.nbytes for group in optimizer.param_groups for p in group["params"]]
                by_form[form] = optimizer_memory("adamw", own, hardware.kind)
        found[optimizer] = by_form[form]
    return found


def _form(optimizer: Optimizer, trace: Trace) -> Hashable:
    def described(group: dict[str, Any]) -> str:
        shapes = [
            (p.shape, p.dtype, p.requires_grad, trace.sparse_rows.get(id(p)))
            for p in group["params"]
        ]
        return repr((shapes, [item for item in group.items() if type(item[1]) in ATOMS]))

    return type(optimizer), *map(described, optimizer.param_groups)


def _memory_of_one(
    optimizer: Optimizer, trace: Trace, workload: Workload, hardware: Hardware
) -> OptimizerMemory:
    if history := _history_bytes(optimizer, hardware):
        return OptimizerMemory(history, 0)
    rows = {key: n * (1 + workload.grad_accumulation) for key, n in trace.sparse_rows.items()}
    place = workload.device, hardware, workload.parallelism
    dense = fresh_twin(optimizer, lambda p: None if id(p) in rows else _cast(p, workload))
    memory = trace_optimizer(dense, *place)[0]
    twin = fresh_twin(optimizer, lambda p: p if id(p) in rows else None)
    if any(group["params"] for group in twin.param_groups):
        sparse = trace_optimizer(twin, *place, sparse_rows=rows)[0]
        memory = OptimizerMemory(*map(operator.add, memory, sparse))
    return memory


def _cast(parameter: Tensor, workload: Workload) -> Tensor:
    if not workload.dtype:
        return parameter
    return workload.cast(parameter.detach().to("meta")).requires_grad_(parameter.requires_grad)
