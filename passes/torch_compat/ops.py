"""An op's schema and kernel, and the aten ops whose names are private."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import Private, needs

_OpOverload = Private("torch._ops").OpOverload
_ATEN = Private("torch:ops.aten")


def schema_of(op: Any) -> Any:
    """None for a higher-order op."""
    return op._schema if isinstance(op, _OpOverload) else None


_aten = torch.ops.aten
BINDINGS: dict[Any, Callable[..., Any]] = {
    _aten.add.Tensor: torch.add,
    _aten.addmm.default: torch.addmm,
    _aten.bmm.default: torch.bmm,
    _aten.cat.default: torch.cat,
    _aten.clone.default: torch.clone,
    _aten.expand.default: Tensor.expand,
    _aten.gelu.default: torch.nn.functional.gelu,
    _aten.mm.default: torch.mm,
    _aten.mul.Tensor: torch.mul,
    _aten.neg.default: torch.neg,
    _aten.permute.default: Tensor.permute,
    _aten.relu.default: torch.relu,
    _aten.silu.default: Private("torch._C._nn").silu,
    _aten.t.default: Tensor.t,
    _aten.transpose.int: Tensor.transpose,
    _aten.unsqueeze.default: Tensor.unsqueeze,
    _aten.view.default: Tensor.view,
}
"""Each takes its op's own arguments and calls just that op, in less time than `torch.ops` does."""


def kernel_of(op: Any) -> Callable[..., Any]:
    """Calls the op without its Python wrapper."""
    return BINDINGS.get(op, op._op) if isinstance(op, _OpOverload) else op


@needs("Planning a custom op")
def declares_effects(op: Any) -> bool:
    from torch._higher_order_ops.effects import has_effects

    return has_effects(op)


@needs("Planning a custom op")
def python_kernel_of(op: Any) -> Any:
    """The function that `torch.library.custom_op` was given, if any."""
    from torch._library.custom_ops import OPDEFS

    return (defined := OPDEFS.get(op._schema.name)) and defined._init_fn


flash_attention = _ATEN._scaled_dot_product_flash_attention
efficient_attention = _ATEN._scaled_dot_product_efficient_attention
cudnn_attention = _ATEN._scaled_dot_product_cudnn_attention
math_attention = _ATEN._scaled_dot_product_attention_math
