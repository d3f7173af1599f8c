"""Count a long step's ops at a tenth of a trace's cost, so that a refusal does not take minutes."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from ..ir.errors import PlannerError
from ..torch.draws import run_aside
from ..torch.modes import DispatchMode
from ..torch.ops import OPS
from ..torch.sandbox import sandbox
from ..torch.sandbox.journal import unwatched
from ..torch.tensors import map_items, tensors_in
from ..torch.workload import Workload

MAX_OPS = 400_000
_MAX_REAL_BYTES = 1 << 20


class LongForward(Exception):
    """The trace has gone on for so long that its ops should be counted first."""


def too_many_ops() -> PlannerError:
    return PlannerError(
        f"The step has more than {MAX_OPS:,} ops, too many to plan. This is usually a "
        "Python loop over the sequence: use the model's fused kernel, or a shorter sample."
    )


def refuse_if_too_long(workload: Workload) -> None:
    """A step that needs values stops the count early, and is then left to the trace."""
    census = _Census()

    def stand_in(tensor: Tensor) -> Tensor:
        is_computed = isinstance(tensor, nn.Parameter) or tensor.requires_grad
        return _meta(tensor) if is_computed else tensor.data

    hooks = torch.autograd.graph.saved_tensors_hooks(lambda saved: [saved.data], census.unpack)
    with suppress(Exception), torch.enable_grad(), sandbox(workload, stand_in) as box:
        step = box.workload
        ours = [p for p in step.model.parameters() if p.requires_grad]
        with census, hooks, box.stand_ins.swapping():
            torch.autograd.grad(step.loss(step.forward()), ours, allow_unused=True)
    if census.count > MAX_OPS:
        raise too_many_ops()


class _Census(DispatchMode):
    """Whatever comes from a weight is on `meta`, with the sizes that an equal call gave before."""

    def __init__(self) -> None:
        super().__init__()
        self.count = 0
        self._results: dict[Any, Any] = {}

    def unpack(self, packed: list[Tensor]) -> Tensor:
        self.count += 1
        return packed[0]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with unwatched():
            return self._count(op, args, kwargs or {})

    def _count(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        info = OPS[op]
        if info.is_view:
            return op(*args, **kwargs)
        self.count += 1
        if self.count > MAX_OPS or info.is_collective:
            raise LookupError("there is no need, or no way, to count on")
        if info.written and not info.allocates:
            return args[0]
        is_real = not any(tensor.is_meta for tensor in tensors_in(args))
        if is_real and info.reads_values:
            return op(*args, **kwargs)
        key = id(op), _key(args), _key(kwargs.items())
        if key not in self._results:
            on_meta = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
            self._results[key] = op(*map_items(Tensor, _meta, args), **on_meta)
        like = self._results[key]
        if (
            is_real
            and not info.written
            and sum(t.nbytes for t in tensors_in([like])) <= _MAX_REAL_BYTES
        ):
            return run_aside(op, info, args, kwargs)
        return (
            _meta(like) if isinstance(like, Tensor) else type(like)(map_items(Tensor, _meta, like))
        )


def _meta(like: Tensor) -> Tensor:
    return torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")


def _key(values: Any) -> tuple[Any, ...]:
    return tuple(
        (value.shape, value.stride(), value.dtype)
        if isinstance(value, Tensor)
        else _key(value)
        if isinstance(value, (list, tuple))
        else value
        for value in values
    )
