"""Which modules can run unrecorded, and drop their saves from the autograd graph on return."""

import functools
from bisect import bisect_left
from collections import Counter

import numpy as np

from ..introspect.grad_fns import RECIPES
from ..introspect.ops import OPS
from ..ir.actions import KEEP
from ..ir.graph import NEVER, ModuleCall, Op, Storage, forward_ops, ops_of, readers_of
from ..ir.names import enclosing, module_of, numbered
from ..lower.fixed import freed_without_our_saves, is_ours
from . import Solution


def modules_that_drop_on_return(solution: Solution) -> tuple[list[str], dict[Storage, str]]:
    """The outermost, and the `grad_fn` of each result that they drop."""
    lowered, profile, peak = solution.lowered, solution.profile, solution.peak
    trace, storages = lowered.trace, lowered.storages
    ops, forward = ops_of(trace.graph), forward_ops(trace)
    chosen = zip(storages, solution.choices, strict=True)
    actions = {storage: choice.action for storage, choice in chosen if choice.action is not KEEP}
    written = {storage for op in forward for storage in op.writes}
    saves = sorted(
        (save.packed, number)
        for number, storage in enumerate(storages)
        for save in storage.saves
        if storage in actions and is_ours(storage, save)
    )

    def has_room(op_indices: range) -> bool:
        """One that packs what it saves has none, since that must start early."""
        own = saves[
            bisect_left(saves, (op_indices.start,)) : bisect_left(saves, (op_indices.stop + 1,))
        ]
        late = np.zeros(len(op_indices) + 1, np.int64)
        for number in {number for _, number in own}:
            storage = storages[number]
            if not actions[storage].replays or storage in written:
                return False
            if (freed := freed_without_our_saves(storage)) <= op_indices.stop:
                late[max(0, freed - op_indices.start)] += lowered.problem.nodes[number].nbytes
        return bool(
            (profile[op_indices.start : op_indices.stop + 1] + np.cumsum(late)).max() <= peak
        )

    def drops_of(call: ModuleCall, suffix: str) -> dict[Storage, str] | None:
        """An op without a call may be FSDP's, which frees the weights when the module returns."""
        found = {}
        for op in ops[call.op_indices.start : call.op_indices.stop]:
            path, name = module_of(op.scope), (call.grad_fns or {}).get(op.sequence_number, "")
            if op.call is None or op.side_stream or call.path not in (path, *enclosing(path)):
                return None
            if any(storage.rebound is not None for storage in op.reads):
                return None  # Its node would hold other operands by then.
            for storage in actions.keys() & op.makes:
                is_its_op = name and op.call.op is RECIPES[name.split()[0]].op
                is_plain = actions[storage].only_replays and storage not in written
                if not (is_its_op and is_plain and op.scope == path + suffix):
                    return None
                found[storage] = name
        return found if call.grad_fns is not None and has_room(call.op_indices) else None

    watched = (
        *trace.intercepted,
        *trace.unhooked,
        *trace.wrapped,
        *solution.outcome.watched.values(),
        "",
    )
    taped = {module_of(scope) for scope in (*watched, *writing_scopes(forward))}
    taped |= {outer for path in taped for outer in enclosing(path)}
    counts: Counter[str] = Counter()
    drops: dict[str, dict[Storage, str]] = {}
    for call in trace.calls:
        counts[call.path] += 1
        own = None if call.path in taped else drops_of(call, numbered("", counts[call.path], "@"))
        drops.setdefault(call.path, {}).update(own or {})
        if own is None:
            taped.add(call.path)
        # The calls of its parts are counted only where they are followed.
        callers = set(_callers(trace.calls, call))
        taped.update(outer for outer in enclosing(call.path) if outer not in callers)
    drop_on_return = {call.path for call in trace.calls if len(call.op_indices) > 1} - taped
    outermost = [path for path in drop_on_return if drop_on_return.isdisjoint(enclosing(path))]
    return outermost, {s: name for path in outermost for s, name in drops[path].items()}


def _callers(calls: list[ModuleCall], call: ModuleCall) -> list[str]:
    return (
        [] if call.parent < 0 else [calls[call.parent].path, *_callers(calls, calls[call.parent])]
    )


def writing_scopes(forward: list[Op]) -> set[str]:
    """The recorder must be on wherever a dropped node or the input of a replay may be written."""
    # Where values are read, another batch may take a branch that writes.
    scopes = {op.scope for op in forward if op.call and OPS[op.call.op].reads_values}
    first_reads = functools.cache(_first_read)
    for op in forward:
        for storage in op.writes:
            maker = storage.node.meta.get("op")
            # A second forward precedes the first one's backward, so any read of a buffer counts.
            before = op.op_index if storage.made_by_step else forward[-1].op_index + 1
            if first_reads(storage) < before or (maker and maker.scope != op.scope):
                scopes.add(op.scope)
    return scopes


def _first_read(storage: Storage) -> int:
    """By an op that does not write to it."""
    return next((op.op_index for op in readers_of(storage) if storage not in op.writes), NEVER)
