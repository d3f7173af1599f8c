"""Let a traced forward read ahead in an iterator, and leave all its items for the real one."""

import copy
import itertools
import random
import warnings
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..ir.errors import PlannerError
from .draws import torch_states


def is_opaque_iterator(value: Any) -> bool:
    """One whose position is in no attribute that could be put back."""
    homes = ("builtins", "itertools", "torch.utils.data.dataloader", __name__)
    return type(value).__module__ in homes and isinstance(value, Iterator)


class ReadAhead:
    """Stands for an iterator. After `rewound`, it gives the items that it was asked for again."""

    def __init__(self, source: Iterator[Any]) -> None:
        self._original, self._source = source, _copy_of(source) or source
        self._taken: deque[Any] = deque()
        self._is_rewound = False

    def rewound(self) -> Iterator[Any]:
        self._is_rewound = True
        return self if self._taken and self._source is self._original else self._original

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self._is_rewound:
            return self._taken.popleft() if self._taken else next(self._source)
        before = _generator_states()
        self._taken.append(next(self._source))
        if _generator_states() != before:
            raise PlannerError(
                "The step takes an item from an iterator that draws random numbers, which cannot "
                "be taken back. Take the item in the loop, and pass it to the model."
            )
        return self._taken[-1]

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_source"), name)


def _copy_of(source: Iterator[Any]) -> Iterator[Any] | None:
    """Other iterators' copies would share their position with the original."""
    if not (type(source).__name__.endswith("iterator") or isinstance(source, itertools.count)):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            return copy.copy(source) if type(source).__name__ != "callable_iterator" else None
    except TypeError:
        return None


def _generator_states() -> object:
    numpys: Any = np.random.get_state()
    return random.getstate(), numpys[1].tobytes(), numpys[2], torch_states()
