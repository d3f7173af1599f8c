"""One call in which ops are deferred, in the forward and again in its autograd nodes."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from cost_models.call import Call

from ...devices import planned_device
from ...introspect.ops import OPS, OpInfo, changes_under_a_mode
from ...introspect.tensors import described, find_tensors, is_bare, map_items, tensors_in
from ...ir.names import node_name
from ...torch_compat.autograd import (
    autograd_nodes,
    current_backward,
    in_a_custom_forward,
    in_backward,
    next_sequence_number,
    running_node,
    sequence_number,
)
from ...torch_compat.modes import (
    DispatchMode,
    composite_kernel,
    has_dispatch_mode,
    without_function_modes,
    without_subclass_functions,
)
from ...torch_compat.tensors import base_of, handles_dispatch
from .deferred import Content, Deferred, compute, made_real
from .forms import filled_in
from .likelihood import reduced, unreduced
from .nodes import passes_gradients_on
from .sources import THREAD, Forward, Source
from .steps import Result, Site, Situation, Step, defer, waits

Starts = Callable[[OpInfo, list[Tensor]], bool]
"""Whether an op on these real tensors may be deferred."""

_MARK = "planner_rows"
# These hand out a tensor's memory, which no op would show.
_NEED_MEMORY = {"data_ptr", "untyped_storage", "storage", "numpy", "tolist", "share_memory_"}
_NEED_MEMORY |= {"__array__", "__dlpack__", "__deepcopy__", "__reduce_ex__", "__repr__"}
# For a subclass, torch takes other formulas for their derivatives.
_NEED_PLAIN_TENSORS = {"prod", "cumprod", "det", "logdet", "slogdet"}


class _Open(threading.local):
    region: Region | None = None


_OPEN = _Open()


def open_region() -> Region | None:
    region = _OPEN.region
    return region if region and region.backward == current_backward() else None


class Region:
    def __init__(self, site: Site, forward: Forward, starts: Starts | None = None) -> None:
        self.site, self.forward, self._starts = site, forward, starts
        self.backward, self._first_node = current_backward(), next_sequence_number()
        self._numbers: set[int] = set()
        """Of the autograd nodes whose ops were deferred."""
        self._gates: dict[Tensor, Tensor] = {}
        self.gradients: weakref.WeakSet[Content] = weakref.WeakSet()

    def run(self, work: Callable[[], Any], has_mode: bool = True) -> Any:
        """Without the mode, only ops on tensors that are deferred already are seen."""
        try:
            with self.opened(has_mode and self._starts is not None):
                result = work()
        finally:
            self._gates, self._starts = {}, None
        if self._numbers:
            with without_function_modes():
                self._hook(find_tensors(result))
        return result

    @contextmanager
    def opened(self, has_mode: bool) -> Iterator[None]:
        outer, _OPEN.region = _OPEN.region, self
        try:
            with _Mode().pushed() if has_mode else nullcontext():
                yield
        finally:
            _OPEN.region = outer

    def gated(self, tensor: Tensor) -> Tensor:
        """A weight's gradient then waits until the nodes that are made from now on have run."""
        with without_function_modes():
            is_trained = tensor.requires_grad and torch.is_grad_enabled()
            if not (is_trained and is_bare(tensor) and isinstance(base_of(tensor), nn.Parameter)):
                return tensor
            if tensor not in self._gates and _MARK not in getattr(tensor.grad_fn, "metadata", ()):
                gate = self._gates[tensor] = _RowsGate.apply(tensor, self)
                gate.grad_fn.metadata[_MARK] = None
        return self._gates.get(tensor, tensor)

    def _hook(self, outputs: Iterable[Tensor]) -> None:
        """A gradient stays deferred through these nodes and through views, and no further."""
        nodes = autograd_nodes(outputs, self._first_node)
        own = [node for node in nodes if sequence_number(node) in self._numbers]
        own = [node for node in own if _MARK not in node.metadata]
        for node in own:
            node.metadata[_MARK], mode = self, _Mode(self.forward.is_traced)
            node.register_prehook(mode.before_node)
            node.register_hook(mode.after_node)
        for node in own:
            for parent, _ in node.next_functions:
                if parent is None or _MARK in parent.metadata:
                    continue
                if passes_gradients_on(type(parent).__name__):
                    parent.metadata[_MARK] = self
                    own.append(parent)
                else:
                    parent.metadata[_MARK] = None
                    parent.register_prehook(_real_gradients)

    @staticmethod
    def call_on(content: Content, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a torch function that is given a deferred tensor."""
        name = getattr(func, "__name__", "")
        with without_subclass_functions():
            if name == "__get__":
                return func(*args, **kwargs)
            if name in _NEED_MEMORY and isinstance(args[0], Deferred):
                return func(args[0].computed(), *args[1:], **kwargs)
            is_backward = func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
            if not is_backward and (
                name.removeprefix("linalg_") in _NEED_PLAIN_TENSORS
                or changes_under_a_mode(func, args, kwargs)
            ):
                args, kwargs = made_real((args, kwargs))
            if open_region() or in_a_custom_forward() or not content.forward.can_defer():
                return func(*args, **kwargs)
            return Region(content.site, content.forward).run(lambda: func(*args, **kwargs))

    @staticmethod
    def dispatch(op: Any, args: Any, kwargs: dict[str, Any], may_start: bool = False) -> Any:
        if torch.is_inference_mode_enabled() and (kernel := composite_kernel(op)):
            with without_function_modes(), _Mode().pushed() if may_start else nullcontext():
                return kernel(*args, **kwargs)
        info = OPS[op]
        if info.is_view and not (args and isinstance(args[0], Deferred)):
            return op(*args, **kwargs)
        with without_function_modes():
            if info.is_view:
                return args[0].viewed(op, args[1:], kwargs)
            region, is_backward = open_region(), False
            if not region and in_backward() and not torch.is_grad_enabled():
                region, is_backward = getattr(running_node(), "metadata", {}).get(_MARK), True
            call = _Call(op, info, args, kwargs)
            if region and (made := region._deferred(call, is_backward, may_start)):  # noqa: SLF001
                return made[0]
            return call.run_whole(is_backward)

    def _deferred(self, own: _Call, is_backward: bool, may_start: bool) -> list[Any]:
        """What the op returns, or nothing if it has to run whole."""
        tensors, info = own.tensors, own.info
        if not is_backward:
            may_start = bool(may_start and self._starts and self._starts(info, tensors))
        waiting = [content for content in own.contents if isinstance(content.value, Result)]
        if not (may_start or waiting) or not all(map(_is_usable, tensors)) or not tensors:
            return []
        site = min([self.site, *(each.site for each in waiting)], key=lambda each: each.is_exact)
        home = max(tensors, key=Tensor.dim)
        situation = Situation(site, planned_device(home), is_backward, may_start)
        call = Call(own.op, info.name, described(own.args), described((*own.kwargs.items(),)), ())
        by_row = unreduced(call, situation.device, site.is_exact)
        step = defer(by_row or call, own.pending(), situation, lambda at: self._source(tensors[at]))
        if step is None:
            return []
        if not is_backward:
            self.site = site
            self._numbers.add(next_sequence_number() - 1)
        if info.written:
            own.args[0].content.value = step.results[0]
            return [own.args[0]]
        made = self._results(step, info, situation, home.device, 1 if by_row else None)
        if by_row:
            with self.forward.computing():
                args = [None, *map_items(Deferred, Deferred.computed, own.args[1:])]
                return [reduced(own.op, args, made[0])]
        return [filled_in(step.form.returns, made)]

    def _source(self, tensor: Tensor) -> Source:
        return self.forward.source(tensor.computed() if isinstance(tensor, Deferred) else tensor)

    def _results(
        self, step: Step, info: OpInfo, situation: Situation, device: torch.device, due: int | None
    ) -> list[Tensor]:
        """With `due`, only that many, and those are computed at once."""
        results = step.results[:due]
        contents = [Content(result, self, device) for result in results]
        for content in contents:
            content.site = situation.site
        if situation.is_backward:
            self.gradients.update(contents)
        elif recorder := self.forward.recorder:
            key, choices = recorder.name_deferred(info)
            for position in (at for at in choices if at < len(contents) and not due):
                name = node_name(recorder.scopes.current, key, position)
                contents[position].planned = name, choices[position]
        pairs = zip(results, contents, strict=True)
        compute([content for result, content in pairs if due or not waits(result, situation)])
        return [
            content.value.tensor()
            if isinstance(content.value, Source)
            else content.tensor(spec.shape, spec.stride, 0, spec.dtype)
            for content, spec in zip(contents, (result.spec for result in results), strict=True)
        ]


def _is_usable(tensor: Tensor) -> bool:
    return isinstance(tensor, Deferred) or (is_bare(tensor) and not tensor.is_meta)


class _Call:
    def __init__(self, op: Any, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> None:
        self.op, self.info, self.args, self.kwargs = op, info, args, kwargs
        self.tensors = tensors_in((*args, *kwargs.values()))
        self.contents = [t.content for t in self.tensors if isinstance(t, Deferred)]

    def pending(self) -> list[tuple[Result, int] | None]:
        return [
            (t.content.value, int(t.storage_offset()))
            if isinstance(t, Deferred) and isinstance(t.content.value, Result)
            else None
            for t in self.tensors
        ]

    def run_whole(self, is_backward: bool) -> Any:
        if not self.contents:
            return self.op(*self.args, **self.kwargs)
        for content in () if is_backward else self.contents:
            self._note_a_departure(content)
        compute(self.contents)
        given: dict[int, Tensor] = {}

        def real(tensor: Deferred) -> Tensor:
            given[id(found := tensor.computed())] = tensor
            return found

        values = map_items(Deferred, real, (*self.args, *self.kwargs.values()))
        args, kwargs = values[: len(self.args)], values[len(self.args) :]
        result = self.op(*args, **dict(zip(self.kwargs, kwargs, strict=True)))
        return given.get(id(result), result)  # An in-place op returns its own argument.

    def _note_a_departure(self, content: Content) -> None:
        site, value, recorder = content.site, content.value, content.forward.recorder
        is_expected = site.tokens or self.info.label in site.whole
        if recorder and isinstance(value, Result) and not is_expected:
            why = f"The loss is not sliced, since {self.info.label} needs all of its rows"
            recorder.tape.departures[why] = value.spec.dense_bytes


class _Mode(DispatchMode):
    """It shows the ops on real tensors too."""

    def __init__(self, other_modes: int = 0) -> None:
        super().__init__()
        self._other_modes, self._is_pushed = other_modes, False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(kind is not Deferred and handles_dispatch(kind) for kind in types):
            return NotImplemented
        if THREAD.is_computing:
            return op(*args, **kwargs or {})
        return Region.dispatch(op, args, kwargs or {}, may_start=True)

    def before_node(self, gradients: Any) -> None:
        """If the node raises, the engine puts the thread's modes back itself."""
        self._is_pushed = has_dispatch_mode() <= self._other_modes and not torch.is_grad_enabled()
        if self._is_pushed:
            self.push()

    def after_node(self, *gradients: Any) -> None:
        if self._is_pushed:
            self.pop_from_under_others()


def _real_gradients(gradients: tuple[Tensor | None, ...]) -> Any:
    if not (deferred := [each for each in gradients if isinstance(each, Deferred)]):
        return None
    compute(each.content for each in deferred)
    return tuple(map_items(Deferred, Deferred.computed, gradients))


class _RowsGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, region: Region) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.region = region
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        compute(sorted(_waiting(ctx.region), key=lambda content: content.value.step.order))
        return gradient.computed() if isinstance(gradient, Deferred) else gradient, None


def _waiting(region: Region) -> list[Any]:
    return [content for content in region.gradients if isinstance(content.value, Result)]
