"""`sliced_loss`: the saving of a sliced cross-entropy, for a loss outside the model."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from passes.errors import PlannerError
from passes.losses.slicer import SlicedLoss


def sliced_loss(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    """`loss_fn` with the same results, but with each cross-entropy recomputed slice by slice.

    Use the returned function in training, and pass it to `optimize` so that the plan counts on it.
    """
    if not callable(loss_fn):
        raise PlannerError(f"loss_fn must be callable, not {type(loss_fn).__name__}.")
    return SlicedLoss(loss_fn)
