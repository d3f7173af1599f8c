"""Group names by block, and fold what blocks share into one group such as `layers.{0-5,7}`."""

import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

from passes.ir.names import join_block, natural_order, split_block

MAX_NAMES = 2_000_000
# Stands for an empty path. No module can be called this.
_ITSELF = "."


def fold(items: Iterable[tuple[str, Any]]) -> dict[str, dict[str, Any]]:
    """Each distinct entry stands once, under the blocks that have it."""
    holders: dict[tuple[str, str, str], tuple[Any, list[str]]] = {}
    for name, value in items:
        block, rest = (part or _ITSELF for part in split_block(name))
        holders.setdefault((block.rstrip("0123456789"), rest, repr(value)), (value, []))[1].append(
            block
        )
    groups: dict[tuple[str, ...], dict[str, Any]] = {}
    for (_, rest, _), (value, blocks) in holders.items():
        groups.setdefault(tuple(sorted(blocks, key=natural_order)), {})[rest] = value
    order = sorted(groups, key=lambda blocks: (natural_order(blocks[0]), -len(blocks), blocks))
    return {_label(blocks[0].rstrip("0123456789"), blocks): groups[blocks] for blocks in order}


def unfold(folded: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
    names: dict[str, Any] = {}
    for label, content in folded.items():
        for block in _members(label) if content else ():
            for rest, value in content.items():
                name = join_block(*("" if part == _ITSELF else part for part in (block, rest)))
                if name in names:
                    raise ValueError(f"{name!r} is listed twice")
                names[name] = value
            if len(names) > MAX_NAMES:
                raise ValueError(f"it unfolds to over {MAX_NAMES:,} names, the limit")
    return names


def unfold_names(folded: Mapping[str, Iterable[str]]) -> tuple[str, ...]:
    return tuple(unfold({label: dict.fromkeys(names) for label, names in folded.items()}))


def _label(stem: str, members: tuple[str, ...]) -> str:
    if len(members) == 1:
        return members[0]
    numbers = [int(member.removeprefix(stem)) for member in members]
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    ranges = (str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)
    return f"{stem}{{{','.join(ranges)}}}"


def _members(label: str) -> Iterator[str]:
    match = re.fullmatch(r"(.*)\{([0-9, -]+)\}", label, re.DOTALL)
    if not match:
        yield label
        return
    for part in match[2].split(","):
        first, _, last = part.partition("-")
        numbers = range(int(first), int(last or first) + 1)
        if not 0 < numbers.stop - numbers.start <= MAX_NAMES:
            raise ValueError(f"{label!r} has an empty or enormous range")
        yield from (f"{match[1]}{number}" for number in numbers)
