"""Compute some deferred results, a slice of their rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cost_models.call import TensorSpec

from .forms import Access, Form
from .steps import Move, Operand, Result, Step

_MOST_SLICES = 1024

Slot = tuple[int, int]
"""An instruction's number and the position of one of its results."""
Rows = range | Tensor


class Instruction(NamedTuple):
    form: Form | Move
    operands: Sequence[Operand]
    """Each origin is a `Slot`, the number of a source, or None."""
    inner: Program | None
    """Of a move, what makes its operand."""
    frees: list[Slot]
    op_index: int

    @property
    def takes_out(self) -> bool:
        return isinstance(self.form, Form) and self.form.takes_out

    @property
    def runs_once(self) -> bool:
        return isinstance(self.form, Form) and not self.form.lead


@dataclass(frozen=True)
class Program:
    """It holds no tensor, so a tape can replay it."""

    instructions: list[Instruction]
    wanted: list[Slot]
    rows: int
    slices: int
    is_inner: bool = False
    """It makes a move's operand, so its rows are picked one by one."""

    def result(self, slot: Slot) -> Access:
        return self.instructions[slot[0]].form.results[slot[1]]

    @property
    def totals(self) -> list[Slot]:
        """The sums over rows that are needed."""
        read = (o.origin for each in self.instructions if each.runs_once for o in each.operands)
        slots = (slot for slot in (*self.wanted, *read) if isinstance(slot, tuple))
        own = (slot for slot in slots if not self.instructions[slot[0]].runs_once)
        return [slot for slot in dict.fromkeys(own) if not self.result(slot).dims]

    @property
    def bounds(self) -> list[int]:
        """Of its slices, which are about equal."""
        least = aligned = 1
        for form in (each.form for each in self.instructions if not each.runs_once):
            scale = form.rows // self.rows
            least = max(least, math.ceil(form.least_rows / scale))
            aligned = math.lcm(aligned, form.aligned_rows // math.gcd(form.aligned_rows, scale))
        count = max(1, min(self.slices, _MOST_SLICES, self.rows // (least + aligned - 1)))
        return [n * self.rows // count // aligned * aligned for n in range(count)] + [self.rows]

    def run(self, *sources: Tensor) -> list[Tensor]:
        device = next((s.device for s in sources if s.dim()), None) or self._device
        made = {s: _empty(self.result(s).spec, device) for s in self.wanted if self.result(s).dims}
        totals: dict[Slot, Tensor | None] = dict.fromkeys(self.totals)
        for start, stop in pairwise(self.bounds):
            _Slice(self, sources, range(start, stop), device).run(made, totals)
        while totals:
            slot, total = totals.popitem()
            assert total is not None
            made[slot] = total.to(self.result(slot).spec.dtype)
            del total
        for number, each in enumerate(self.instructions):
            if isinstance(each.form, Form) and each.runs_once:
                operands = (_whole(operand, made, sources, device) for operand in each.operands)
                made |= {(number, at): t for at, t in enumerate(each.form.run(operands, 0))}
        return [made[slot] for slot in self.wanted]

    @property
    def _device(self) -> torch.device:
        return torch.device(self.result(self.wanted[0]).spec.device)


def programs_for(results: Iterable[Result]) -> list[tuple[list[Result], Program, list[Any]]]:
    """Those with the same rows are made together. With each program come its sources."""
    groups: dict[int, list[Result]] = {}
    for result in results:
        groups.setdefault(result.step.rows, []).append(result)
    found = []
    for own in groups.values():
        sources: dict[Any, int] = {}
        found.append((own, _compiled(own, sources), list(sources)))
    return found


def _compiled(results: list[Result], sources: dict[Any, int]) -> Program:
    steps = list(dict.fromkeys(result.step for result in results))
    seen = set(steps)
    for step in steps:
        for origin, *_ in () if isinstance(step.form, Move) else step.operands:
            if isinstance(origin, Result) and origin.step not in seen:
                seen.add(origin.step)
                steps.append(origin.step)
    steps.sort(key=lambda step: step.order)
    numbers = {step: number for number, step in enumerate(steps)}

    def numbered(origin: Any) -> Slot | int | None:
        if isinstance(origin, Result):
            return numbers[origin.step], origin.position
        return None if origin is None else sources.setdefault(origin, len(sources))

    def instruction(step: Step) -> Instruction:
        if isinstance(step.form, Move):
            inner = _compiled([step.operands[0].origin], sources)
            return Instruction(step.form, (), replace(inner, is_inner=True), [], -1)
        operands = [each._replace(origin=numbered(each.origin)) for each in step.operands]
        return Instruction(step.form, operands, None, [], step.op_index)

    instructions, last_uses = list(map(instruction, steps)), dict[Slot, Instruction]()
    for number, each in enumerate(instructions):
        if not each.runs_once:
            made = ((number, position) for position in range(len(each.form.results)))
            read = (origin for origin, *_ in each.operands if isinstance(origin, tuple))
            last_uses |= dict.fromkeys((*made, *read), each)
    for slot, each in last_uses.items():
        each.frees.append(slot)
    wanted = [(numbers[result.step], result.position) for result in results]
    return Program(instructions, wanted, results[0].step.rows, max(r.step.slices for r in results))


def total_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


class _Slice:
    def __init__(
        self, program: Program, sources: Sequence[Tensor], rows: Rows, device: torch.device
    ) -> None:
        self._program, self._sources, self._rows, self._device = program, sources, rows, device
        self._live: dict[Slot, Tensor] = {}

    def run(self, outputs: dict[Slot, Tensor], totals: dict[Slot, Tensor | None]) -> None:
        """Write its part of each output, and add to each total."""
        live = self._live
        for number, each in enumerate(self._program.instructions):
            if each.runs_once:
                continue
            output, total = outputs.get((number, 0)), totals.get((number, 0))
            out = self._part_of(output, each) if output is not None and each.takes_out else None
            if total is None or not self._adds_in_place(each, total):
                self._execute(number, each, out)
                for at in range(len(each.form.results)):
                    if (slot := (number, at)) in outputs and out is None:
                        self._write(outputs[slot], live[slot])
                    elif slot in totals:
                        totals[slot] = self._added(totals[slot], live[slot], each)
            for slot in each.frees:
                live.pop(slot, None)

    def only_result(self) -> Tensor:
        (wanted,) = self._program.wanted
        for number, each in enumerate(self._program.instructions):
            self._execute(number, each)
            for slot in (slot for slot in each.frees if slot != wanted):
                del self._live[slot]
        return self._live[wanted]

    def _part_of(self, output: Tensor, instruction: Instruction) -> Tensor | None:
        rows, result = self._rows_of(instruction), instruction.form.results[0]
        if not isinstance(rows, range):
            return None
        return _view(output, result.sliced(len(rows)), rows.start * result.row.numel)

    def _execute(self, number: int, instruction: Instruction, out: Tensor | None = None) -> None:
        form, rows = instruction.form, self._rows_of(instruction)
        if isinstance(form, Move):
            assert instruction.inner
            self._live[number, 0] = self._moved(form, instruction.inner, rows)
            return
        operands = [self._operand(operand, rows) for operand in instruction.operands]
        if form.writes_in_place:
            operands[0] = operands[0].clone()
        made = form.run(operands, len(rows), out)
        for position, (tensor, result) in enumerate(zip(made, form.results, strict=True)):
            if result.dims and result.is_contiguous:
                tensor = tensor.contiguous()
            elif result.dims and tensor.stride() != (spec := result.sliced(len(rows))).stride:
                tensor = _empty(spec, self._device).copy_(tensor)
            self._live[number, position] = tensor

    def _rows_of(self, instruction: Instruction) -> Rows:
        rows, scale = self._rows, instruction.form.rows // self._program.rows
        if scale == 1:
            return rows
        if isinstance(rows, range):
            return range(scale * rows.start, scale * rows.stop)
        return (scale * rows[:, None] + torch.arange(scale, device=self._device)).flatten()

    def _moved(self, move: Move, inner: Program, rows: Rows) -> Tensor:
        index = move.index(self._device)
        index = index[rows.start : rows.stop] if isinstance(rows, range) else index[rows]
        made = _Slice(inner, self._sources, index.clamp(min=0), self._device).only_result()
        return _flat(made).view(len(index), -1).masked_fill_(index[:, None] < 0, 0)

    def _operand(self, operand: Operand, rows: Rows) -> Tensor:
        origin, access, offset = operand
        if not access.dims:
            return _whole(operand, self._live, self._sources, self._device)
        if isinstance(origin, tuple):
            return _view(self._live[origin], access.sliced(len(rows)), offset)
        source, stride = self._sources[origin], access.row_stride
        if isinstance(rows, range) and stride is not None:
            return _view(source, access.sliced(len(rows)), rows.start * stride)
        if isinstance(rows, range):
            rows = torch.arange(rows.start, rows.stop, device=self._device)
        lead = access.spec.shape[: access.dims.stop]
        index = tuple(rows // math.prod(lead[dim + 1 :]) % size for dim, size in enumerate(lead))
        return _view(source, access.spec, 0)[index].view(access.of_rows(len(rows), 0).shape)

    def _write(self, output: Tensor, part: Tensor) -> None:
        assert isinstance(self._rows, range)
        start = self._rows.start * output.numel() // self._program.rows
        output.as_strided((part.numel(),), (1,), start).copy_(_flat(part))

    def _adds_in_place(self, instruction: Instruction, total: Tensor) -> bool:
        """A product in the total's own type needs no pass over a partial result."""
        if not adds_in_place(instruction):
            return False
        rows = self._rows_of(instruction)
        total.addmm_(*(self._operand(operand, rows) for operand in instruction.operands))
        return True

    def _added(self, total: Tensor | None, part: Tensor, instruction: Instruction) -> Tensor:
        assert isinstance(instruction.form, Form)
        is_a_mean = instruction.form.call.name == "mean"
        share = len(self._rows) / self._program.rows if is_a_mean else 1
        if total is not None:
            return total.add_(part, alpha=share)
        total = part.to(total_dtype(part.dtype))
        return total.mul_(share) if is_a_mean else total


def adds_in_place(instruction: Instruction) -> bool:
    form, dtype = instruction.form, instruction.form.results[0].spec.dtype
    return isinstance(form, Form) and form.call.name == "mm" and dtype is total_dtype(dtype)


def _whole(
    operand: Operand, made: dict[Slot, Tensor], sources: Sequence[Tensor], device: torch.device
) -> Tensor:
    origin, spec, offset = operand.origin, operand.access.spec, operand.offset
    if origin is None:
        return torch.empty(0, dtype=spec.dtype, device=device)
    return _view(made[origin] if isinstance(origin, tuple) else sources[origin], spec, offset)


def _view(tensor: Tensor, spec: TensorSpec, offset: int) -> Tensor:
    return tensor.as_strided(spec.shape, spec.stride, tensor.storage_offset() + offset)


def _flat(dense: Tensor) -> Tensor:
    return dense.as_strided((dense.numel(),), (1,))


def _empty(spec: TensorSpec, device: torch.device) -> Tensor:
    return torch.empty_strided(spec.shape, spec.stride, dtype=spec.dtype, device=device)
