"""How to run one op on some of its rows, and whether they then get the bits of the whole."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from cost_models.call import Call, TensorSpec

from ...devices.base import Device
from ...introspect.ops import OPS
from ...introspect.tensors import map_items, tensors_in
from ...torch_compat.autocast import without_autocast
from ...torch_compat.modes import modes_set_aside
from ...torch_compat.tensors import new_fake_mode
from .rules import Split, splits_of
from .trials import agrees_in_slices, agrees_in_vectors

# Several threads would share the sum of a single row, in another order.
_LEAST_ROWS = 2
_STRUCTURED = {"aten::_log_softmax_backward_data", "aten::mm", "aten::addmm"}


@dataclass(frozen=True)
class Access:
    """How an op reads an operand. Each slice asks again, so its answers are cached."""

    spec: TensorSpec
    dims: range = range(0)
    """Those that run over the rows. There are none if all rows share it."""
    _sliced: dict[int, TensorSpec] = field(default_factory=dict, init=False, compare=False)

    @cached_property
    def is_contiguous(self) -> bool:
        return self.spec.is_contiguous

    @cached_property
    def row_stride(self) -> int | None:
        """None unless the rows are evenly spaced."""
        steps = [(self.spec.shape[d], self.spec.stride[d]) for d in self.dims]
        steps = [step for step in steps if step[0] > 1] or steps[-1:]
        is_even = all(outer == size * inner for (_, outer), (size, inner) in pairwise(steps))
        return steps[-1][1] if is_even else None

    @cached_property
    def row(self) -> TensorSpec:
        return self.of_rows(1, 0)

    def of_rows(self, count: int, row_stride: int) -> TensorSpec:
        """With its rank kept, so that an op's other arguments stay right."""
        spec, first, end = self.spec, self.dims.start, self.dims.stop
        shape = *spec.shape[:first], *[1] * (end - first - 1), count, *spec.shape[end:]
        stride = *spec.stride[:first], *[row_stride] * (end - first), *spec.stride[end:]
        return TensorSpec(shape, stride, spec.dtype, spec.device)

    def sliced(self, count: int) -> TensorSpec:
        if not self.dims:
            return self.spec
        if count not in self._sliced:
            stride = self.row.numel if self.row_stride is None else self.row_stride
            self._sliced[count] = self.of_rows(count, stride)
        return self._sliced[count]


@dataclass(frozen=True, eq=False)
class Form:
    call: Call
    lead: tuple[int, ...]
    """Empty for an op on sums over the rows, which runs once they are complete."""
    accesses: tuple[Access, ...]
    results: tuple[Access, ...]
    """Each is dense. One without `dims` is a sum over the rows."""
    returns: Any
    """What the op returns, with a `TensorSpec` for each tensor."""
    sizes_at: int | None = None
    least_rows: int = _LEAST_ROWS
    aligned_rows: int = 1

    @cached_property
    def rows(self) -> int:
        return math.prod(self.lead)

    def on_rows(self, count: int) -> Call:
        specs = [access.sliced(count) for access in self.accesses]
        return _with_operands(self.call, specs, self.sizes_at, len(self.lead), count)

    def divided(self, parts: int) -> Call:
        count = max(_LEAST_ROWS, self.rows // parts)
        outputs = tuple(result.sliced(count) for result in self.results)
        return self.on_rows(count)._replace(outputs=outputs)

    @cached_property
    def takes_out(self) -> bool:
        """Whether its own kernel can write to a given tensor."""
        is_usual = self.call.op.name() in _STRUCTURED and self.results[0].is_contiguous
        return is_usual and bool(self.results[0].dims)

    @cached_property
    def writes_in_place(self) -> bool:
        return bool(OPS[self.call.op].written)

    def run(
        self, operands: Iterable[Tensor], count: int, out: Tensor | None = None
    ) -> list[Tensor]:
        call = _with_operands(self.call, operands, self.sizes_at, len(self.lead), count)
        if out is not None:
            return [call.op.overloadpacket.out(*call.args, **dict(call.kwargs), out=out)]
        return tensors_in([call.op(*call.args, **dict(call.kwargs))])


def filled_in(values: Any, items: Iterable[Any]) -> Any:
    """With the next of `items` in the place of each `TensorSpec`."""
    if isinstance(values, TensorSpec):
        return next(iter(items))
    if not isinstance(values, (list, tuple)):
        return values
    remaining, filled = iter(items), list(values)
    for at, value in enumerate(values):
        if type(value) is TensorSpec:
            filled[at] = next(remaining)
        elif isinstance(value, (list, tuple)) and value:
            filled[at] = filled_in(value, remaining)
    return tuple(filled)


def _with_operands(
    call: Call, operands: Iterable[Any], sizes_at: int | None, dims: int, count: int
) -> Call:
    args, kwargs = filled_in((call.args, call.kwargs), operands)
    if sizes_at is not None:
        sizes = *[1] * (dims - 1), count, *args[sizes_at][dims:]
        args = *args[:sizes_at], sizes, *args[sizes_at + 1 :]
    return Call(call.op, call.name, args, kwargs, ())


def forms_of(call: Call, device: Device, is_exact: bool) -> Sequence[Form]:
    """With the finest first."""
    call = call._replace(outputs=())
    return _forms_of(call, _scalars(call), device, is_exact, torch.get_num_threads())


def _scalars(call: Call) -> str:
    """For a cache's key, where 1 would equal 1.0, and 0.0 would equal -0.0."""
    given = *call.args, *(value for _, value in call.kwargs)
    return repr([value for value in given if isinstance(value, (int, float))])


@functools.lru_cache(maxsize=4096)
def _forms_of(call: Call, scalars: str, device: Device, is_exact: bool, threads: int) -> list[Form]:
    splits = (split for split in splits_of(call) if math.prod(split.lead) >= _LEAST_ROWS)
    forms = ((split, _form_of(call, split)) for split in splits)
    checked = (_if_exact(f, split, device) if f and is_exact else f for split, f in forms)
    return [form for form in checked if form]


def whole_form(call: Call) -> Form | None:
    if (returns := _returned_by(call._replace(outputs=()), _scalars(call))) is None:
        return None
    results = tuple(map(Access, _specs_in(returns)))
    return Form(call, (), tuple(map(Access, call.inputs)), results, returns)


def _form_of(call: Call, split: Split) -> Form | None:
    lead, dims = split.lead, len(split.lead)
    pairs = zip(call.inputs, split.firsts, strict=True)
    accesses = tuple(Access(s) if first is None else _access(s, lead, first) for s, first in pairs)
    if not all(map(_is_row_major, accesses)):
        return None
    form = Form(call, lead, accesses, (), None, split.sizes_at)
    if (returns := _returned_by(form.on_rows(_LEAST_ROWS), _scalars(call))) is None:
        return None
    results = []
    for position, spec in enumerate(_specs_in(returns)):
        if not spec.shape or (split.sums_from is not None and position >= split.sums_from):
            results.append(Access(spec))
            continue
        width = spec.numel // _LEAST_ROWS
        if not (spec.is_dense and width and (spec.is_contiguous or spec.stride[dims - 1] == width)):
            return None
        plain = TensorSpec.contiguous(shape := (*lead, *spec.shape[dims:]), spec.dtype).stride
        stride = plain if spec.is_contiguous else (*plain[:dims], *spec.stride[dims:])
        results.append(Access(replace(spec, shape=shape, stride=stride), range(dims)))
    return replace(form, results=tuple(results), returns=returns)


def _access(spec: TensorSpec, lead: tuple[int, ...], first: int) -> Access:
    if first > 0:
        return Access(spec, range(first, first + len(lead)))
    shape, stride = (1,) * -first + spec.shape, (0,) * -first + spec.stride
    own = [step * (size == whole) for size, step, whole in zip(shape, stride, lead, strict=False)]
    shape, stride = (*lead, *shape[len(lead) :]), (*own, *stride[len(lead) :])
    return Access(replace(spec, shape=shape, stride=stride), range(len(lead)))


def _is_row_major(access: Access) -> bool:
    """Otherwise the whole op's result would not have its rows one after another."""
    if not access.dims:
        return True
    spec = access.spec
    steps = [spec.stride[d] for d in access.dims if spec.shape[d] > 1 and spec.stride[d]]
    is_ordered = steps == sorted(steps, reverse=True) and all(s >= access.row.span for s in steps)
    return is_ordered and (access.row_stride is not None or access.row.is_contiguous)


def _specs_in(returns: Any) -> list[TensorSpec]:
    return Call(None, "", (returns,), (), ()).inputs


_fake_mode = functools.cache(new_fake_mode)


@functools.lru_cache(maxsize=4096)
def _returned_by(call: Call, scalars: str) -> Any:
    """None if the op rejects the call, which it will then say itself."""
    with modes_set_aside(), without_autocast(), torch.inference_mode(False), _fake_mode():
        try:
            operands = (
                torch.empty_strided(s.shape, s.stride, dtype=s.dtype, device=s.device)
                for s in call.inputs
            )
            args, kwargs = filled_in((call.args, call.kwargs), operands)
            result = call.op(*args, **dict(kwargs))
        except (RuntimeError, IndexError, ValueError):
            return None
        (returns,) = map_items(Tensor, TensorSpec.of, [result])
    return tuple(returns) if isinstance(returns, list) else returns


def _if_exact(form: Form, split: Split, device: Device) -> Form | None:
    if split.kernel == "rounds":
        return None
    if split.kernel == "pointwise":
        call = form.on_rows(_LEAST_ROWS)
        agrees = not device.kind.is_host or agrees_in_vectors(call, _scalars(call))
        return form if agrees else None
    if split.kernel == "exact":
        return form
    first = form.accesses[0]
    form = replace(form, aligned_rows=device.aligned_rows(first.row.numel))
    if split.kernel == "softmax":
        is_at_hand = not device.kind.is_host and first.spec.device == device.kind.name
        return None if is_at_hand and not agrees_in_slices(form, device) else form
    # Rows that are not evenly spaced are copied, which changes their addresses.
    is_moved = first.row_stride is None and form.call.name != "logsumexp"
    least = device.least_rows_of_a_sum(split.kernel == "sum", is_moved and form.aligned_rows > 1)
    return None if least is None else replace(form, least_rows=max(_LEAST_ROWS, least))
