"""Which modules can run unrecorded, and drop their saves from the autograd graph on return."""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from cost_models.devices import DeviceKind

from ..devices.cpu_shortcuts import BATCH_NORM, SAFE_SOFTMAX, replayed_as
from ..introspect.grad_fns import RECIPES, mask_name
from ..introspect.ops import OPS
from ..ir.actions import SavedTensorAction
from ..ir.graph import (
    NEVER,
    GradFn,
    ModuleCall,
    Op,
    Storage,
    count_of,
    forward_ops,
    ops_of,
    readers_of,
)
from ..ir.names import enclosing, module_of, numbered
from .room import Room

# What the dispatch mode costs for an op and its views, in `record_seconds`.
_RECORDS_PER_OP = 2
# What it costs to follow the modules around a recorded one, where they could run unrecorded.
_RECORDS_TO_FOLLOW = 16


class UnrecordedCall(NamedTuple):
    scope: str
    op_indices: range
    drops: dict[Storage, str]
    """What it makes and drops, each with its `grad_fn`."""


def calls_that_drop_on_return(room: Room) -> list[UnrecordedCall]:
    """Those of the outermost such modules, in their order."""
    solution, actions = room.solution, room.actions
    lowered, trace, peak = solution.lowered, solution.lowered.trace, solution.peak
    ops, forward = ops_of(trace.graph), forward_ops(trace)
    written = {storage for op in forward for storage in op.writes}

    def has_room(op_indices: range, found: Collection[Storage]) -> bool:
        """One that offloads what it saves has none, since that must start early."""
        others = room.saved_in(op_indices).difference(found)
        can_wait = all(actions[storage].replays and storage not in written for storage in others)
        return can_wait and room.high_point(op_indices, found) <= peak

    def drops_of(call: ModuleCall, suffix: str) -> dict[Storage, str] | None:
        """An op without a call may be FSDP's, which frees the weights when the module returns."""
        found: dict[Storage, str] = {}
        for op in ops[call.op_indices.start : call.op_indices.stop]:
            path = module_of(op.scope)
            if op.call is None or op.side_stream or call.path not in (path, *enclosing(path)):
                return None
            if any(storage.rebound is not None for storage in op.reads):
                return None  # Its node would hold other operands by then.
            if any(maker.op_index < call.op_indices.start for maker in _makers_of(op.writes)):
                return None  # An edited plan may drop that, and the tape must then see this.
            for storage in actions.keys() & op.makes:
                action = actions[storage]
                if action.packs:
                    name = _mask_in(call, storage, action, lowered.kind)
                else:
                    is_as_made = storage is op.makes[0] and storage not in written
                    is_ready = is_as_made and _has_its_operands(op, found, lowered.kind)
                    name = _result_in(call, op) if is_ready else None
                if not (name and op.scope == path + suffix):
                    return None
                found[storage] = name
        return found if call.grad_fns is not None and has_room(call.op_indices, found) else None

    gains = _gains_on_the_tape(forward, room)
    to_follow = _RECORDS_TO_FOLLOW * lowered.problem.record_seconds
    watched = (
        *trace.intercepted,
        *trace.unhooked,
        *trace.wrapped,
        *solution.outcome.watched.values(),
        *(scope for scope, gain in gains.items() if gain > to_follow),
        "",
    )
    taped = {module_of(scope) for scope in (*watched, *_overwriting_scopes(forward))}
    taped |= {outer for path in taped for outer in enclosing(path)}
    counts: Counter[str] = Counter()
    calls: list[tuple[str, UnrecordedCall]] = []
    for call in trace.calls:
        counts[call.path] += 1
        suffix = numbered("", counts[call.path], "@")
        if call.path in taped or (drops := drops_of(call, suffix)) is None:
            taped.add(call.path)
        else:
            calls.append((call.path, UnrecordedCall(call.path + suffix, call.op_indices, drops)))
        # The calls of its parts are counted only where they are followed.
        callers = set(_callers(trace.calls, call))
        taped.update(outer for outer in enclosing(call.path) if outer not in callers)
    paths = {path for path, call in calls if len(call.op_indices) > 1} - taped
    paths -= {path for path in map(module_of, gains) if paths.isdisjoint(enclosing(path))}
    return [call for path, call in calls if path in paths and paths.isdisjoint(enclosing(path))]


def _gains_on_the_tape(forward: list[Op], room: Room) -> dict[str, float]:
    """In seconds, for scopes that drop something and whose shortcuts save more than it costs."""
    lowered, dropped = room.solution.lowered, room.actions.keys()
    record_seconds = lowered.problem.record_seconds
    gains: defaultdict[str, float] = defaultdict(float)
    for op in forward:
        gains[op.scope] -= _RECORDS_PER_OP * record_seconds
        if op.call and op.call.name == SAFE_SOFTMAX:
            gains[op.scope] += op.node.meta["cost"].seconds - op.node.meta["cost"].replay_seconds
        for action in (room.actions[storage] for storage in dropped & op.writes):
            gains[op.scope] += action.seconds_saved_on_the_tape(op, lowered.kind)
    dropping = {op.scope for op in forward if not dropped.isdisjoint(op.makes)}
    return {scope: gains[scope] for scope in dropping if gains[scope] > 0}


def _has_its_operands(op: Op, found: Collection[Storage], kind: DeviceKind) -> bool:
    """A batch norm starts from its statistics, and a ReLU from an input that is dropped too."""
    if op.call and op.call.name == BATCH_NORM:
        return kind.is_host and replayed_as(op.call)[0] is not op.call
    return not (op.call and op.call.name == "relu") or op.reads[0] in found


def _result_in(call: ModuleCall, op: Op) -> str | None:
    """The node that can make this op's result again."""
    node = (call.grad_fns or {}).get(op.sequence_number)
    is_its_op = node and node.can_replay and op.call and op.call.op is _op_of(node)
    return node.name if node and is_its_op else None


def _mask_in(
    call: ModuleCall, storage: Storage, action: SavedTensorAction, kind: DeviceKind
) -> str | None:
    """The one save of a mask: as the second result of a fused dropout, or as a second factor."""
    maker = storage.node.meta["op"]
    readers = [op for op in readers_of(storage) if not (op.writes or op.is_backward)]
    is_fused = maker.call.name == "native_dropout"
    if count_of(storage.saves) != 1 or len(readers) != (not is_fused):
        return None
    op = maker if is_fused else readers[0]
    node = (call.grad_fns or {}).get(op.sequence_number)
    if not (node and op.call and (name := mask_name(node.name))):
        return None
    if not (is_fused or (op.call.op is _op_of(node) and op.reads[1:] == (storage,))):
        return None
    mask = (op.call.outputs if is_fused else op.call.inputs)[1]
    is_whole = kind.allocated_bytes(mask.dense_bytes) == storage.nbytes and mask.is_dense
    return name if is_whole and action.packs_on_return(mask, kind) else None


def _op_of(node: GradFn) -> object:
    return (recipe := RECIPES.get(node.name.split()[0])) and recipe.op


def _callers(calls: list[ModuleCall], call: ModuleCall) -> list[str]:
    return (
        [] if call.parent < 0 else [calls[call.parent].path, *_callers(calls, calls[call.parent])]
    )


def writing_scopes(forward: list[Op]) -> set[str]:
    """The recorder must be on wherever a dropped node or the input of a replay may be written."""
    return _overwriting_scopes(forward) | {
        op.scope for op in forward if any(m.scope != op.scope for m in _makers_of(op.writes))
    }


def _overwriting_scopes(forward: list[Op]) -> set[str]:
    """Those that may write to what another op has read."""
    # Where values are read, another batch may take a branch that writes.
    scopes = {op.scope for op in forward if op.call and OPS[op.call.op].reads_values}
    first_reads = functools.cache(_first_read)
    for op in forward:
        for storage in op.writes:
            # A second forward precedes the first one's backward, so any read of a buffer counts.
            before = op.op_index if storage.made_by_step else forward[-1].op_index + 1
            if first_reads(storage) < before:
                scopes.add(op.scope)
    return scopes


def _makers_of(storages: Iterable[Storage]) -> Iterator[Op]:
    return (maker for storage in storages if (maker := storage.node.meta.get("op")))


def _first_read(storage: Storage) -> int:
    """By an op that does not write to it."""
    return next((op.op_index for op in readers_of(storage) if storage not in op.writes), NEVER)
