"""DDP in a trace: its memory is put in, and its code, which talks to other ranks, left out."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ..patches import replaced
from ..sandbox.stand_ins import StandIns
from ..step.workload import Workload
from ..torch_compat.modules import ddp_slots
from ..torch_compat.tensors import map_tensors
from .observer import Observer

# The allocator rounds each bucket by itself.
_BUCKET_BYTES = 25 << 20
# Which parameters were used, their order, and what ranks tell each other about a plan.
_BOOKKEEPING_BYTES, _BOOKKEEPING_PER_PARAMETER = 4096, 32


@contextmanager
def replicas_emulated(
    workload: Workload, observer: Observer, stand_ins: StandIns
) -> Iterator[None]:
    holds = workload.parallelism.ddp_holds(workload.grad_accumulation)

    def clone_outputs(module: nn.Module, args: Any, output: Any) -> Any:
        with observer.unrecorded("DDP makes it", intercepted=False):
            return map_tensors(Tensor.clone, output)

    def move_to_bucket(parameter: Tensor) -> None:
        parameter.grad = None

    with ExitStack() as stack:
        for ddp in workload.model.modules():
            if isinstance(ddp, DistributedDataParallel):
                idle = (lambda *args, **kwargs: (args, kwargs)), lambda output: output
                stack.enter_context(replaced(zip(ddp_slots(ddp), idle, strict=True)))
        for replica in workload.parallelism.replicas:
            trainable = [stand_ins.of(p) for p in replica.module.parameters() if p.requires_grad]
            full, rest = divmod(sum(p.nbytes for p in trainable), _BUCKET_BYTES)
            bookkeeping = _BOOKKEEPING_BYTES + _BOOKKEEPING_PER_PARAMETER * len(trainable)
            observer.builder.hold("communication", [*[_BUCKET_BYTES] * full, rest, bookkeeping])
            # Buffers are broadcast in one piece before the forward.
            flat = sum(buffer.nbytes for buffer in replica.module.buffers())
            observer.builder.hold("communication", [flat])[0].freed = 1
            if replica.clones_outputs:
                stack.enter_context(replica.module.register_forward_hook(clone_outputs))
            for parameter in trainable if "gradients" not in holds else ():
                stack.enter_context(parameter.register_post_accumulate_grad_hook(move_to_bucket))
        yield
