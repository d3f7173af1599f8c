"""Watch every op of one call of a block. It keeps no tensor alive."""

import weakref
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from ...torch.autograd import next_sequence_number
from ...torch.ops import OpInfo
from ...torch.tensors import address_of, is_plain, tensors_in
from ..recorder import Recorder
from ..values import Tracked, Value, View, view_of


@dataclass(eq=False)
class Seen:
    """A storage that the block was given or has made."""

    given: tuple[int, View] | None = None
    """The position of its tensor among the arguments and the module's own."""
    is_read: bool = False
    """By an entry that needs it as it is."""


class Rehearsal:
    def __init__(self, recorder: Recorder, given: list[Tensor]) -> None:
        self.recorder = recorder
        self.obstacle: str | None = None
        self.draws = False
        self.storages: weakref.WeakKeyDictionary[UntypedStorage, Seen] = weakref.WeakKeyDictionary()
        for position, tensor in enumerate(given):
            self.storages.setdefault(tensor.untyped_storage(), Seen((position, view_of(tensor))))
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

    def on_op(self, info: OpInfo, args: Any, kwargs: Any, result: Any) -> None:
        if info.reads_values or info.is_foreign or info.refusal:
            self._rule_out(f"it runs {info.name}")
            return
        self.draws |= info.draws(args)
        for tensor in tensors_in((*args, *kwargs.values())):
            self._seen(tensor)
        if any(s.given or s.is_read for s in map(self._seen, info.written_tensors(args, kwargs))):
            self._rule_out(
                f"its {info.name} overwrites a tensor that is given, or read by the tape"
            )
        for tensor in filter(is_plain, tensors_in([result])):
            self.storages.setdefault(tensor.untyped_storage(), Seen())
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
