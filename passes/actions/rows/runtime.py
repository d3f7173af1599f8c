"""Slice the losses and tile the modules that a plan names, in training and in evaluation."""

import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from ...introspect.modules import named_modules
from ...introspect.ops import changes_under_a_mode
from ...introspect.scopes import Scopes
from ...introspect.tensors import tensors_in
from ...ir.names import module_in, module_of, node_name
from ...ir.transforms import CallHandler, Installed
from ...patches import replaced
from ...runtime.interceptor import SwitchedMode
from ...runtime.recorder import Recorder
from ...torch_compat.autograd import in_a_custom_forward
from ...torch_compat.compiler import is_under_the_compiler, passed_over
from ...torch_compat.modes import without_function_modes
from ...torch_compat.modules import forward_slot
from .calls import call_in_a_loss, call_in_tiles
from .deferred import made_real
from .nodes import is_cross_entropy
from .regions import open_region
from .sources import Forward
from .steps import Site

Loss = tuple[Site, frozenset[str]]
"""With the ops that deferring starts from, each as `module:op`."""


@dataclass
class _Running:
    recorder: Callable[[], Recorder | None]
    forward: Forward | None = None

    def end_forward(self) -> None:
        forward, self.forward = self.forward, None
        if forward:
            forward.end()


class InstalledRows(Installed):
    def __init__(self, losses: Sequence[Loss], tiles: Mapping[str, int]) -> None:
        """`tiles` has the rows in a tile, by module."""
        self._tiles, self._running = tiles, weakref.WeakKeyDictionary[Scopes, _Running]()
        self._losses: dict[str, list[Loss]] = {}
        for loss in losses:
            for module in set(map(module_in, loss[1])):
                self._losses.setdefault(module, []).append(loss)
        self.intercepted, self.needs_recorder = list(self._losses), bool(losses or tiles)

    def around_forward(self, model: nn.Module) -> AbstractContextManager[None]:
        named = named_modules(model) if self._tiles else {}
        modules = ((named[path], rows) for path, rows in self._tiles.items() if path in named)
        return replaced(
            (forward_slot(m), partial(self._tiled, rows, m, m.forward)) for m, rows in modules
        )

    def call_handler(self, recorder: Recorder) -> CallHandler:
        running = self._running[recorder.scopes] = _Running(weakref.ref(recorder))
        recorder.before_rest.append(running.end_forward)

        def handle(func: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
            with recorder.paused() if is_cross_entropy(func) else nullcontext():
                return self.call(func, args, kwargs, run)

        return handle

    @contextmanager
    def around_evaluation(
        self, model: nn.Module, paths: Callable[[], Mapping[int, str]]
    ) -> Iterator[None]:
        """Such a forward saves nothing, but its loss is as large as in training."""
        if not self.needs_recorder:
            yield
            return
        scopes, mode = Scopes(paths()), _InEvaluation(self)
        running = self._running[scopes] = _Running(lambda: None)

        def follow() -> None:
            mode.set(module_of(scopes.current) in self._losses)

        try:
            with scopes.following(follow, model):
                follow()
                yield
        finally:
            mode.set(False)
            scopes.rest()
            running.end_forward()

    def on_output(self, output: Any) -> Any:
        """Only a tiled head's logits are left for whoever reads them."""
        if not ((here := self._here()) and here[1].forward):
            return output
        return made_real(output, lambda content: content.site.is_exact)

    def _here(self) -> tuple[Scopes, _Running] | None:
        thread = threading.get_ident()
        return next((own for own in list(self._running.items()) if own[0].thread == thread), None)

    def _forward(self) -> Forward | None:
        """The one that is running, if an op may be deferred here and now."""
        if not (here := self._here()) or open_region() or in_a_custom_forward():
            return None
        forward = here[1].forward = here[1].forward or Forward(here[1].recorder())
        return forward if forward.can_defer() else None

    def call(self, func: Any, args: Any, kwargs: dict[str, Any], run: Callable[[], Any]) -> Any:
        module = module_of(here[0].current if (here := self._here()) else "")
        if module not in self._losses or getattr(func, "__name__", "") == "__get__":
            return run()
        with without_function_modes():
            tensors = [t for t in tensors_in((*args, *kwargs.values())) if not t.is_nested]
            sizes = {size for tensor in tensors for size in tensor.shape}
            elements = max((tensor.numel() for tensor in tensors), default=0)
        for site, starts in self._losses[module]:
            # What fills no more than one slice takes no more memory as it is.
            is_small = (
                site.is_exact and elements <= site.rows * site.width and is_cross_entropy(func)
            )
            if site.width in sizes and not is_small and (forward := self._forward()):

                def may_start(info: Any, tensors: Any, starts: frozenset[str] = starts) -> bool:
                    return node_name(module, info.label) in starts

                return call_in_a_loss(site, forward, may_start, func, args, kwargs)
        return run()

    @passed_over
    def _tiled(
        self, rows: int, module: nn.Module, function: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if is_under_the_compiler() or not (forward := self._forward()):
            return function(*args, **kwargs)
        return call_in_tiles(rows, forward, module, function, args, kwargs)


class _InEvaluation(SwitchedMode):
    def __init__(self, rows: InstalledRows) -> None:
        super().__init__()
        self._rows = rows

    def handle(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run = partial(func, *args, **kwargs)
        if torch.is_grad_enabled() or changes_under_a_mode(func, args, kwargs):
            return run()
        return self._rows.call(func, args, kwargs, run)
