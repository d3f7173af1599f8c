"""How nodes are named.

A node is named `module:op`, so that one module's changes rename nothing in another. A second
call of the module is `module@2`, its second such op `op#2`, and an op's second result `op.1`.
What runs under `no_grad` is counted apart: such a call is `module@0`, and such an op `op_no_grad`.
"""

import functools
import re
from collections.abc import Iterator
from typing import Any


def numbered(name: str, count: int, mark: str) -> str:
    return name if count == 1 else f"{name}{mark}{count}"


def unnumbered(name: str) -> str:
    """The same for every repeated module, call and op."""
    return re.sub(r"[#@]?[0-9]+", "", name)


NO_GRAD = "_no_grad"


def is_passive(scope: str) -> bool:
    """Whether it is a call under `no_grad`. Its ops have no names."""
    return scope.endswith("@0")


def node_name(scope: str, op: str, result: int = 0) -> str:
    return f"{scope}:{op}.{result}" if result else f"{scope}:{op}"


@functools.lru_cache(maxsize=1 << 16)
def split_name(name: str) -> tuple[str, str, int]:
    """The scope, op and result that `node_name` joined."""
    scope, _, rest = name.rpartition(":")
    op, _, result = rest.partition(".")
    return scope, op, int(result) if result.isdecimal() else 0


def op_of(name: str) -> str:
    """The name of the first result of the op that makes this node."""
    return node_name(*split_name(name)[:2])


@functools.lru_cache(maxsize=1 << 16)
def module_of(scope: str) -> str:
    path, mark, call = scope.rpartition("@")
    return path if mark and call.isdecimal() else scope


def module_in(name: str) -> str:
    """The path of the module that a node belongs to."""
    return module_of(split_name(name)[0])


def enclosing(path: str) -> Iterator[str]:
    """The paths of the modules around this one, out to the root."""
    while path:
        yield (path := path.rpartition(".")[0])


def split_block(name: str) -> tuple[str, str]:
    """Part a name after its first number, which is what sets repeated layers apart."""
    match = re.match(r"((?:[^.:@]+\.)*?(?:0|[1-9][0-9]{0,8}))(?:$|\.(?=[^:@])|(?=[:@]))", name)
    return (match[1], name[match.end() :]) if match else ("", name)


def join_block(block: str, rest: str) -> str:
    return f"{block}.{rest}" if block and rest and rest[0] not in ":@" else block + rest


def natural_order(name: str) -> list[Any]:
    parts = re.split(r"([0-9]{1,9})", name)
    return [(int(part), part) if number % 2 else part for number, part in enumerate(parts)]


def is_in_a_block(path: str) -> bool:
    """Blocks are numbered."""
    return any(map(str.isdecimal, path.split(".")))
