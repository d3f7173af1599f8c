"""Where libraries keep their own checkpointing, and which inputs `checkpoint` gives back whole."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ..introspect.tensors import is_plain
from ..patches import Slot

_THEIR_NAMES = (
    "gradient_checkpointing",
    "activation_checkpointing",
)


def repeats_a_tensor(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Hooks give each back as an object of its own, and attention asks whether `query is key`."""
    tensors = [arg for arg in (*args, *kwargs.values()) if isinstance(arg, Tensor)]
    return len(set(map(id, tensors))) < len(tensors)


def survives_the_host(args: tuple[Any, ...]) -> bool:
    """`save_on_cpu` brings each tensor back contiguous, and other strides can give other bits."""
    tensors = [arg for arg in args if isinstance(arg, Tensor)]
    are_dense = all(is_plain(t) and t.stride() == _contiguous(t.shape) for t in tensors)
    return are_dense and not repeats_a_tensor(args, {})


def _contiguous(shape: torch.Size) -> tuple[int, ...]:
    return tuple(shape[dim + 1 :].numel() for dim in range(len(shape)))


def their_checkpoints(model: nn.Module) -> Iterator[tuple[Slot, Callable[..., Any]]]:
    """Each with a plain call to take its place, so that the model still leaves out its cache.

    Reentrant ones stay: they sum gradients in another order than plain code does.
    """
    for own, name in itertools.product(map(vars, model.modules()), _THEIR_NAMES):
        theirs = own.get(key := f"_{name}_func")
        is_reentrant = isinstance(theirs, functools.partial) and (
            theirs.keywords.get("use_reentrant") is not False
        )
        if theirs and any(map(own.get, _THEIR_NAMES)) and not is_reentrant:
            yield Slot(own, key, theirs), _plainly


def _plainly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)
