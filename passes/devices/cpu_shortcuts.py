"""Cheaper ways to the same bits, for CPU kernels that spend most of their time elsewhere."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cost_models.call import Call, TensorSpec

from ..torch_compat.ops import kernel_of

SAFE_SOFTMAX = "_safe_softmax"
"""Its shortcut needs nothing from an earlier run, so the forward can take it too."""
BATCH_NORM = "native_batch_norm"
NAMES = frozenset({BATCH_NORM, SAFE_SOFTMAX})

_aten = torch.ops.aten
TAKING_OUT: dict[Any, Callable[..., Tensor]] = {
    kernel_of(op): getattr(torch, op.overloadpacket.__name__)
    for op in (
        *(_aten.add.Tensor, _aten.sub.Tensor, _aten.mul.Tensor, _aten.div.Tensor),
        *(_aten.pow.Tensor_Scalar, _aten.tanh.default, _aten.exp.default, _aten.neg.default),
    )
} | {kernel_of(_aten.relu.default): lambda _, out: out.relu_(), torch.softmax: torch.softmax}
"""These can write over an operand, which is in the cache. A chain of them takes half as long."""
LEAST_FOR_OUT = 32 << 10
"""In bytes. A smaller result is in the cache wherever it goes."""


def run(op: Any, name: str, args: tuple[Any, ...]) -> tuple[Any, Callable[..., Any]]:
    """The op's result, and what to replay in its place, with the same arguments."""
    x = args[0]
    is_dense = type(x) is Tensor and x.is_cpu and x.layout is torch.strided and not x.is_nested
    if not (is_dense and _applies(name, (TensorSpec.of(x), *args[1:]))):
        return op(*args), op
    if name == BATCH_NORM:
        result = normalized, mean, inverse_std = op(*args)
        return result, partial(_batch_norm, normalized.stride(), mean.clone(), inverse_std.clone())
    # The safe kernel is this one, and three more passes to put zeros in rows that are all masked.
    result = torch.softmax(*args)
    if not result.select(args[1], 0).sum().isnan():
        return result, torch.softmax
    del result
    return op(*args), op


def replayed_as(call: Call) -> tuple[Call, int]:
    """A call that costs what the CPU's replay does, and the bytes that the tape holds for it."""
    if call.name not in NAMES or not _applies(call.name, call.args):
        return call, 0
    if call.name == SAFE_SOFTMAX:
        return call._replace(name="softmax"), 0
    return call._replace(name="mul"), 4 * call.outputs[1].dense_bytes


def _applies(name: str, args: tuple[Any, ...]) -> bool:
    x = args[0]
    if name == SAFE_SOFTMAX:
        return len(args) == 2 and x.numel > 0 and len(x.shape) > 0 and x.is_contiguous
    return bool(args[5]) and args[1] is not None and _normalizes_alike(x)


def _normalizes_alike(x: TensorSpec) -> bool:
    rows_first = x.is_dense and list(x.stride) == sorted(x.stride, reverse=True)
    return x.dtype is torch.float32 and rows_first


def has_statistics(x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, *_: Any) -> bool:
    """Whether `from_statistics` repeats the call that saved these. In eval it saves no mean."""
    is_dense = type(x) is Tensor and x.is_cpu and x.layout is torch.strided
    return is_dense and mean.numel() > 0 and _normalizes_alike(TensorSpec.of(x))


def from_statistics(
    x: Tensor, weight: Tensor, bias: Tensor | None, mean: Tensor, inverse_std: Tensor
) -> Tensor:
    """With a variance of one, the kernel's scale is the weight that it is given."""
    scale, variance = inverse_std * weight, torch.ones_like(mean)
    return torch.native_batch_norm(x, scale, bias, mean, variance, False, 0.0, 0.0)[0]


def _batch_norm(
    stride: tuple[int, ...],
    mean: Tensor,
    inverse_std: Tensor,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *_: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    normalized = from_statistics(x, weight, bias, mean, inverse_std)
    return normalized.as_strided(x.shape, stride), mean.clone(), inverse_std.clone()
