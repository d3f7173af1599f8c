"""Put the matrix products of a backward back where autograd had them.

Inductor may leave all weight gradients to the end. That costs it nothing, since it holds all saves
from the start anyway. Under a plan it would keep every rebuilt tensor alive until then.
"""

import re
from collections.abc import Iterable

from networkx.utils import UnionFind

from .statements import Allocation, Launch, Statement

_BUFFER = re.compile(r"buf(\d+)")


def hoist_library_calls(inputs: list[str], statements: list[Statement]) -> None:
    """Only those that write a new buffer and nothing else, and never past what they depend on."""
    local = {*inputs, *(name for each in statements for name in each.binds)}
    storages: UnionFind[str] = UnionFind()
    for each in statements:
        if not isinstance(each, (Launch, Allocation)) and each.binds:
            storages.union(*local.intersection(each.binds + each.reads))
    changes = {each: {storages[name] for name in _changed_by(each)} for each in statements}
    for launch in [each for each in statements if isinstance(each, Launch) and not each.signature]:
        out, end = launch.names[-1], statements.index(launch)
        allocation = statements[end - 1]
        is_new = isinstance(allocation, Allocation) and allocation.binds == [out]
        if not is_new or launch.reads.count(allocation.binds[0]) > 1:
            continue
        needed = {storages[name] for name in local.intersection(launch.reads + allocation.reads)}
        start, number = end - 1, _first_number(allocation.binds)
        for position in reversed(range(end - 1)):
            if not needed.isdisjoint(changes[earlier := statements[position]]):
                break
            made = _changed_by(earlier) if isinstance(earlier, Launch) else earlier.binds
            start = position if _first_number(made) > number else start
        statements[start : end + 1] = [allocation, launch, *statements[start : end - 1]]


def _changed_by(statement: Statement) -> list[str]:
    if isinstance(statement, Allocation):
        return statement.binds
    if not isinstance(statement, Launch):
        return statement.binds + statement.reads
    written = [at for at in range(len(statement.names)) if statement.role_of(at) != "in"]
    in_expressions = (name for name in statement.reads if name not in statement.names)
    names = [statement.names[position] for position in written]
    return [*filter(None, names), *(in_expressions if None in names else ())]


def _first_number(names: Iterable[str]) -> int:
    """Inductor numbers its buffers in the order of the graph."""
    return min((int(found[1]) for found in map(_BUFFER.fullmatch, names) if found), default=-1)
