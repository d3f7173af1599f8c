"""`planner.sliced_loss`, for a loss that is computed outside the model."""

from collections.abc import Callable
from typing import Any

from torch import nn
from torch.overrides import TorchFunctionMode

from .kernel import Source, default_rows, sliced, sliced_if_untrained, why_not_sliced
from .match import Origins, loss_call


class SlicedLoss(nn.Module):
    """A loss function, with each cross-entropy in it sliced."""

    def __init__(self, loss_fn: Callable[..., Any]) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with _Slicing():
            return self.loss_fn(*args, **kwargs)


class _Slicing(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._origins = Origins(Source.of)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if call := loss_call(func, args, kwargs):
            links = self._origins.take(call)
            if (loss := sliced_if_untrained(call, None)) is not None:
                return loss
            if call.is_trained and not why_not_sliced(call, links):
                return sliced(call, links, default_rows(len(call.scores)))
        result = func(*args, **kwargs)
        self._origins.note(func, args, kwargs, result)
        return result
