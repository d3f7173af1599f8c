"""Which ops treat their rows apart. The analysis of a trace and a running step both ask here.

An op's rows are the first few dimensions of its result. A rule gives each way to split the op, with
the finest first. It only reads shapes, so it says nothing about bits: `forms.py` does that.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import torch

from cost_models.call import Call, TensorSpec

from ...introspect.ops import OPS
from ...torch_compat.ops import schema_of

Kernel = Literal["pointwise", "exact", "softmax", "sum", "outer sum", "rounds"]
"""What decides whether a row gets the same bits in a slice. `exact` always does, `rounds` never."""


class Split(NamedTuple):
    lead: tuple[int, ...]
    """The sizes of the dimensions that run over the rows."""
    firsts: Sequence[int | None]
    """For each operand, the first of those in it. None if all rows share it. Below 0, the operand
    is broadcast from fewer dimensions."""
    kernel: Kernel
    sums_from: int | None = None
    """The results from this position on are sums over the rows."""
    sizes_at: int | None = None
    """The argument that gives the result's shape."""


Arguments = Mapping[str, Any]
Rule = Callable[[Call, Arguments], Iterator[Split]]


def _leads(shape: Sequence[int], most: int) -> list[tuple[int, ...]]:
    return [tuple(shape[:count]) for count in range(most, 0, -1)]


def _pointwise(call: Call, arguments: Arguments) -> Iterator[Split]:
    shapes = [spec.shape for spec in call.inputs]
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + shape for shape in shapes]
    for lead in _leads([max(sizes) for sizes in zip(*padded, strict=True)], rank - (rank > 1)):
        firsts = [
            len(shape) - rank if max(whole[: len(lead)]) > 1 else None
            for shape, whole in zip(shapes, padded, strict=True)
        ]
        yield Split(lead, firsts, "pointwise")


def _dims(call: Call, arguments: Arguments) -> list[int]:
    rank, dims = len(call.inputs[0].shape), arguments.get("dim")
    dims = (dims,) if isinstance(dims, int) else dims or range(rank)
    return sorted(dim % max(1, rank) for dim in dims)


def _along(kernel: Kernel) -> Rule:
    def rule(call: Call, arguments: Arguments) -> Iterator[Split]:
        specs = call.inputs
        for lead in _leads(specs[0].shape, min(_dims(call, arguments), default=0)):
            if all(spec.shape[: len(lead)] == lead for spec in specs):
                yield Split(lead, [0] * len(specs), kernel)

    return rule


def _sum(call: Call, arguments: Arguments) -> Iterator[Split]:
    shape, dims = call.inputs[0].shape, _dims(call, arguments)
    if dims and dims[0]:
        is_inner = dims == list(range(dims[0], len(shape))) and call.inputs[0].stride[-1] == 1
        yield from _along("sum" if is_inner else "outer sum")(call, arguments)
    elif call.name != "logsumexp" and call.inputs[0].dtype.is_floating_point:
        leading = sum(dim == position for position, dim in enumerate(dims))
        for lead in _leads(shape, min(leading, max(1, len(shape) - 1))):
            yield Split(lead, [0], "rounds", sums_from=0)


def _filled(call: Call, arguments: Arguments) -> Iterator[Split]:
    for lead in _leads(arguments["size"], len(arguments["size"]) - 1):
        yield Split(lead, [None], "exact", sizes_at=1)


def _padded(call: Call, arguments: Arguments) -> Iterator[Split]:
    sizes = arguments["input_sizes"]
    for lead in _leads(sizes, arguments["dim"] % len(sizes)):
        yield Split(lead, [0], "exact", sizes_at=1)


def _named(
    call: Call, arguments: Arguments, with_rows: set[str], lead: tuple[int, ...], kernel: Kernel
) -> Split:
    given = (name for name, value in arguments.items() if isinstance(value, TensorSpec))
    return Split(lead, [0 if name in with_rows else None for name in given], kernel)


def _likelihood(call: Call, arguments: Arguments) -> Iterator[Split]:
    """A reduced forward has no rule, but `likelihood.py` makes it from an unreduced one."""
    is_reduced, shape = bool(arguments["reduction"]), arguments["self"].shape
    if len(shape) > 1 and not (is_reduced and "forward" in call.name):
        with_rows = {"self", "target"} | (set() if is_reduced else {"grad_output"})
        yield _named(call, arguments, with_rows, shape[:1], "exact")


def _product(call: Call, arguments: Arguments) -> Iterator[Split]:
    *bias, left, _ = call.inputs
    if all(len(spec.shape) == 1 for spec in bias):
        yield Split(left.shape[:1], [*[None] * len(bias), 0, None], "rounds")
    if not bias:  # A weight's gradient.
        yield Split(left.shape[1:], [1, 0], "rounds", sums_from=0)


def _quantized_product(call: Call, arguments: Arguments) -> Iterator[Split]:
    shape = call.inputs[0].shape
    for lead in _leads(shape, len(shape) - 1):
        yield Split(lead, [0, *[None] * (len(call.inputs) - 1)], "rounds")


def _norm(call: Call, arguments: Arguments) -> Iterator[Split]:
    shape, with_rows = arguments["input"].shape, {"grad_out", "input", "mean", "rstd"}
    sums_from = int(arguments["output_mask"][0]) if "output_mask" in arguments else None
    for lead in _leads(shape, len(shape) - len(arguments["normalized_shape"])):
        yield _named(call, arguments, with_rows, lead, "rounds")._replace(sums_from=sums_from)


_RULES: dict[str, Rule] = {
    name: rule
    for rule, names in (
        # torch tags most pointwise ops, but not these.
        (_pointwise, "_to_copy zeros_like ones_like full_like masked_fill_ hardswish"),
        (_pointwise, "softplus_backward leaky_relu_backward elu_backward mish_backward"),
        (_pointwise, "hardtanh_backward hardswish_backward"),
        (_along("exact"), "gather scatter scatter_add amax amin argmax argmin max min cat"),
        (_along("softmax"), "_softmax _softmax_backward_data"),
        (_along("softmax"), "_log_softmax _log_softmax_backward_data"),
        (_along("rounds"), "topk var linalg_vector_norm"),
        (_sum, "sum mean logsumexp"),
        (_filled, "new_zeros"),
        (_padded, "slice_backward select_backward"),
        (_likelihood, "nll_loss_forward nll_loss_backward nll_loss2d_forward nll_loss2d_backward"),
        (_product, "mm addmm"),
        (_quantized_product, "gemm_4bit"),
        (_norm, "native_layer_norm native_layer_norm_backward"),
        (_norm, "_fused_rms_norm _fused_rms_norm_backward"),
    )
    for name in names.split()
}
_NAMESPACES = {"gemm_4bit": "bitsandbytes"}


def arguments_of(call: Call) -> dict[str, Any]:
    """By name, in the order of `call.inputs`, and then those that were left out."""
    formal = schema_of(call.op).arguments
    given = dict(zip((each.name for each in formal), call.args, strict=False)) | dict(call.kwargs)
    return given | {each.name: each.default_value for each in formal if each.name not in given}


def is_pointwise(call: Call) -> bool:
    return _rule_of(call) is _pointwise


def splits_of(call: Call) -> Iterator[Split]:
    rule, specs = _rule_of(call), call.inputs
    if rule and specs and all(spec.numel and not spec.dtype.is_complex for spec in specs):
        yield from rule(call, arguments_of(call))


def _rule_of(call: Call) -> Rule | None:
    info, options = OPS[call.op], dict(call.kwargs)
    if getattr(call.op, "namespace", "") != _NAMESPACES.get(call.name, "aten"):
        return None
    if info.refusal or info.is_random or any(position for position, _ in info.written):
        return None
    device = options.get("device")
    if options.get("pin_memory") or (device and any(device.type != s.device for s in call.inputs)):
        return None
    return _pointwise if torch.Tag.pointwise in call.op.tags else _RULES.get(call.name)
