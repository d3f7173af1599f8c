"""`planner.sliced_loss`, for a loss that is computed outside the model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from ...introspect.ops import OpInfo, changes_under_a_mode
from ...introspect.tensors import find_tensors, tensors_in
from ...torch_compat.autograd import in_a_custom_forward
from ...torch_compat.modes import without_function_modes
from .calls import call_in_a_loss
from .deferred import Deferred, made_real
from .regions import open_region
from .sources import Forward
from .steps import Site

SLICES = 32
# Work on anything narrower is deferred only from a softmax on.
_WIDE = 256
_OVER_CLASSES = ("softmax", "log_softmax", "logsumexp")


class SlicedLoss(nn.Module):
    """A loss function, with its row-wise work on the logits done in slices."""

    def __init__(self, loss_fn: Callable[..., Any]) -> None:
        super().__init__()
        self.loss_fn = loss_fn

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        forward = Forward(None, is_planned=False)
        with _Slicing(forward, (args, kwargs)):
            loss = self.loss_fn(*args, **kwargs)
        loss = made_real(loss, lambda content: content.forward is forward)
        forward.end()
        return loss


class _Slicing(TorchFunctionMode):
    def __init__(self, forward: Forward, given: Any) -> None:
        super().__init__()
        own = (t for t in find_tensors(given) if t.is_floating_point() and not t.is_nested)
        logits = max((t for t in own if t.dim() > 1), key=Tensor.numel, default=None)
        self._forward = forward
        self._width = logits.shape[-1] if logits is not None and logits.shape[-1] >= _WIDE else 0

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        with without_function_modes():
            site = self._site_for(func, args, kwargs)
        if site and not (open_region() or in_a_custom_forward()) and self._forward.can_defer():
            return call_in_a_loss(site, self._forward, _anywhere, func, args, kwargs)
        return func(*args, **kwargs)

    def _site_for(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Site | None:
        tensors, name = tensors_in((*args, *kwargs.values())), getattr(func, "__name__", "")
        tensors = [t for t in tensors if not t.is_nested and t.dim() > 1]
        if not tensors or name == "__get__" or changes_under_a_mode(func, args, kwargs):
            return None
        if deferred := [t for t in tensors if isinstance(t, Deferred)]:
            return deferred[0].content.site
        first, dim = tensors[0], kwargs.get("dim", args[1] if len(args) > 1 else None)
        if func is F.cross_entropy:
            width = first.shape[1]
        elif name in _OVER_CLASSES and isinstance(dim, int):
            width = first.shape[dim % first.dim()]
        elif name in ("float", "to", "type") and first.is_floating_point():
            width = self._width or first.shape[1]
        else:
            width = self._width
        elements = max((t.numel() for t in tensors if width in t.shape[1:]), default=0)
        return Site(-(-elements // (width * SLICES)), True, width) if elements else None


def _anywhere(info: OpInfo, tensors: list[Tensor]) -> bool:
    return True
