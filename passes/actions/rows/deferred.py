"""A tensor that is computed only when something needs all of it.

It sits below autograd. So the graph is the usual one, with the same order of sums, and backward's
formulas are deferred like any other op.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...introspect.ops import OPS
from ...introspect.tensors import DATA, find_tensors, map_items
from ...ir.actions import Choice
from ...torch_compat.modes import Unobserved, without_function_modes
from ...torch_compat.tensors import Composed, map_tensors, wrapper_subclass
from .program import Program, programs_for
from .sources import Forward, Source
from .steps import Result, Site

if TYPE_CHECKING:
    from .regions import Region


class Content:
    """What a deferred tensor and its views have in the place of a storage."""

    def __init__(self, result: Result, region: Region, device: torch.device) -> None:
        self.value: Result | Source = result
        self.site: Site = region.site
        self.forward: Forward = region.forward
        self.kind, self.device = type(region), device
        self.planned: tuple[str, Choice] | None = None
        """Its node, and what the plan does with that once it is real."""

    def tensor(self, shape: Any, stride: Any, offset: int, dtype: torch.dtype) -> Deferred:
        tensor = wrapper_subclass(Deferred, shape, stride, offset, dtype=dtype, device=self.device)
        tensor.content = self
        return tensor


def compute(contents: Iterable[Content]) -> None:
    """All that are still deferred, together."""
    waiting = {each.value: each for each in contents if isinstance(each.value, Result)}
    for results, program, sources in programs_for(waiting):
        forward = waiting[results[0]].forward
        with forward.computing():
            tensors = [source.unchanged() for source in sources]
            made = program.run(*tensors)
            for position, (result, tensor) in enumerate(zip(results, made, strict=True)):
                content = waiting[result]
                content.value = forward.own(tensor)
                if content.planned and (recorder := content.forward.recorder):
                    replay = functools.partial(_one_result, program, position)
                    recorder.tape.adopt(replay, tuple(tensors), {}, tensor, *content.planned, _COPY)


# A replay has to be like some op, and a copy has nothing special about it.
_COPY = OPS[torch.ops.aten.clone.default]


def _one_result(program: Program, position: int, *sources: Tensor) -> Tensor:
    return program.run(*sources)[position]


class Deferred(Composed):
    content: Content

    def parts(self) -> list[Tensor]:
        value = self.content.value
        sources = [value] if isinstance(value, Source) else programs_for([value])[0][2]
        return [source.saved for source in sources if isinstance(source.saved, Tensor)]

    def computed(self) -> Tensor:
        """The same elements, outside autograd's graph."""
        compute([content := self.content])
        assert isinstance(content.value, Source)
        with without_function_modes():
            whole = content.value.tensor()
            return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def viewed(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        content, dtype = self.content, self.dtype
        with Unobserved():
            meta = torch.empty(0, dtype=dtype, device="meta")
            meta.set_(meta.untyped_storage(), self.storage_offset(), self.shape, self.stride())
            views = op(meta, *args, **kwargs)
        if not all(v.dtype is dtype and not v.is_neg() for v in find_tensors(views)):
            return op(self.computed(), *args, **kwargs)

        def wrapped(view: Tensor) -> Tensor:
            return content.tensor(view.shape, view.stride(), int(view.storage_offset()), dtype)

        return map_items(Tensor, wrapped, [views])[0]

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return _first(args, kwargs).content.kind.dispatch(op, args, kwargs or {})

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        content = _first(args, kwargs).content
        return content.kind.call_on(content, func, args, kwargs or {})


def _first(args: Any, kwargs: Any) -> Deferred:
    return next(t for t in find_tensors((args, kwargs)) if isinstance(t, Deferred))


class _RowsExit(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Deferred) -> Tensor:
        ctx.set_materialize_grads(False)
        return DATA.__get__(tensor.computed())  # A view could not be written to in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def made_real(tree: Any, is_due: Callable[[Content], bool] = lambda _: True) -> Any:
    """With plain tensors, in autograd's graph, in the place of deferred ones."""
    due = {id(t): t for t in find_tensors(tree) if isinstance(t, Deferred) and is_due(t.content)}
    if not due:
        return tree
    compute(tensor.content for tensor in due.values())
    with without_function_modes():
        real = {key: _RowsExit.apply(tensor) for key, tensor in due.items()}
    return map_tensors(lambda tensor: real.get(id(tensor), tensor), tree)
