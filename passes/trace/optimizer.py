"""Find any optimizer's state and temporaries by stepping a copy of it on fake tensors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Adafactor, Optimizer

from cost_models.call import TensorSpec
from cost_models.hardware import Hardware
from cost_models.optimizer import (
    STATE_TENSORS,
    OptimizerMemory,
    Update,
    optimizer_memory,
    with_clipping,
)

from ..ir.errors import PlannerError
from ..ir.graph import NEVER, ops_of, storages_in
from ..torch.devices.base import Device
from ..torch.distributed import Parallelism
from ..torch.modules import blocks_of
from ..torch.ops import OpInfo
from ..torch.optimizers import foreach_by_default, fresh_twin
from ..torch.pieces import InPieces, cut, updates_are_independent
from ..torch.probe import cost_model_for
from ..torch.scopes import Scopes
from ..torch.tensors import find_tensors, is_plain
from ..torch.workload import Workload
from .executors import FakeExecutor
from .observer import Observer

# Wrapped Python scalars, which kernels allocate for themselves.
_SCALARS = 64


def trace_optimizer(
    optimizer: Optimizer,
    device: Device,
    hardware: Hardware,
    parallelism: Parallelism,
    in_pieces: bool = False,
) -> tuple[OptimizerMemory, dict[Tensor, list[int]]]:
    """Also returns the sizes of the plain tensors in each parameter's state."""
    fakes: dict[Tensor, Tensor] = {}
    executor, planned_for = _SizesOnly(device), hardware.kind
    observer = Observer(executor, Scopes({}))
    observer.ledger.phase = "backward"

    def stand_in(parameter: Tensor) -> Tensor:
        own = parameter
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
        with device.generators_restored(), foreach_by_default(not planned_for.is_host), observer:
            twin.step()
            twin.step()
    except Exception as error:
        raise PlannerError(
            f"Cannot find the memory of {type(optimizer).__name__} by stepping it on fake "
            f"tensors: {error}. Pass the name of an optimizer with as much state instead."
        ) from error
    finally:
        observer.ledger.stopped = True
        executor.restore()

    graph = observer.ledger.graph
    state, changes = 0, np.zeros(observer.ledger.tick + 1, np.int64)
    for storage in storages_in(graph):
        nbytes = planned_for.allocated_bytes(storage.nbytes)
        if storage.freed == NEVER:
            state += nbytes if storage.kind == "temporaries" or storage.nbytes <= 8 else 0
        else:
            changes[storage.born] += nbytes
            changes[storage.freed] -= nbytes
    model = cost_model_for(graph, hardware, device)
    scratch = [model.footprint(op.call).scratch_bytes if op.call else 0 for op in ops_of(graph)]
    peak = np.max(np.cumsum(changes)[:-1] + scratch, initial=0)
    plain = {p: filter(is_plain, find_tensors(twin.state.get(fake))) for p, fake in fakes.items()}
    sizes = {p: [t.untyped_storage().nbytes() for t in own] for p, own in plain.items()}
    return OptimizerMemory(state, int(peak) + _SCALARS), sizes


class _SizesOnly(FakeExecutor):
    def run(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if info.name == "_local_scalar_dense" and not self.has_values(args[0]):
            return 1.0  # Some scale their update by a norm, which changes no size.
        return super().run(op, info, args, kwargs)


def memory_of_update(
    optimizer: str | Optimizer,
    trained: Sequence[TensorSpec],
    workload: Workload,
    hardware: Hardware,
) -> OptimizerMemory:
    if optimizer == "adafactor" and trained:  # No formula knows the scratch of its matmuls.
        optimizer = Adafactor(
            torch.empty(spec.shape, dtype=spec.dtype, device="meta", requires_grad=True)
            for spec in trained
        )
    if isinstance(optimizer, str):
        memory = optimizer_memory(optimizer, [spec.dense_bytes for spec in trained], hardware.kind)
    else:
        memory = trace_optimizer(optimizer, workload.device, hardware, workload.parallelism)[0]
    return with_clipping(memory, len(trained), hardware.kind)


def describe_update(
    optimizer: str | Optimizer, whole: OptimizerMemory, workload: Workload, hardware: Hardware
) -> Update:
    """What a plan that offloads states needs to know of the optimizer."""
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
