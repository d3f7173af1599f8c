"""Rebuild a value from the tape, running only the ops that lead to it."""

import operator
from collections.abc import Iterable
from functools import partial
from typing import Any

from torch import Tensor

from ..devices.cpu_shortcuts import LEAST_FOR_OUT, TAKING_OUT
from ..introspect.checksums import checksum_of_elements
from ..introspect.tensors import covers, tensors_in
from ..ir.errors import PlannerError
from ..torch_compat.autograd import backward_keeps_graph
from ..torch_compat.modes import run_as_inside_a_mode, set_grad_enabled
from ..torch_compat.tensors import version_of
from .values import Argument, Data, Entry, Value, View, mismatch, storage_of, viewed

_order = operator.attrgetter("order")


def rebuild(target: Value, view: View) -> Tensor:
    if target.data is None:
        run_as_inside_a_mode(_Replay(target, backward_keeps_graph()).run)
    assert target.data is not None
    return viewed(target.data, target.view, view)


class _Replay:
    __slots__ = ("_graph_is_kept", "_on_the_way", "_spare", "_target", "_uses")

    def __init__(self, target: Value, graph_is_kept: bool) -> None:
        self._target, self._graph_is_kept = target, graph_is_kept
        self._uses: dict[Value, int] = {}
        self._on_the_way: dict[Value, Data] = {}
        """Rebuilt on the way, and freed at their last use in this replay."""
        self._spare: set[Value] = set()
        """Rebuilt for one entry of this replay alone."""

    def run(self) -> None:
        if self._target.packed:
            self._place(self._target, self._target.packed.unpack())
            return
        entries = self._entries_last_first()
        while entries:
            self._play(entries.pop())  # Letting go of an entry frees the inputs that only it held.

    def _entries_last_first(self) -> list[Entry]:
        found: set[Entry] = set()
        uses, missing = self._uses, [self._target]
        for value in missing:
            entry = value.entry
            if entry and entry not in found:
                found.add(entry)
                for read in entry.reads:
                    if read.data is None:
                        uses[read] = uses.get(read, 0) + 1
                        missing.append(read)
        return sorted(found, key=_order, reverse=True)

    def _play(self, entry: Entry) -> None:
        reads, inputs = entry.reads, self._inputs_of(entry)
        args, kwargs = _bound(entry.args, reads, inputs), entry.kwargs
        if kwargs:
            kwargs = dict(zip(kwargs, _bound(kwargs.values(), reads, inputs), strict=True))
        set_grad_enabled(entry.grad_enabled)
        if entry.draw:
            made = entry.draw.repeat(entry.op, args, kwargs)
        elif self._spare and (out := self._spare_operand(entry, args)) is not None:
            made = TAKING_OUT[entry.op](*args, **kwargs, out=out)
        else:
            made = entry.op(*args, **kwargs) if kwargs else entry.op(*args)
        results = (made,) if type(made) is Tensor else tensors_in([made])
        if on_rebuilt := self._target.tape.on_rebuilt:
            on_rebuilt(results)
        if entry.checksum is not None:
            again, error = checksum_of_elements(results[0]), partial(mismatch, self._target.name)
            self._target.tape.comparisons.compare(entry.checksum, again, error)
        for reference in entry.results:
            if value := reference():
                self._place(value, results[value.result])
        for place, new in entry.overwrites:
            if new and (value := new()):
                self._place(value, inputs[place])

    def _spare_operand(self, entry: Entry, args: list[Any]) -> Tensor | None:
        """One that nothing will read again, and that is laid out as the entry's result."""
        spare = self._spare.intersection(entry.reads)
        self._spare -= spare
        result = entry.results[0]() if spare and entry.op in TAKING_OUT and entry.results else None
        if not (result and self._stays(result)):  # Otherwise the entry may be played again.
            return None
        for value in spare:
            place = entry.reads.index(value)
            pairs = zip(entry.args, args, strict=True)
            own = [pair for pair in pairs if type(pair[0]) is Argument and pair[0].read == place]
            if own and all(item.view == result.view for item, _ in own) and covers(own[0][1]):
                return own[0][1]
        return None

    def _stays(self, value: Value) -> bool:
        return value is self._target or (value.is_final and value.stage in (0, self._target.stage))

    def _inputs_of(self, entry: Entry) -> list[Data]:
        inputs: list[Data] = []
        for value in entry.reads:
            data, is_mine = value.data, False
            if data is None:
                data, is_mine = self._missing(value)
            elif value.borrowed is not None:
                _check_borrowed(value, self._target)
            if entry.overwrites and any(place == len(inputs) for place, _ in entry.overwrites):
                data = storage_of(data) if is_mine else storage_of(data).clone()
            inputs.append(data)
        return inputs

    def _missing(self, value: Value) -> tuple[Data, bool]:
        """Its data, and whether this is the last that anything needs of it."""
        if value.packed and value not in self._on_the_way:
            self._place(value, value.packed.unpack())
            if value.data is not None:
                return value.data, False
        self._uses[value] -= 1
        if self._uses[value]:
            return self._on_the_way[value], False
        del self._uses[value]
        return self._on_the_way.pop(value), True

    def _place(self, value: Value, data: Data) -> None:
        if value.data is not None:
            return
        if self._stays(value):
            if not self._graph_is_kept:
                if self._uses.pop(value, 0) and value.readers == 1 and _is_spare(value, data):
                    self._spare.add(value)
                value.data, value.entry, value.packed = data, None, None
                return
            if value.saves:  # The recipe stays too, and its last save lets go of the data.
                value.data = data
                return
        if value in self._uses:
            self._on_the_way[value] = data


def _is_spare(value: Value, data: Data) -> bool:
    """Whether its one reader may write over it, and would gain by that."""
    if value.saves or value.tape.tracked or not value.tape.is_on_host:
        return False
    if isinstance(data, Tensor):  # It has no view if a custom op made it, which may still hold it.
        return value.view is not None and data.nbytes >= LEAST_FOR_OUT
    return data.nbytes() >= LEAST_FOR_OUT


def _check_borrowed(value: Value, target: Value) -> None:
    alias: Any = value.data
    storage: Any = value.borrowed
    if version_of(alias) != value.version:
        raise _cannot(target, value, "has been modified by an inplace operation since the forward")
    if not storage.nbytes() and alias.numel():
        raise _cannot(target, value, "has had its storage freed since the forward")
    for before_reading in value.tape.before_reading:
        before_reading(storage)


def _cannot(target: Value, source: Value, what: str) -> PlannerError:
    return PlannerError(
        f"Cannot recompute {target.name}: {source.name} {what}. "
        "Make that change after backward, or pin this module to keep."
    )


def _bound(items: Iterable[Any], reads: list[Value], inputs: list[Data]) -> list[Any]:
    args = list(items)
    for position, item in enumerate(args):
        if type(item) is Argument:
            args[position] = viewed(inputs[item.read], reads[item.read].view, item.view)
        elif type(item) is list:
            args[position] = _bound(item, reads, inputs)
    return args
