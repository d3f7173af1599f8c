"""An op's schema and kernel, and the aten ops whose names are private."""

from collections.abc import Callable
from typing import Any

from . import Private, needs

_OpOverload = Private("torch._ops").OpOverload
_ATEN = Private("torch:ops.aten")


def schema_of(op: Any) -> Any:
    """None for a higher-order op."""
    return op._schema if isinstance(op, _OpOverload) else None


def kernel_of(op: Any) -> Callable[..., Any]:
    """Calls the op without its Python wrapper."""
    return op._op if isinstance(op, _OpOverload) else op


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
