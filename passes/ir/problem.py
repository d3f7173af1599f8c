"""A trace, reduced to what a decision can change. Plain, hashable data.

A node is a storage. A value is a node's content between two writes. Recomputing a node means
replaying the ops that made its values, from values that are held, packed or themselves replayed.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .actions import KEPT, Choice, Choices, SavedTensorAction


class PackedCost(NamedTuple):
    """The price of holding a node's content in another form."""

    action: SavedTensorAction
    value: int = -1
    """The one value that it applies to, or -1 for all."""
    device_bytes: int = 0
    host_bytes: int = 0
    seconds: tuple[float, float] = (0.0, 0.0)
    """To pack it, and to unpack it. So are the pairs below."""
    link_seconds: tuple[float, float] = (0.0, 0.0)
    scratch_bytes: tuple[int, int] = (0, 0)


class Node(NamedTuple):
    nbytes: int
    final: int
    """Its last value, which is the one that autograd reads."""
    releases: tuple[int, ...]
    """When each of autograd's saves lets go of it."""
    unpacks: tuple[int, ...]
    allowed: tuple[SavedTensorAction, ...]
    packed_costs: tuple[PackedCost, ...] = ()
    watch_seconds: float = 0.0
    """Unless it is kept, its saves need handles, and the hooks stay on while Python holds it."""
    evictions: tuple[int, ...] = ()
    """When each backward pass that keeps the graph is done with it."""

    def renumbered(self, value_at: Mapping[int, int]) -> "Node":
        costs = (cost._replace(value=value_at.get(cost.value, -1)) for cost in self.packed_costs)
        return self._replace(final=value_at[self.final], packed_costs=tuple(costs))

    def packed_cost(self, action: SavedTensorAction, value: int) -> PackedCost | None:
        for packed_cost in self.packed_costs:
            if packed_cost.action is action and packed_cost.value in (-1, value):
                return packed_cost
        return None

    @property
    def can_replay(self) -> bool:
        return any(action.replays for action in self.allowed)

    @property
    def host_bytes(self) -> int:
        """The most that it may take there."""
        return max((p.host_bytes for p in self.packed_costs if p.action in self.allowed), default=0)


class Value(NamedTuple):
    node: int
    op: int
    """The replayable op that made it, or -1."""
    born: int
    until: int
    """When Python frees or overwrites it. Holding it any longer costs its node's bytes."""


class Replayable(NamedTuple):
    op_index: int
    reads: tuple[int, ...]
    """Parameters are left out: they are always there."""
    makes: tuple[int, ...]
    overwrites: tuple[tuple[int, int], ...]
    """Old and new value of each storage that it writes in place."""
    seconds: float
    scratch_bytes: int
    tape_bytes: int
    """What its tape entry holds: a generator's state, and samples of its results."""

    @property
    def results(self) -> tuple[int, ...]:
        if not self.overwrites:
            return self.makes
        return self.makes + tuple(new for _, new in self.overwrites)

    def renumbered(self, value_at: Mapping[int, int]) -> "Replayable":
        return self._replace(
            reads=tuple(value_at[value] for value in self.reads),
            makes=tuple(value_at[value] for value in self.makes),
            overwrites=tuple((value_at[old], value_at[new]) for old, new in self.overwrites),
        )


class Problem(NamedTuple):
    nodes: tuple[Node, ...]
    values: tuple[Value, ...]
    ops: tuple[Replayable, ...]
    op_count: int
    record_seconds: float
    region_seconds: float
    hidden_seconds: tuple[float, float] = (0.0, 0.0)
    """How much copying out, and back in, can hide behind compute."""

    def keep_all(self) -> Choices:
        return (KEPT,) * len(self.nodes)

    def keep_unless_pinned(self) -> Choices:
        return tuple(Choice(node.allowed[0]) for node in self.nodes)


Profile = NDArray[np.int64]


Moved = tuple[int, ...]
"""Positions in `Lasting.names`."""


class LastingCost(NamedTuple):
    during: int = 0
    """The change in bytes in forward and backward, once all have moved."""
    in_update: int = 0
    seconds: float = 0.0
    host_bytes: int = 0
    transit: tuple[int, int] = (0, 0)
    """The part of those two changes that is room for what is being copied."""


class Lasting(Protocol):
    """Memory that outlives a step, and that a transform can move off the device."""

    @property
    def names(self) -> list[str]:
        """Those of its groups of storages, as in `Storage.group`."""

    @property
    def nbytes(self) -> int: ...

    def selections(self) -> Iterable[Moved]:
        """The ones that the solver chooses from."""

    def saving(self, moved: Iterable[int], op_count: int) -> dict[str, Profile]:
        """By kind, what these take off the memory of a step that keeps them."""

    def cost(self, moved: Moved, fetch_seconds: float = 0.0) -> LastingCost:
        """`fetch_seconds` is how long activations take the link in backward."""
