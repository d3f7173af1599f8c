"""FLOPs of one op: torch's formulas where it has them, and one per element elsewhere."""

from typing import Any

import torch
from torch.utils.flop_counter import flop_registry, sdpa_backward_flop_count, sdpa_flop_count

from .call import Call, TensorSpec
from .op_facts import ALLOCATIONS, LOOKUPS, MATMULS, stem

MATRIX_FAMILIES = ("matmul", "attention", "convolution")


def family(call: Call) -> str:
    """The name under which a hardware file gives this op's rate."""
    return family_of(call.name)


def family_of(name: str) -> str:
    if name in MATMULS or is_foreign_matmul(name):
        return "matmul"
    suffix = "_backward" if "backward" in name else ""
    if "attention" in name or "attn" in name:
        return "attention" + suffix
    if "convolution" in name:
        return "convolution" + suffix
    return stem(name)


def is_foreign_matmul(name: str) -> bool:
    """Other libraries' ops are known by their names alone."""
    return any(word in name for word in ("gemm", "gemv", "_matmul"))


def flops(call: Call) -> int:
    if call.name in ALLOCATIONS:
        return 0
    if "scaled_dot_product" in call.name:
        return _attention(call)
    if call.name.startswith("mkldnn_rnn_layer"):
        sequence, from_input, from_hidden = call.inputs[:3]
        steps = sequence.numel // sequence.shape[-1]
        return (
            (4 if "backward" in call.name else 2) * steps * (from_input.numel + from_hidden.numel)
        )
    if call.name == "_grouped_mm":
        left, right = call.inputs[:2]
        return 2 * left.numel * right.shape[-1]
    formula = flop_registry.get(getattr(call.op, "overloadpacket", None))
    if formula and "attention" not in call.name:
        outputs = _shapes(call.outputs)
        single = call.name != "convolution_backward"
        if not single:
            produced = iter(outputs)
            outputs = [next(produced) if wanted else None for wanted in call.args[-1]]
        keywords = {key: _shapes(value) for key, value in call.kwargs}
        is_product = call.name in ("mm", "addmm", "bmm", "baddbmm")
        # A product may be given the dtype of its result, which torch's formulas do not expect.
        args = tuple(a for a in call.args if not (is_product and isinstance(a, torch.dtype)))
        return formula(*_shapes(args), **keywords, out_val=outputs[0] if single else outputs)
    inputs = call.inputs
    if is_foreign_matmul(call.name) and inputs and call.outputs and call.outputs[0].shape:
        return 2 * inputs[0].numel * call.outputs[0].shape[-1]
    if "attn" in call.name and len(inputs) > 2 and len(inputs[1].shape) == 4:
        return (10 if "backward" in call.name else 4) * inputs[0].numel * inputs[1].shape[1]
    largest = max((spec.numel for spec in (*call.inputs, *call.outputs)), default=0)
    if call.name in LOOKUPS:
        return call.outputs[0].numel
    return 2 * largest if call.name in MATMULS else largest


def _attention(call: Call) -> int:
    """torch counts the CPU's fused kernel as zero, and its helpers want ungrouped heads."""
    backward = "backward" in call.name
    query, key, value = (spec.shape for spec in call.inputs[backward : backward + 3])
    key, value = ((*query[:2], *shape[2:]) for shape in (key, value))
    if backward:
        return sdpa_backward_flop_count(call.inputs[0].shape, query, key, value)
    return sdpa_flop_count(query, key, value)


def _shapes(value: Any) -> Any:
    if isinstance(value, TensorSpec):
        return torch.Size(value.shape)
    return [_shapes(item) for item in value] if isinstance(value, tuple) else value
