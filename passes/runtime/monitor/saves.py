"""What an autograd graph holds, with a plan's handles among its saves."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, UntypedStorage

from ...compiled.saves import saved_behind
from ...introspect.grad_fns import context_of, saved_by
from ...introspect.tensors import storages_of
from ..hooks import Dropped
from ..values import Value


def saved_shape(saved: Any) -> Any:
    saved = _unwrapped(saved)
    return saved.view[0] if isinstance(saved, Dropped) else getattr(saved, "shape", None)


def storages_held_by(nodes: Iterable[Any]) -> Iterator[UntypedStorage]:
    saves = [_unwrapped(s) for node in nodes for s in (*saved_by(node), *context_of(node).values())]
    values = (saved.node.value for saved in saves if isinstance(saved, Dropped))
    for held in (*saves, *_held_for(values)):
        if isinstance(held, Tensor):
            yield from storages_of(held)
        elif isinstance(held, UntypedStorage):
            yield held


def _unwrapped(saved: Any) -> Any:
    saved = saved[0] if type(saved) is tuple and saved else saved
    return _unwrapped(own.packed) if (own := saved_behind(saved)) else saved


def _held_for(values: Iterable[Value]) -> Iterator[Any]:
    """All that the tape keeps to bring them back."""
    waiting = list(seen := set(values))
    for value in waiting:
        yield value.data
        yield from getattr(value.packed, "__dict__", {}).values()
        if entry := value.entry:
            yield entry.draw and entry.draw.start
            waiting += (new := set(entry.reads) - seen)
            seen |= new
