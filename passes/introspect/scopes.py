"""Which module is running, and what its next op is called.

The tracer and the runtime name nodes with this one class, which is how a plan finds its ops.
"""

import sys
import threading
from collections.abc import Callable, Container, Mapping
from typing import Any

import torch
from torch import nn

from ..ir.names import NO_GRAD, numbered
from ..torch_compat.autograd import under_no_grad
from ..torch_compat.compiler import never_a_compiled_frame
from ..torch_compat.modules import GlobalHooks


class Scopes:
    """Follows one forward of the root. `on_change` runs whenever `current` has changed."""

    def __init__(self, paths: Mapping[int, str], no_grad_apart: bool = True) -> None:
        self.current = ""
        self.innermost = ""
        """The same, except that it stays put while an error unwinds the modules."""
        self.skipped: Container[str] = ()
        """Modules that are not followed for now, so that their ops fall to their caller."""
        self.paths, self._no_grad_apart = paths, no_grad_apart
        self.thread: int | None = threading.get_ident()
        """The one whose modules are followed. None between a step's forwards."""
        self._op_counts: dict[str, int] = {}
        self._callers: list[tuple[nn.Module, str, dict[str, int]]] = []
        self._calls = {"": 1}
        """How often each module has been called."""

    def name_op(self, label: str) -> str:
        if self._no_grad_apart and not torch.is_grad_enabled() and under_no_grad():
            label += NO_GRAD
        count = self._op_counts[label] = self._op_counts.get(label, 0) + 1
        return numbered(label, count, "#")

    def next_op(self, label: str) -> str:
        """What `name_op` would say."""
        return numbered(label, self._op_counts.get(label, 0) + 1, "#")

    def next_call(self, path: str) -> str:
        return numbered(path, self._calls.get(path, 0) + 1, "@")

    def count_call(self, path: str) -> None:
        """One that is not followed."""
        self._calls[path] = self._calls.get(path, 0) + 1

    def rest(self) -> None:
        """A forward has ended, even if some of its modules have not returned."""
        if self._callers:
            self._op_counts = self._callers[0][2]
        self._callers.clear()
        self.current, self.skipped, self.thread = "", (), None

    def resume(self) -> None:
        self.thread = threading.get_ident()

    def following(self, on_change: Callable[[], None], root: nn.Module) -> GlobalHooks:
        """Use global hooks, so that nothing is ever stored on the user's submodules."""
        outer_error = sys.exception()
        paths, callers, calls = self.paths, self._callers, self._calls
        is_compiling, this_thread = torch.compiler.is_compiling, threading.get_ident

        @never_a_compiled_frame
        def enter(module: nn.Module, args: Any) -> None:
            if is_compiling() or this_thread() != self.thread:
                return
            path = paths.get(id(module))
            if path is not None and path not in self.skipped and module is not root:
                callers.append((module, self.current, self._op_counts))
                call = 0
                if not (self._no_grad_apart and under_no_grad()):
                    call = calls[path] = calls.get(path, 0) + 1
                self.innermost = self.current = numbered(path, call, "@")
                self._op_counts = {}
                on_change()

        @never_a_compiled_frame
        def leave(module: nn.Module, args: Any, output: Any) -> None:
            if is_compiling() or this_thread() != self.thread:
                return
            if callers and callers[-1][0] is module:
                _, self.current, self._op_counts = callers.pop()
                if sys.exception() is outer_error:
                    self.innermost = self.current
                on_change()

        return GlobalHooks(enter, leave)
