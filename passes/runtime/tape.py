"""The record of one forward: how to get each dropped storage's content back."""

from __future__ import annotations

import operator
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from ..devices import cpu_shortcuts
from ..devices.base import Device
from ..introspect.checksums import Comparisons, checksum, checksum_of_elements, host_checksum
from ..introspect.ops import OpInfo
from ..introspect.tensors import all_storages, covers, is_copied, is_plain, storages_of, tensors_in
from ..ir.actions import Choice, Packer, SavedTensorAction
from ..ir.errors import PlannerError
from ..ir.names import split_name
from ..sandbox import without_effects
from ..torch_compat.tensors import address_of, base_of, version_of, versioned_alias
from .random_ops import RandomOp
from .values import Argument, Entry, Tracked, Value, View, view_of

_SHORTEST_RUN = 8
_NUMBERS = frozenset({int, float, bool, type(None)})


class _NotPlain(Exception):
    """An operand is sparse, conjugated or of a subclass, so its op is not replayed."""


class Tape:
    before_reading: Sequence[Callable[[UntypedStorage], None]] = ()
    """A replay calls these with each storage that it starts from."""
    on_rebuilt: Callable[[Sequence[Tensor]], None] | None = None
    """It calls this with each op's results, if the step is being measured."""
    unplanned: tuple[Choice, int] | None = None
    """The choice for ops that the plan does not know, and how many bytes one replay may make."""

    def __init__(
        self,
        device: Device,
        packers: Mapping[SavedTensorAction, Packer],
        earlier: weakref.WeakSet[Tape],
    ) -> None:
        """`earlier` has the tapes of forwards whose backward is still to come."""
        self.tracked: dict[int, Tracked] = {}
        self.comparisons = Comparisons()
        self.length = 0
        self.departures: dict[str, int] = {}
        """Where this forward could not do what the plan counts on. With each, the bytes of any
        temporary that this took, which its autograd graph will not show."""
        self._run, self._run_bytes = 0, 0
        self.device, self._stream = device, device.stream()
        self.is_on_host = device.kind.is_host
        self.checksum = host_checksum if self.is_on_host else checksum
        self._is_on_device = operator.attrgetter(f"is_{device.kind.name}")
        self._held: dict[int, list[weakref.ref[Value]]] = defaultdict(list)
        self.packers = packers
        self._earlier = [weakref.ref(tape) for tape in earlier]
        earlier.add(self)

    def check_stream(self, scope: str) -> None:
        if self.device.stream() != self._stream:
            raise PlannerError(
                f"{scope or 'The root'} runs on a CUDA stream of its own, which it did not on the "
                "sample, and what the plan drops is brought back on the step's stream. Plan again "
                "with a sample that uses that stream."
            )

    def close(self) -> None:
        self.tracked.clear()
        for packer in self.packers.values():
            packer.close()

    def run(
        self,
        op: Any,
        info: OpInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        choices: Mapping[int, Choice],
        scope: str,
        key: str,
    ) -> Any:
        """Run an op that writes in place, or whose results have `choices` by their position."""
        if info.written and self._ran_in_a_packer(op, info, args, kwargs):
            return args[0]
        replayed = False
        for choice in choices.values():
            replayed = replayed or choice.action.replays
        targets: dict[UntypedStorage, tuple[Tensor, Tracked | None]] = {}
        for tensor in info.written_tensors(args, kwargs) if info.written else ():
            for storage in storages_of(tensor):
                node = self.tracked.get(address_of(storage))
                targets[storage] = tensor, node
                replayed = replayed or (node is not None and node.choice.action.replays)
        places: dict[int, int] = {}
        entry = self._record(op, info, args, kwargs, scope, places) if replayed else None
        for storage in targets:
            self._protect(storage, info.is_custom)

        has_shortcut = info.name in cpu_shortcuts.NAMES and not kwargs
        if entry and (info.is_foreign or (info.is_random and info.draws(args))):
            draw = RandomOp(info, args, kwargs)
            entry.draw = draw if draw.ran(result := op(*args, **kwargs)) else None
        elif entry and has_shortcut and not any(node for _, node in targets.values()):
            result, entry.op = cpu_shortcuts.run(op, info.name, args)
        else:
            result = op(*args, **kwargs) if kwargs else op(*args)

        for storage, (tensor, node) in targets.items() if targets else ():
            new = self._overwrite(node, storage, entry, info, tensor) if node else None
            if entry:
                reference = weakref.ref(new) if new and new.entry else None
                entry.overwrites += ((places[address_of(storage)], reference),)
        if not choices:
            return result
        if not self.is_on_host:
            self.check_stream(scope)
        results = (result,) if type(result) is Tensor else tensors_in([result])
        # Some ops return an argument without saying so.
        given = places if entry and places else _addresses((*args, *kwargs.values()))
        for position, choice in choices.items():
            if position < len(results) and is_plain(tensor := results[position]):
                address = address_of(storage := tensor.untyped_storage())
                if address in given or address in self.tracked or not self._is_on_device(tensor):
                    continue
                view = (
                    view_of(tensor)
                    if entry and not (info.only_allocates or info.is_foreign)
                    else None
                )
                value = Value(self, scope, key, position, choice.stage, view)
                node = self._track(storage, tensor, value, choice, entry, info)
                is_whole = (not position or info.fills_results) and covers(tensor)
                if node and entry and value.entry and not is_whole:
                    node.written = checksum(storage)
                    if entry.checksum is None:
                        entry.checksum = checksum_of_elements(results[0])
        return result

    def adopt(
        self,
        op: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        result: Tensor,
        name: str,
        choice: Choice,
        info: OpInfo,
        view: View | None = None,
    ) -> Tracked | None:
        """Record a call that has already run, if it can be replayed. `result` may be a view.

        `op` is any function that is like the op of `info`. `view` is that of what it returns.
        """
        if not (is_plain(result) and self._is_on_device(result)):
            return None
        if info.name == cpu_shortcuts.BATCH_NORM:
            if not cpu_shortcuts.has_statistics(*args):
                return None
            op, view = cpu_shortcuts.from_statistics, None
        scope, key, _ = split_name(name)
        entry = self._record(op, info, args, kwargs, scope, {}) if choice.action.replays else None
        value = Value(self, scope, key, 0, choice.stage, view)
        return self._track(result.untyped_storage(), result, value, choice, entry, info)

    def adopt_packed(self, saved: Tensor, name: str, choice: Choice) -> Tracked | None:
        """Follow a tensor whose ops ran unrecorded, if its action can pack it as it is."""
        is_constant = type(saved) is Tensor and not saved.requires_grad
        if not (is_constant and is_plain(saved) and self._is_on_device(saved) and saved.numel()):
            return None
        storage = saved.untyped_storage()
        if address_of(storage) in self.tracked or not storage.resizable():
            return None
        value = Value(self, *split_name(name), choice.stage)
        value.packed = self.packers[choice.action].pack_on_return(saved)
        return self._follow(storage, saved, value, choice) if value.packed else None

    def _ran_in_a_packer(
        self, op: Any, info: OpInfo, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        if not (args and isinstance(args[0], Tensor) and is_plain(args[0])):
            return False
        node = self.tracked.get(address_of(args[0].untyped_storage()))
        if not (node and node.choice.action.packs):
            return False
        packer = self.packers[node.choice.action]
        if packed := packer.write(node.value.packed, op, info.name, args, kwargs):
            node.value, node.version = node.value.successor(), node.version + 1
            node.value.packed = packed
        return bool(packed)

    def _record(
        self,
        op: Any,
        info: OpInfo,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        scope: str,
        places: dict[int, int],
    ) -> Entry | None:
        """Fills `places` with that of each storage, by its address, among the entry's reads."""
        if info.refusal:
            return None
        if not self.is_on_host and (refusal := self.device.why_not_replayed(info, args)):
            kept = f"{scope or 'The root'} keeps what was to be recomputed, since {refusal}"
            self.departures[kept] = 0
            return None
        self.length += 1
        if info.only_allocates:  # It must not depend on the tensor that it takes its shape from.
            is_for_a_plain_one = all(map(is_plain, tensors_in(args)))
            return Entry(_allocate, [], {}, self.length, []) if is_for_a_plain_one else None
        reads: list[Value] = []
        try:
            noted = self._note(args, scope, places, reads)
            if kwargs:
                values = self._note(kwargs.values(), scope, places, reads)
                kwargs = dict(zip(kwargs, values, strict=True))
        except _NotPlain:
            return None
        op = partial(without_effects, op, op) if info.is_foreign else op
        return Entry(op, noted, kwargs, self.length, reads)

    def _note(
        self, args: Iterable[Any], scope: str, places: dict[int, int], reads: list[Value]
    ) -> list[Any]:
        noted = list(args)
        for position, item in enumerate(noted):
            if type(item) in _NUMBERS:
                continue
            if isinstance(item, Tensor):
                if not is_plain(item):
                    raise _NotPlain
                address, view = address_of(storage := item.untyped_storage()), view_of(item)
                if address not in places:
                    places[address] = len(reads)
                    if node := self.tracked.get(address):
                        node = node if self.is_current(node, item, storage) else None
                    if node is None or (node.run is not None and node.run < self._run):
                        reads.append(self._held_value(item, storage, view, scope))
                    else:
                        node.value.readers += 1
                        reads.append(node.value)
                        if not node.choice.action.replays:
                            self.pack(node, storage)
                noted[position] = Argument(places[address], view)
            elif isinstance(item, (list, tuple)):
                noted[position] = self._note(item, scope, places, reads)
        return noted

    def _held_value(self, tensor: Tensor, storage: UntypedStorage, view: View, scope: str) -> Value:
        """Borrow a storage through an alias that shares its version. A small one is copied."""
        value = Value(self, scope, "", 0, 0, view)
        if is_copied(tensor):
            # A tensor is copied in half of the time that its storage takes.
            is_whole = type(tensor) is Tensor and tensor.is_contiguous() and covers(tensor)
            value.data = tensor.clone() if is_whole else storage.clone()
        else:
            value.data = alias = versioned_alias(tensor)
            value.borrowed, value.version = storage, version_of(alias)
            self._held[address_of(storage)].append(weakref.ref(value))
        return value

    def is_current(self, node: Tracked, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether the tape has seen all writes to it. If not, it is no longer followed."""
        if version_of(tensor) <= node.version and storage.resizable():
            return True
        if version_of(tensor) > node.version and not node.is_a_weight:
            # Once it is a weight's `data`, as after `Module.to`, it has that weight's counter.
            node.is_a_weight = isinstance(base_of(tensor), nn.Parameter)
            node.version = version_of(tensor) if node.is_a_weight else node.version
        # It was written to while the recorder was off, or has been given to NumPy.
        if version_of(tensor) > node.version or not storage.resizable():
            node.value = node.value.successor()
            self._hold_instead(node, storage)
            return False
        return True

    def pack(self, node: Tracked, storage: UntypedStorage) -> None:
        """Its present value is needed in backward."""
        action, value = node.choice.action, node.value
        if not (action.replays or value.packed):
            value.packed = self.packers[action].pack(value.name, storage)

    def _protect(self, storage: UntypedStorage, is_marked: bool) -> None:
        """Give replays a private copy of a held storage that is about to be overwritten.

        `is_marked` if its version may already have moved on, as a custom op's does.
        """
        for packer in self.packers.values():
            packer.before_write(storage)
        copy = None
        for tape in (self, *(reference() for reference in self._earlier)):
            for reference in tape.let_go(storage) if tape else ():
                if (value := reference()) and value.writes_since <= is_marked:
                    copy = storage.clone() if copy is None else copy
                    value.data, value.borrowed = copy, None

    def let_go(self, storage: UntypedStorage) -> list[weakref.ref[Value]]:
        return self._held.pop(address_of(storage), [])

    def _overwrite(
        self,
        node: Tracked,
        storage: UntypedStorage,
        entry: Entry | None,
        info: OpInfo,
        tensor: Tensor,
    ) -> Value | None:
        value = node.value = node.value.successor()
        node.version += 2 - torch.is_grad_enabled()  # A custom Function marks it dirty once more.
        if not self._give_recipe(value, node.choice.action, tensor, entry, info):
            self._hold_instead(node, storage)
            return None
        if node.written is not None:
            node.written = checksum(storage)
        if value.saves:
            self.pack(node, storage)  # Some kernels fill a tensor that autograd has already saved.
        return value

    def _hold_instead(self, node: Tracked, storage: UntypedStorage) -> None:
        node.value.data = storage
        del self.tracked[address_of(storage)]

    def _give_recipe(
        self,
        value: Value,
        action: SavedTensorAction,
        tensor: Tensor,
        entry: Entry | None,
        info: OpInfo,
    ) -> bool:
        if not action.replays:
            return not info.is_collective
        if action.packs and entry and not info.only_allocates:
            value.packed = self.packers[action].pack_result(tensor)
        if value.packed:
            value.view = None  # It comes back in another shape.
        else:
            value.entry = entry
        return entry is not None

    def _track(
        self,
        storage: UntypedStorage,
        tensor: Tensor,
        value: Value,
        choice: Choice,
        entry: Entry | None,
        info: OpInfo,
    ) -> Tracked | None:
        """Follow an op's result from now on, if it can be brought back."""
        nbytes = storage.nbytes()
        if not (nbytes and self._give_recipe(value, choice.action, tensor, entry, info)):
            return None
        if entry and value.entry:
            entry.results += (weakref.ref(value),)
            if info.only_allocates:
                entry.args = [nbytes, storage.device]
        node = self._follow(storage, tensor, value, choice)
        if self.unplanned and choice is self.unplanned[0]:
            node.run = self._run_of(nbytes, self.unplanned[1])
        return node

    def _follow(
        self, storage: UntypedStorage, tensor: Tensor, value: Value, choice: Choice
    ) -> Tracked:
        forget = partial(self.tracked.pop, address := address_of(storage))
        node = self.tracked[address] = Tracked(storage, forget)  # No Python runs as it is freed.
        node.choice, node.value = choice, value
        node.nbytes, node.version, node.is_a_weight = storage.nbytes(), version_of(tensor), False
        node.run = node.original = node.written = node.last = None
        return node

    def _run_of(self, nbytes: int, most_bytes: int) -> int:
        """Unplanned ops are cut into runs. One holds its inputs, so no replay goes further back."""
        run, self._run_bytes = self._run, self._run_bytes + nbytes
        if self._run_bytes > max(most_bytes, _SHORTEST_RUN * nbytes):
            self._run, self._run_bytes = run + 1, 0
        return run


def _addresses(args: tuple[Any, ...]) -> set[int]:
    return set(map(address_of, all_storages(tensors_in(args))))


def _allocate(nbytes: int, device: torch.device) -> Tensor:
    return torch.empty(nbytes, dtype=torch.uint8, device=device)
