"""Rebuild a value from the tape, running only the ops that lead to it."""

from typing import Any

import torch
from torch import UntypedStorage

from ..ir.errors import PlannerError
from ..torch.autograd import backward_keeps_graph
from ..torch.modes import run_as_inside_a_mode, set_grad_enabled
from ..torch.tensors import map_items, tensors_in
from .values import Argument, Entry, Value


def rebuild(target: Value) -> UntypedStorage:
    if target.storage is None:
        run_as_inside_a_mode(_Replay(target).run)
    assert target.storage is not None
    return target.storage


class _Replay:
    def __init__(self, target: Value) -> None:
        self._target, self._graph_is_kept = target, backward_keeps_graph()
        self._uses: dict[Value, int] = {}
        self._on_the_way: dict[Value, UntypedStorage] = {}
        """Rebuilt on the way, and freed at their last use in this replay."""

    def run(self) -> None:
        if self._target.parked:
            self._place(self._target, self._target.parked.fetch())
        entries = self._entries_last_first()
        while entries:
            self._play(entries.pop())  # Letting go of an entry frees the inputs that only it held.

    def _entries_last_first(self) -> list[Entry]:
        found: set[Entry] = set()
        waiting = [self._target]
        while waiting:
            value = waiting.pop()
            entry = value.entry
            if entry and value.storage is None and entry not in found:
                found.add(entry)
                for read in entry.reads:
                    self._uses[read] = self._uses.get(read, 0) + 1
                waiting += entry.reads
        return sorted(found, key=lambda entry: -entry.order)

    def _play(self, entry: Entry) -> None:
        storages = {value: self._storage_of(value) for value in entry.reads}
        mine = {value for value in entry.reads if self._used_up(value)}
        for old, _ in entry.overwrites:
            if old not in mine:
                storages[old] = storages[old].clone()

        def tensor(argument: Argument) -> torch.Tensor:
            witness = argument.value.witness
            if witness is not None and argument.is_witness and not entry.overwrites:
                return witness
            return argument.over(storages[argument.value])

        args = map_items(Argument, tensor, entry.args)
        kwargs = entry.kwargs
        if kwargs:
            kwargs = dict(zip(kwargs, map_items(Argument, tensor, kwargs.values()), strict=True))
        results = tensors_in([_call(entry, args, kwargs)])
        if entry.sample is not None:
            target = self._target
            target.tape.spot_checks.compare(target.name, entry.sample, results[0].untyped_storage())
        for reference in entry.results:
            if value := reference():
                self._place(value, results[value.result].untyped_storage())
        for old, new in entry.overwrites:
            self._place(new() if new else None, storages[old])

    def _storage_of(self, value: Value) -> UntypedStorage:
        if value.storage is None and value not in self._on_the_way and value.parked:
            self._place(value, value.parked.fetch())
        if value.storage is None:
            return self._on_the_way[value]
        if value.writes_since:
            raise self._cannot(value, "has been modified by an inplace operation since the forward")
        if value.witness is not None and not value.storage.nbytes() and value.witness.numel():
            raise self._cannot(value, "has had its storage freed since the forward")
        if value.witness is not None and value.tape.before_reading:
            value.tape.before_reading(value.storage)
        return value.storage

    def _used_up(self, value: Value) -> bool:
        """Count one use. True if that was the last of a storage that this replay owns."""
        self._uses[value] -= 1
        if self._uses[value]:
            return False
        del self._uses[value]
        return self._on_the_way.pop(value, None) is not None

    def _place(self, value: Value | None, storage: UntypedStorage) -> None:
        if value is None or value.storage is not None:
            return
        if value.sample is not None:
            value.tape.spot_checks.compare(value.name, value.sample, storage)
        if value is self._target or (value.is_final and value.stage in (0, self._target.stage)):
            if not self._graph_is_kept:
                value.storage, value.entry, value.parked, value.sample = storage, None, None, None
                return
            if value.saves:  # The recipe stays too, and its last save lets go of the storage.
                value.storage = storage
                return
        if value in self._uses:
            self._on_the_way[value] = storage

    def _cannot(self, source: Value, what: str) -> PlannerError:
        return PlannerError(
            f"Cannot recompute {self._target.name}: {source.name} {what}. "
            "Make that change after backward, or pin this module to keep."
        )


def _call(entry: Entry, args: list[Any], kwargs: dict[str, Any]) -> Any:
    set_grad_enabled(entry.grad_enabled)
    return entry.draw.repeat(entry.op, args, kwargs) if entry.draw else entry.op(*args, **kwargs)
