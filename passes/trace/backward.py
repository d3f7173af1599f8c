"""Follow autograd's nodes through the traced backward."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor

from ..torch_private import sequence_number
from .observer import Observer
from .sandbox import autograd_nodes, gradients_restored


class BackwardWatch:
    def __init__(self, observer: Observer) -> None:
        self._observer, self._start = observer, 0
        self.nodes: list[Any] = []
        self.runs: list[tuple[int, int, int]] = []
        """Sequence number, first tick and end of each node, in the order in which they ran."""
        self.accumulated: dict[int, int] = {}
        """The tick at which each leaf, by its id, got its gradient."""
        self._outliving: list[Tensor | None] = []
        """Gradients of other leaves. One that the forward made lives as long as its graph."""

    @contextmanager
    def around(self, loss: Tensor, stand_ins: list[Tensor]) -> Iterator[None]:
        self.nodes = autograd_nodes(loss)
        ours, foreign = set(map(id, stand_ins)), []
        with ExitStack() as stack:
            for node in self.nodes:
                leaf = getattr(node, "variable", None)
                if leaf is None:
                    stack.enter_context(node.register_prehook(self._before))
                    after = partial(self._after, sequence_number(node))
                    stack.enter_context(node.register_hook(after))
                elif id(leaf) in ours:
                    stack.enter_context(leaf.register_post_accumulate_grad_hook(self._accumulated))
                else:
                    foreign.append(leaf)
            stack.enter_context(gradients_restored(foreign))
            yield
            self._outliving = [leaf.grad for leaf in foreign]

    def _before(self, gradients: Any) -> None:
        self._observer.between_nodes, self._start = False, self._observer.tick

    def _after(self, number: int, *gradients: Any) -> None:
        self._observer.between_nodes = True
        self.runs.append((number, self._start, self._observer.tick))

    def _accumulated(self, leaf: Tensor) -> None:
        self.accumulated[id(leaf)] = self._observer.tick


def sum_gradients_in_place(observer: Observer) -> None:
    """Autograd adds into the first gradient if nothing else holds it, but never under a mode."""
    for tick, first in observer.sums:
        old = observer.storages[first]
        if old.freed == tick + 1 and old.kind == "temporaries":
            old.freed = tick
