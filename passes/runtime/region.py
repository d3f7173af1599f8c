"""A `torch.utils.checkpoint` region whose function replays the tape instead of the user's code.

A region is one dropped save with every dropped node that leads to it. It need not match a module.
`checkpoint` costs about half a millisecond, so where a plan's replays are short, only the heaviest
get a region and the rest are played straight from the unpack hook.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .replay import rebuild
from .values import Value, View


class _Save(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensor: Tensor) -> Tensor:
        ctx.save_for_backward(tensor)
        return anchor.new_empty(0)


class Region:
    """The node that it makes is not part of the model's graph, so gradients sum as before."""

    __slots__ = ("_output",)

    def __init__(self, value: Value, view: View) -> None:
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        placeholder = [anchor.detach()]

        def body() -> Tensor:
            # The forward has already run, so the first call has nothing to compute.
            tensor = placeholder.pop() if placeholder else rebuild(value, view)
            return _Save.apply(anchor, tensor)

        # The tape restores random state op by op, and compares values instead of shapes.
        self._output = checkpoint(
            body, use_reentrant=False, preserve_rng_state=False, determinism_check="none"
        )

    def replay(self) -> Tensor:
        # It enters and leaves autocast, which as the outermost would clear the user's casts.
        torch.autocast_increment_nesting()
        try:
            return self._output.grad_fn.saved_tensors[0]
        finally:
            torch.autocast_decrement_nesting()
