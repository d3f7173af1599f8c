"""What a plan that offloads states has to find out about the optimizers, before the search."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from torch import Tensor
from torch.optim import Adafactor, Optimizer

from cost_models.hardware import Hardware
from cost_models.optimizer import STATE_TENSORS, OptimizerMemory, optimizer_memory, with_clipping

from ...devices.host_memory import why_no_host_memory
from ...introspect.modules import blocks_of
from ...ir import PathLike
from ...ir.errors import PlannerError
from ...ir.graph import ops_of
from ...lower import SearchSpace
from ...step.optimizers import Optimizers, held_by, instances
from ...step.workload import Workload
from ...trace.optimizer import in_turn, trace_optimizer
from . import STATES, StateOptions
from .buckets import InBuckets, into_buckets, updates_are_independent
from .cost import Update
from .host_storage import on_several_streams, refuse_shared_memory


def offloading_states(
    space: SearchSpace, workload: Workload, optimizers: Optimizers
) -> SearchSpace:
    """The same step, whose weights, gradients and optimizer state may now leave the device."""
    for op in (op for op in ops_of(space.trace.graph) if op.side_stream):
        raise on_several_streams(op.scope)
    update = _describe_update(optimizers, space.optimizer, workload, space.hardware)
    own = StateOptions(update, workload.grad_accumulation)
    return replace(space, options={**space.options, STATES: own})


def check_states_can_leave(
    workload: Workload, hardware: Hardware, offload_dir: PathLike | None
) -> None:
    for name, parameter in workload.model.named_parameters():
        refuse_shared_memory(name, parameter)
    if hardware.kind.is_host and offload_dir is None:
        raise PlannerError("On the CPU, offload_states needs offload_dir, a folder on a disk.")
    if hardware.kind is workload.device.kind and (refusal := why_no_host_memory()):
        raise PlannerError(f"offload_states cannot be used, since {refusal}.")


def _describe_update(
    optimizers: Optimizers, whole: OptimizerMemory, workload: Workload, hardware: Hardware
) -> Update:
    held = held_by(instances(optimizers))
    rest: list[Tensor] = [
        p for p in workload.model.parameters() if p.requires_grad and id(p) not in held
    ]
    own = [each for each in optimizers if rest or not isinstance(each, str)]
    updates = [_update_of_one(each, rest, whole, workload, hardware) for each in own]
    split = [update.in_buckets for update in updates if update.in_buckets]
    return Update(
        state={b: [n for update in updates for n in update.state[b]] for b in updates[0].state},
        in_buckets=in_turn(split) if len(split) == len(updates) else None,
        bucket_bytes=_descending(n for update in updates for n in update.bucket_bytes),
        bucket_state_bytes=_descending(n for update in updates for n in update.bucket_state_bytes),
        are_gradients_in_buffers=workload.parallelism.are_gradients_in_buffers,
    )


def _update_of_one(
    optimizer: str | Optimizer,
    trained: list[Tensor],
    whole: OptimizerMemory,
    workload: Workload,
    hardware: Hardware,
) -> Update:
    """`trained` are the parameters that a name stands for."""
    kind, blocks = hardware.kind, blocks_of(workload.model)
    count = sum(parameter.requires_grad for parameter in workload.model.parameters())

    def nbytes(parameter: Tensor) -> int:
        return workload.parallelism.resident(parameter).dense_bytes

    if optimizer == "adafactor" and trained:
        optimizer = Adafactor(trained)
    if isinstance(optimizer, str):
        buckets, can_split = into_buckets([trained])[0], True
        sizes = {p: [nbytes(p)] * STATE_TENSORS.get(optimizer, 0) for p in trained}
        steps = (optimizer_memory(optimizer, [*map(nbytes, bucket)], kind) for bucket in buckets)
        split = whole._replace(temporary_bytes=max(step.temporary_bytes for step in steps))
    else:
        buckets = [
            p
            for group in into_buckets([g["params"] for g in optimizer.param_groups])
            for p in group
        ]
        can_split = updates_are_independent(optimizer)
        place = workload.device, hardware, workload.parallelism
        split, sizes = trace_optimizer(optimizer, *place, _split if can_split else lambda _: None)

    def largest(of: Callable[[Tensor], Iterable[int]]) -> tuple[int, ...]:
        own = ([n for p in bucket if p.requires_grad for n in of(p)] for bucket in buckets)
        return _descending(sum(map(kind.allocated_bytes, each)) for each in own)

    return Update(
        state={b: [n for p in members for n in sizes.get(p, ())] for b, members in blocks.items()},
        in_buckets=with_clipping(split, count, kind) if can_split else None,
        bucket_bytes=largest(lambda p: [nbytes(p)]),
        bucket_state_bytes=largest(lambda p: sizes.get(p, ())),
    )


def _descending(sizes: Iterable[int]) -> tuple[int, ...]:
    return tuple(sorted(sizes, reverse=True))


def _split(optimizer: Optimizer) -> None:
    optimizer.param_groups = InBuckets(optimizer)
