"""Rig the single random draws by which a forward may skip layers, as LayerDrop does.

A trace that skipped one would miss its activations, its gradients and its optimizer state.
"""

import random
import threading
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..compiled.step import CompiledStep
from ..ir.graph import ops_of
from ..patches import Slot
from ..torch_compat.modes import Unobserved
from .observer import Observer

HIGH, LOW = 0.999, 0.001

_UNIFORM = [(random, "random"), (random, "uniform")]
_UNIFORM += [(np.random, name) for name in ("rand", "random", "uniform")]
# So that a loop which waits for another outcome ends.
_MOST_FLIPS = 1000


class CoinFlips:
    def __init__(self, observer: Observer, outcome: float) -> None:
        self._observer, self._outcome = observer, outcome
        self._thread = threading.get_ident()
        self.flips: list[int] = []
        """The op index of each."""

    @contextmanager
    def rigged(self, compiled: CompiledStep) -> Iterator[None]:
        """For Python's and NumPy's draws. torch's are shown to `note`."""
        slots = (
            Slot(vars(namespace), name, getattr(namespace, name)) for namespace, name in _UNIFORM
        )
        with compiled.replaced((slot, partial(self._draw, slot.function)) for slot in slots):
            yield

    def _draw(self, draw: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        value = draw(*args, **kwargs)
        is_flip = isinstance(value, float) and args in ((), (0, 1)) and not kwargs
        is_flip = is_flip and threading.get_ident() == self._thread
        return self._outcome if is_flip and self._flip() else value

    def note(self, func: Any, args: tuple[Any, ...], result: Any) -> None:
        is_uniform = func is torch.rand or (func is Tensor.uniform_ and args[1:] in ((), (0, 1)))
        is_flip = is_uniform and result.numel() == 1 and self._observer.executor.has_values(result)
        if is_flip and self._flip():
            with Unobserved():
                result.data.fill_(self._outcome)

    def _flip(self) -> bool:
        if self._observer.builder.phase != "forward" or len(self.flips) >= _MOST_FLIPS:
            return False
        self.flips.append(self._observer.builder.op_index)
        return True

    def keep_what_crosses_a_flip(self, forward_end: int) -> None:
        """If a layer is skipped, the replays on its two sides must not grow together."""
        ops = ops_of(self._observer.builder.graph)[:forward_end] if self.flips else ()
        for op in ops:
            for storage in op.reads:
                if bisect_right(self.flips, storage.born) < bisect_right(self.flips, op.op_index):
                    storage.no_recompute = "a random draw may decide which layer reads it"
