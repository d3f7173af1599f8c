"""Say when a model is not on the device that was planned, or trains past its planned forward."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from torch import Tensor, nn

from ..devices import device_of
from ..introspect.user_code import Warner
from ..ir.plan import PlanData
from ..patches import remove_hooks
from ..torch_compat.modes import without_function_modes
from ..torch_compat.tensors import version_of

_WATCHED = 3


class CoverageWatch:
    def __init__(self, plan: PlanData) -> None:
        self._plan, self._warner = plan, Warner()
        self._handles: list[Any] = []
        self._versions: dict[int, int] | None = None
        """Of the watched weights, at their first backward since the last planned forward."""
        self.close = weakref.finalize(self, remove_hooks, self._handles)

    def compare(self, model: nn.Module) -> None:
        """Other differences show in the step's memory, which the monitor measures."""
        planned, parameters = self._plan.assumptions.device, list(model.parameters())
        is_placed = parameters and not parameters[0].is_meta
        if is_placed and (actual := device_of(parameters).kind.name) != planned:
            self._warner.warn(
                "device",
                f"The plan is for {planned}, and this model has {actual}, so the step may exceed "
                "the budget. Change the model's device before apply, or plan again.",
            )

    def watch(self, model: nn.Module) -> None:
        """A few weights tell of each backward, whichever method led to it."""
        trained = [p for p in model.parameters() if p.requires_grad and p.is_leaf]
        reference = weakref.ref(self)

        def hook(parameter: Tensor) -> None:
            if watch := reference():
                with without_function_modes():
                    watch.on_backward(parameter)

        for parameter in trained[:: 1 + len(trained) // _WATCHED] + trained[-1:]:
            self._handles.append(parameter.register_post_accumulate_grad_hook(hook))

    def on_forward(self) -> None:
        self._versions = {}

    def on_backward(self, parameter: Tensor) -> None:
        version, seen = version_of(parameter), self._versions
        # After a planned forward, more backwards may follow until the weights have moved.
        if seen is None or seen.setdefault(id(parameter), version) != version:
            self._warner.warn(
                "method",
                "The model is training without a call of its forward, which is all that the plan "
                "covers, so the step may exceed the budget. Plan and call a module whose forward "
                "runs this code.",
            )


IS_COVERED: ContextVar[bool] = ContextVar("is_covered", default=False)
"""What runs now is part of a larger step, which is being traced or has a plan."""


@contextmanager
def covered() -> Iterator[None]:
    token = IS_COVERED.set(True)
    try:
        yield
    finally:
        IS_COVERED.reset(token)
