"""Ops that have been deferred, and the one decision of which op joins them.

A step's operands are results of other steps, or sources. A source is whatever the caller uses for
a real tensor: the analysis gives a trace's storage, and a running step the tensor.
"""

from __future__ import annotations

import functools
import itertools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cost_models.call import Call, TensorSpec

from ...devices.base import Device
from ...introspect.ops import OPS
from .forms import Access, Form, forms_of, whole_form
from .rules import is_pointwise

_ORDER = itertools.count()
# These read only the type and the device of their operand.
_SHAPE_ONLY = ("new_zeros",)


@dataclass(frozen=True)
class Site:
    """A place where work is done a few rows at a time: a loss, or one call of a module."""

    rows: int
    """In a slice."""
    is_exact: bool
    width: int = 0
    """Of a loss, the number of classes. What is narrower than that is computed at once."""
    tokens: int = 0
    """Of a module, the rows of its input. Nothing is computed until it returns."""
    whole: frozenset[str] = frozenset()
    """The ops that are expected to need all rows at once."""

    def is_wide(self, spec: TensorSpec) -> bool:
        return self.width in spec.shape[1:]

    def slices_for(self, form: Form) -> int:
        """0 if the op is none of this site's work."""
        if self.tokens:
            return 0 if form.rows % self.tokens else math.ceil(self.tokens / self.rows)
        own = (each.spec for each in (*form.accesses, *form.results) if each.dims)
        elements = max((spec.numel for spec in own if self.is_wide(spec)), default=0)
        return math.ceil(elements / self.width / self.rows)


@dataclass(frozen=True, eq=False)
class Move:
    """Its rows are those of its operand, in another order. Some may be left out, or be zeros."""

    rows: int
    results: tuple[Access]
    index: Callable[[torch.device], Tensor]
    """For each row, the operand's, or -1."""
    least_rows = aligned_rows = 1

    @property
    def returns(self) -> TensorSpec:
        return self.results[0].spec


class Operand(NamedTuple):
    origin: Any
    """A `Result`, a source, or None if only its type matters."""
    access: Access
    offset: int = 0


@dataclass(eq=False)
class Step:
    form: Form | Move
    operands: Sequence[Operand]
    rows: int
    """Into how many equal parts it can be cut, with all that it is made from."""
    slices: int
    op_index: int = -1
    """In a trace."""
    order: int = field(default_factory=_ORDER.__next__)
    moves: weakref.WeakValueDictionary[Hashable, Step] = field(
        default_factory=weakref.WeakValueDictionary
    )

    @property
    def results(self) -> list[Result]:
        return [Result(self, position) for position in range(len(self.form.results))]


class Result(NamedTuple):
    step: Step
    position: int

    @property
    def spec(self) -> TensorSpec:
        return self.step.form.results[self.position].spec

    @property
    def is_summed(self) -> bool:
        return not self.step.form.results[self.position].dims


class Situation(NamedTuple):
    site: Site
    device: Device
    is_backward: bool
    may_start: bool
    """Whether an op with only real operands may be deferred."""


Pending = Sequence[tuple[Result, int] | None]
"""For each operand that has not been computed, what it views and at which offset."""


def defer(
    call: Call, pending: Pending, situation: Situation, source_of: Callable[[int], Any]
) -> Step | None:
    """None if the op has to run whole. `source_of` makes the operand at a position real."""
    site, results = situation.site, [each[0] for each in pending if each]
    is_on_sums = results and all(result.is_summed for result in results) and is_pointwise(call)
    if is_on_sums and (step := _after_the_sums(call, pending, source_of)):
        return step
    if not site.is_exact and (step := _padded_with_rows(call, pending)):
        return step
    for form in forms_of(call, situation.device, site.is_exact):
        if (rows := _row_operands(form, pending, may_move=not site.is_exact)) is None:
            continue
        earlier = [operand.origin.step for operand in rows.values()]
        slices = max((step.slices for step in earlier), default=0)
        if not earlier and situation.may_start:
            is_a_sum = not form.results[0].dims
            slices = 0 if is_a_sum or OPS[call.op].written else site.slices_for(form)
        if slices and (not OPS[call.op].written or _overwrites_all(form, pending, rows)):
            is_read = call.name not in _SHAPE_ONLY
            operands = [
                rows.get(position) or Operand(source_of(position) if is_read else None, access)
                for position, access in enumerate(form.accesses)
            ]
            return Step(form, operands, math.gcd(form.rows, *(s.rows for s in earlier)), slices)
    return None


def waits(result: Result, situation: Situation) -> bool:
    """Whether it stays deferred. A weight's gradient waits, to be made with the others."""
    site = situation.site
    if situation.is_backward and not site.is_exact:
        return True
    return not result.is_summed and bool(site.tokens or site.is_wide(result.spec))


def _row_operands(form: Form, pending: Pending, may_move: bool) -> dict[int, Operand] | None:
    """Those that stay deferred, by position. None if this form would not find their rows."""
    found = {}
    for position, (access, own) in enumerate(zip(form.accesses, pending, strict=True)):
        if own and access.dims and not own[0].is_summed:
            result, offset = own
            stride = access.row_stride or 0
            if stride * form.rows == result.spec.numel and offset + access.row.span <= stride:
                found[position] = Operand(result, access, offset)
            elif may_move and (moved := _selected_rows(result, access, offset)):
                found[position] = moved
            else:
                return None
    return found


def _overwrites_all(form: Form, pending: Pending, rows: dict[int, Operand]) -> bool:
    if not (0 in rows and pending[0] and rows[0].origin == pending[0][0]):
        return False
    return form.accesses[0].spec.numel == pending[0][0].spec.numel


def _after_the_sums(call: Call, pending: Pending, source_of: Callable[[int], Any]) -> Step | None:
    if OPS[call.op].written or not (form := whole_form(call)):
        return None
    operands = [
        Operand(own[0], access, own[1]) if own else Operand(source_of(position), access)
        for position, (access, own) in enumerate(zip(form.accesses, pending, strict=True))
    ]
    earlier = [own[0].step for own in pending if own]
    rows, slices = math.gcd(*(step.rows for step in earlier)), max(s.slices for s in earlier)
    return Step(form, operands, rows, slices)


def _selected_rows(result: Result, access: Access, offset: int) -> Operand | None:
    """For a view such as `logits[:, :-1]`."""
    spec, dims, width = access.spec, access.dims, result.spec.numel // result.step.rows
    first, offset = divmod(offset, width)
    lead = spec.shape[: dims.stop]
    strides = [stride * (size > 1) for size, stride in zip(lead, spec.stride, strict=False)]
    if dims.start or any(s % width for s in strides) or offset + access.row.span > width:
        return None
    key = result.position, lead, tuple(stride // width for stride in strides), first
    if not (step := result.step.moves.get(key)):
        whole = replace(result.spec, shape=(math.prod(lead), width), stride=(width, 1))
        index = functools.partial(_viewed_index, result.step.rows, *key[1:])
        step = result.step.moves[key] = _moved(result, Access(whole, range(1)), index)
    packed = TensorSpec.contiguous((*lead, width), spec.dtype).stride[:-1]
    access = Access(replace(spec, stride=(*packed, *spec.stride[dims.stop :])), dims)
    return Operand(Result(step, 0), access, offset)


def _padded_with_rows(call: Call, pending: Pending) -> Step | None:
    """The gradient of such a view."""
    if call.name not in ("slice_backward", "select_backward") or not pending[0]:
        return None
    result, (spec, sizes, dim, *rest) = pending[0][0], call.args
    is_whole = spec.is_contiguous and spec.numel == result.spec.numel and not result.is_summed
    if not (is_whole and spec.shape and spec.numel == result.step.rows * spec.shape[-1]):
        return None
    if (dim := dim % len(sizes)) == len(sizes) - 1:
        return None
    whole = replace(TensorSpec.contiguous(sizes, spec.dtype), device=spec.device)
    index = functools.partial(_padded_index, call.op, spec.shape[:-1], (sizes[:-1], dim, *rest))
    return _moved(result, Access(whole, range(len(sizes) - 1)), index)


def _moved(result: Result, made: Access, index: Callable[[torch.device], Tensor]) -> Step:
    rows, own = math.prod(made.spec.shape[:-1]), result.step
    slices = math.ceil(own.slices * rows / own.rows)
    return Step(Move(rows, (made,), index), [Operand(result, Access(result.spec))], rows, slices)


def _viewed_index(
    rows: int, lead: tuple[int, ...], strides: tuple[int, ...], first: int, device: torch.device
) -> Tensor:
    return torch.arange(rows, device=device).as_strided(lead, strides, first).flatten()


def _padded_index(op: Any, lead: tuple[int, ...], args: Any, device: torch.device) -> Tensor:
    return op(torch.arange(1, 1 + math.prod(lead), device=device).view(lead), *args).flatten() - 1
