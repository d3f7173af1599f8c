"""Recognise cross-entropy among Python's calls, and follow its input back to the logits."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.nn import functional as F

from ...devices import planned_device
from ...introspect.tensors import is_bare
from ...torch_compat.tensors import base_of, version_of
from .deferred import Deferred

LABEL = "cross_entropy"

_SIGNATURES: dict[Any, inspect.Signature] = {
    func: inspect.signature(func) for func in (F.cross_entropy, F.nll_loss)
}
_CASTS = {"float", "to", "type"}

Held = TypeVar("Held")


@dataclass(frozen=True)
class LossCall:
    scores: Tensor
    target: Tensor
    weight: Tensor | None
    ignore_index: int
    reduction: str
    label_smoothing: float
    takes_logits: bool
    """False for `nll_loss`, whose scores are log-probabilities already."""
    is_legacy: bool

    @property
    def is_trained(self) -> bool:
        return self.scores.requires_grad and torch.is_grad_enabled()

    @property
    def refusal(self) -> str | None:
        """Why it cannot be sliced with the same bits."""
        scores, target, weight = self.scores, self.target, self.weight
        if not all(_is_usable(t) for t in (scores, target, weight) if t is not None):
            return "it works on a sparse or subclassed tensor"
        if target.dtype is not torch.int64 or target.shape != scores.shape[:1] + scores.shape[2:]:
            return "its target is not one class index for each row"
        if scores.dim() < 2 or len(scores) < 4:
            return "it has too few rows to slice"
        if weight is not None and (weight.requires_grad or weight.shape != scores.shape[1:2]):
            return "its class weights are not a constant vector"
        if self.is_legacy or self.reduction not in ("none", "sum", "mean"):
            return "its reduction is given in a deprecated form"
        if not 0 <= self.label_smoothing <= 1:
            return "its label smoothing is out of range"
        return planned_device(scores).why_not_sliced(weight is not None, self.label_smoothing > 0)

    @property
    def aligned_rows(self) -> int:
        return planned_device(self.scores).aligned_rows(self.scores.shape[1:].numel())


def _is_usable(tensor: Tensor) -> bool:
    return is_bare(tensor) or isinstance(tensor, Deferred)


def loss_call(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> LossCall | None:
    if func is not F.cross_entropy and func is not F.nll_loss:
        return None
    bound = _SIGNATURES[func].bind(*args, **kwargs)
    bound.apply_defaults()
    given = bound.arguments
    return LossCall(
        scores=given["input"],
        target=given["target"],
        weight=given["weight"],
        ignore_index=given["ignore_index"],
        reduction=given["reduction"],
        label_smoothing=given.get("label_smoothing", 0.0),
        takes_logits=func is F.cross_entropy,
        is_legacy=given["size_average"] is not None or given["reduce"] is not None,
    )


@dataclass(frozen=True)
class Link(Generic[Held]):
    """An upcast or a `log_softmax` on the way to a loss, which a slice can redo for itself."""

    source: Held
    is_softmax: bool
    dtype: torch.dtype
    node: Any
    """Its autograd node, which the sliced loss bypasses."""
    earlier: Link[Held] | None
    result: weakref.ref[Tensor]
    version: int
    source_dtype: torch.dtype
    source_is_contiguous: bool
    classes_dim: int | None

    def chain(self) -> list[Link[Held]]:
        """From this link back to the logits."""
        return [self, *(self.earlier.chain() if self.earlier else ())]


class Origins(Generic[Held]):
    """Remembers the latest link. `hold(source, result)` gives what to keep of its source."""

    def __init__(
        self, hold: Callable[[Tensor, Tensor], Held], classes: set[int] | None = None
    ) -> None:
        """Given `classes`, only tensors with a dimension of such a size are noted."""
        self._hold, self._classes = hold, classes
        self._latest: Link[Held] | None = None

    def note(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(func, "__name__", "")
        is_softmax = name == "log_softmax"
        if not (is_softmax or name in _CASTS) or not args or not isinstance(result, Tensor):
            return
        source = args[0]
        if (
            result is source
            or not result.requires_grad
            or not (is_bare(source) and _is_usable(result))
        ):
            return
        if source.device != result.device or (
            self._classes is not None and self._classes.isdisjoint(result.shape[1:])
        ):
            return
        dim = (args[1] if len(args) > 1 else kwargs.get("dim")) if is_softmax else None
        if isinstance(dim, int) if is_softmax else result.element_size() > source.element_size():
            earlier = self._link_to(source) if is_softmax else None
            self._latest = Link(
                source=self._hold(source, result),
                is_softmax=is_softmax,
                dtype=result.dtype,
                node=result.grad_fn,
                earlier=earlier if earlier and not earlier.is_softmax else None,
                result=weakref.ref(result),
                version=version_of(result),
                source_dtype=source.dtype,
                source_is_contiguous=source.is_contiguous(),
                classes_dim=None if dim is None else dim % result.dim(),
            )

    def take(self, call: LossCall) -> list[Link[Held]]:
        """The links from the loss back to its logits. `nll_loss` needs one to be of use."""
        link, self._latest = self._link_to(call.scores), None
        if link is None or link.is_softmax == call.takes_logits:
            return []
        result, scores = link.result(), call.scores
        if (
            link.is_softmax
            and result is not None
            and (result is not scores or link.classes_dim != 1)
        ):
            over_last = link.classes_dim == result.dim() - 1 and scores.dim() == 2
            if not (over_last and scores.shape[1] == result.shape[-1]):
                return []
        chain = link.chain()
        if result is not scores and not chain[-1].source_is_contiguous:
            return chain[:1] if link.source_is_contiguous else []
        return chain

    def _link_to(self, tensor: Tensor) -> Link[Held] | None:
        """The latest link, if this is its untouched result or a reshape of that."""
        link = self._latest
        result = link.result() if link else None
        if not link or result is None or base_of(tensor) is not result:
            return None
        untouched = version_of(result) == link.version and not result.retains_grad
        is_reshape = tensor.is_contiguous() and result.is_contiguous() and link.source_is_contiguous
        whole = tensor is result or (is_reshape and tensor.numel() == result.numel())
        return link if untouched and whole else None
