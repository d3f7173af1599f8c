"""Cheaper ways to the same bits, for CPU kernels that spend most of their time elsewhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cost_models.call import Call, TensorSpec

from ..torch_compat.ops import kernel_of

NAMES = frozenset({"native_batch_norm", "_safe_softmax"})

_aten = torch.ops.aten
TAKING_OUT: dict[Any, Callable[..., Tensor]] = {
    kernel_of(op): getattr(torch, op.overloadpacket.__name__)
    for op in (
        *(_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor),
        *(_aten.pow.Tensor_Scalar, _aten.tanh.default, _aten.exp.default, _aten.neg.default),
    )
}
"""These can write over an operand, which is in the cache. A chain of them takes half as long."""
LEAST_FOR_OUT = 32 << 10
"""In bytes. A smaller result is in the cache wherever it goes."""


def shortcut(op: Any, name: str, args: tuple[Any, ...], result: Any) -> Callable[..., Any]:
    """What to replay in the op's place, with its arguments."""
    specs = tuple(TensorSpec.of(arg) if isinstance(arg, Tensor) else arg for arg in args)
    if not args[0].is_cpu or not _applies(name, specs):
        return op
    if name == "_safe_softmax":
        return partial(_softmax, op)
    return partial(_batch_norm, result[1].clone(), result[2].clone())


def replayed_as(call: Call) -> tuple[Call, int]:
    """A call that costs what the CPU's replay does, and the bytes that the tape holds for it."""
    if call.name not in NAMES or not _applies(call.name, call.args):
        return call, 0
    if call.name == "_safe_softmax":
        return call._replace(name="softmax"), 0
    return call._replace(name="mul"), 4 * call.outputs[1].dense_bytes


def _applies(name: str, args: tuple[Any, ...]) -> bool:
    x = args[0]
    if name == "_safe_softmax":
        return len(args) == 2 and x.numel > 0 and len(x.shape) > 0
    rows_first = x.is_dense and list(x.stride) == sorted(x.stride, reverse=True)
    return bool(args[5]) and args[1] is not None and x.dtype is torch.float32 and rows_first


def _softmax(safe_softmax: Any, x: Tensor, dim: int) -> Tensor:
    """The safe kernel differs only in rows that are all masked, where the plain one gives NaN."""
    result = x.softmax(dim)
    if not result.select(dim, 0).isnan().any():
        return result
    del result
    return safe_softmax(x, dim)


def _batch_norm(
    mean: Tensor, inverse_std: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, *_: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """Skip the statistics. With a variance of one, the kernel's scale is the weight it is given."""
    scale, variance = inverse_std * weight, torch.ones_like(mean)
    normalized = torch.native_batch_norm(x, scale, bias, mean, variance, False, 0.0, 0.0)[0]
    return normalized, mean.clone(), inverse_std.clone()
