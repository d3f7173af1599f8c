"""Watch every op of one call of a block. It keeps no tensor alive."""

from __future__ import annotations

import weakref
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage

from ...torch.autograd import next_sequence_number
from ...torch.ops import OpInfo
from ...torch.tensors import address_of, is_plain, map_items, tensors_in
from ..recorder import Recorder
from ..values import Argument, Tracked, Value, View, view_of


@dataclass(eq=False)
class Seen:
    """A storage that the block was given or has made."""

    given: tuple[int, View] | None = None
    """The position of its tensor among the arguments and the module's own."""
    is_borrowed: bool = False
    """It has a gradient and is not dropped, so the tape neither tracks nor copies it."""
    is_read: bool = False
    """By an entry that needs it as it is."""
    maker: Maker | None = None
    """If one cheap op made all that it holds."""
    writes: int = 0


class Maker(NamedTuple):
    op: Any
    args: list[Any]
    kwargs: dict[str, Any]
    reads: list[tuple[Seen, int]]
    """Each with the writes that it had had."""
    view: View
    nbytes: int


class Rehearsal:
    def __init__(self, recorder: Recorder, given: list[Tensor]) -> None:
        self.recorder = recorder
        self.obstacle: str | None = None
        self.draws = False
        self.storages: weakref.WeakKeyDictionary[UntypedStorage, Seen] = weakref.WeakKeyDictionary()
        for position, tensor in enumerate(given):
            is_kept = address_of(tensor.untyped_storage()) not in recorder.tape.tracked
            seen = Seen((position, view_of(tensor)), is_kept and tensor.requires_grad)
            self.storages.setdefault(tensor.untyped_storage(), seen)
        self.sources: weakref.WeakKeyDictionary[Value, Seen] = weakref.WeakKeyDictionary()
        """The values that the block's entries read, and that it has not tracked itself."""
        self.first_entry, self.first_node = recorder.tape.length, next_sequence_number()
        self.calls_before = dict(recorder.scopes.calls)
        self.dropped_before = weakref.WeakSet(recorder.hooks.last_saves())

    def run(self, call: Any, args: Any, kwargs: Any) -> Any:
        tape = self.recorder.tape
        earlier_refusal, tape.refusal, tape.on_read = tape.refusal, None, self._on_read
        try:
            with self.recorder.reporting_to(self):
                return call(*args, **kwargs)
        finally:
            self.obstacle = self.obstacle or tape.refusal
            tape.refusal, tape.on_read = tape.refusal or earlier_refusal, None

    def on_pause(self) -> None:
        self._rule_out("it makes a call that must not be recorded")

    def on_op(self, op: Any, info: OpInfo, args: Any, kwargs: Any, result: Any) -> None:
        if info.reads_values or info.is_foreign or info.refusal:
            self._rule_out(f"it runs {info.name}")
            return
        self.draws |= info.draws(args)
        reads: list[tuple[Seen, int]] = []

        def noted(tensor: Tensor) -> Argument | None:
            reads.append((seen := self._seen(tensor), seen.writes))
            return None if self.obstacle else Argument(len(reads) - 1, view_of(tensor))

        values = map_items(Tensor, noted, kwargs.values())
        call = op, map_items(Tensor, noted, args), dict(zip(kwargs, values, strict=True))
        for seen in map(self._seen, info.written_tensors(args, kwargs)):
            seen.maker, seen.writes = None, seen.writes + 1
            if seen.given or seen.is_read:
                self._rule_out(f"its {info.name} overwrites a tensor that is given, or on the tape")
        is_cheap = not (info.is_heavy or info.is_random or info.only_allocates or info.written)
        for tensor in filter(is_plain, tensors_in([result])):
            storage = tensor.untyped_storage()
            maker = Maker(*call, reads, view_of(tensor), storage.nbytes())
            self.storages.setdefault(
                storage, Seen(maker=maker if is_cheap and tensor is result else None)
            )
        is_cast = info.name == "_to_copy" and _may_be_cached(args[0], result)
        if is_cast and address_of(result.untyped_storage()) in self.recorder.tape.tracked:
            self._rule_out("the plan drops a weight's cast, which autocast may have cached")

    def _on_read(self, value: Value, tensor: Tensor, node: Tracked | None) -> None:
        seen = self._seen(tensor)
        if node is None or seen.given:
            self.sources[value], seen.is_read = seen, True

    def _seen(self, tensor: Tensor) -> Seen:
        seen = self.storages.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if seen is None:
            self._rule_out("it uses a tensor that is neither given to it nor made by its ops")
        return seen or Seen()

    def _rule_out(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle


def _may_be_cached(source: Tensor, cast: Tensor) -> bool:
    is_weight = source.requires_grad and source.is_leaf and source.dtype is torch.float32
    return is_weight and cast.dtype in (torch.float16, torch.bfloat16)
