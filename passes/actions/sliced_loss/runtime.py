"""Slice the losses that a plan names, in training and in evaluation."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ...introspect.scopes import Scopes
from ...introspect.tensors import find_tensors
from ...ir.names import module_in, module_of, node_name, split_name
from ...ir.transforms import CallHandler, Installed
from ...runtime.interceptor import SwitchedMode
from ...runtime.recorder import Recorder
from ...torch_compat.tensors import map_tensors
from .deferred import Deferred, DeferredUpcast, is_upcast, made_real
from .kernel import Source, default_rows, sliced, sliced_if_untrained, why_not_sliced
from .match import LABEL, LossCall, Origins, loss_call


class Slicing(NamedTuple):
    rows: int | None
    classes: int
    links: int
    """How many of the upcast and the `log_softmax` before the loss each slice redoes."""


class SlicedLosses(Installed):
    def __init__(self, slicings: Mapping[str, Slicing], upcasts: Mapping[str, str]) -> None:
        """Both go by the name of the loss."""
        self.slicings, self.needs_recorder = slicings, bool(slicings)
        self.spared = {node: slicings[loss] for loss, node in upcasts.items() if loss in slicings}
        """The upcasts that are never made."""
        self.counted = [split_name(node)[0] for node in self.spared]

    def call_handler(self, recorder: Recorder) -> CallHandler:
        return _InTraining(self, recorder)

    def around_evaluation(
        self, model: nn.Module, paths: Callable[[], Mapping[int, str]]
    ) -> AbstractContextManager[None]:
        """Such a forward saves nothing, but its loss is as large as in training."""
        if not self.slicings:
            return nullcontext()
        return _InEvaluation(self, Scopes(paths())).following(model)

    def after_forward(self, output: Any, inputs: Any) -> Any:
        may_have_deferred = self.spared and not torch.is_grad_enabled()
        if may_have_deferred and any(isinstance(t, Deferred) for t in find_tensors(output)):
            return map_tensors(made_real, output)
        return output


class _InTraining:
    """No cross-entropy is recorded, whether it is sliced or not."""

    def __init__(self, losses: SlicedLosses, recorder: Recorder) -> None:
        self._losses, self._scopes, self._departures = (
            losses,
            recorder.scopes,
            recorder.tape.departures,
        )
        self._pause_recorder = recorder.paused
        classes = {slicing.classes for slicing in losses.slicings.values() if slicing.links}
        self._origins = Origins(Source.of, classes)

    def __call__(
        self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], run: Callable[[], Any]
    ) -> Any:
        if call := loss_call(func, args, kwargs):
            with self._pause_recorder():
                return run() if (loss := self._sliced(call)) is None else loss
        may_spare = (
            self._losses.spared and torch.is_grad_enabled() and is_upcast(func, args, kwargs)
        )
        result = self._deferred_upcast(args[0]) if may_spare else None
        result = run() if result is None else result
        self._origins.note(func, args, kwargs, result)
        return result

    def _deferred_upcast(self, logits: Tensor) -> Tensor | None:
        name = node_name(self._scopes.current, self._scopes.next_op("to_copy"))
        if name not in self._losses.spared:
            return None
        self._scopes.name_op("to_copy")
        on_read = partial(
            self._departures.update, {f"{name} is read by more than the loss": 4 * logits.numel()}
        )
        with self._pause_recorder():
            return DeferredUpcast.apply(logits, on_read)

    def _sliced(self, call: LossCall) -> Any:
        links, scopes = self._origins.take(call), self._scopes
        name = node_name(scopes.current, scopes.name_op(LABEL))
        slicing = self._losses.slicings.get(name)
        if slicing is None or not call.is_trained:
            return None
        links = links[: slicing.links]
        if refusal := why_not_sliced(call, links):
            self._departures[f"{name} is not sliced, since {refusal}"] = 0
            return None
        if len(links) < slicing.links:
            self._departures[f"{name} gets its logits by another way than in the sample"] = 0
        return sliced(call, links, slicing.rows or default_rows(len(call.scores)))


class _InEvaluation(SwitchedMode):
    def __init__(self, losses: SlicedLosses, scopes: Scopes) -> None:
        super().__init__()
        self._scopes = scopes
        self._losses = {module_in(name): slicing for name, slicing in losses.slicings.items()}
        self._upcasts = {module_in(name): each.classes for name, each in losses.spared.items()}

    @contextmanager
    def following(self, root: nn.Module) -> Iterator[None]:
        try:
            with self._scopes.following(self._follow, root):
                self._follow()
                yield
        finally:
            self.set(False)

    def _follow(self) -> None:
        module = module_of(self._scopes.current)
        self.set(module in self._losses or module in self._upcasts)

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        module = module_of(self._scopes.current)
        if module in self._losses and (call := loss_call(func, args, kwargs)):
            if (loss := sliced_if_untrained(call, self._losses[module].rows)) is not None:
                return loss
        elif is_upcast(func, args, kwargs) and self._upcasts.get(module) in args[0].shape[1:]:
            return DeferredUpcast.apply(args[0], lambda: None)
        return func(*args, **kwargs)
