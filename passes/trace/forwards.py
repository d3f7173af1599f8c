"""The phases of a traced step, and what the trace notes at their borders."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor

from ..introspect.forwards import Forwards
from ..introspect.graph_size import counted, most_unfolded, result_bytes
from ..introspect.saved_tensor_hooks import HookSwitch
from ..introspect.tensors import tensors_of_batch
from ..ir.graph import Forward, GraphSize, ops_of
from ..ir.names import is_in_a_block, module_of
from ..sandbox.journal import unwatched
from ..torch_compat.autograd import (
    autograd_nodes,
    in_a_custom_forward,
    in_backward,
    next_sequence_number,
)
from ..torch_compat.modes import set_function_mode, without_function_modes
from .autograd import BackwardWatch
from .calls import CallWatcher
from .observer import Observer


class BackwardInALayer(BaseException):
    """It is a part of that layer's work, and ends no forward. The step's code cannot catch this."""


class TracedForwards(Forwards):
    def __init__(
        self,
        observer: Observer,
        hooks: HookSwitch,
        unhooked: list[str],
        calls: CallWatcher,
        watch: BackwardWatch,
    ) -> None:
        super().__init__(observer.scopes.paths)
        self._observer, self._hooks, self._unhooked = observer, hooks, unhooked
        self._calls, self._watch = calls, watch
        self.found: list[Forward] = []
        self.size = GraphSize()
        self.is_any_in_backward = False
        self._start, self._first_node, self._is_new = 0, next_sequence_number(), False

    def follow_scope(self) -> None:
        scope = self._observer.scopes.current
        self._hooks.set(self.is_in_one and module_of(scope) not in self._unhooked)

    def backward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        module = module_of(self._observer.scopes.current)
        if self.is_in_one and not in_backward():
            if is_in_a_block(module) or in_a_custom_forward():
                raise BackwardInALayer
            # Only a function mode sees it if it was imported by name.
            self._observer.intercepted.add(module)
        return super().backward(run, *args, **kwargs)

    def on_begin(self) -> None:
        builder = self._observer.builder
        builder.phase, self._start = "forward", builder.op_index
        self._first_node = next_sequence_number()
        self._observer.scopes.resume()
        if in_backward():  # Which runs without function modes.
            self.is_any_in_backward = True
            set_function_mode(self._calls, True)

    def on_end(self, outputs: Any) -> None:
        observer, builder = self._observer, self._observer.builder
        self._hooks.set(False)
        observer.legality.end_forward()
        observer.scopes.rest()
        builder.phase, self._is_new = "backward", True
        if in_backward():
            set_function_mode(self._calls, False)
        self.found.append(Forward(range(self._start, builder.op_index), builder.op_index))
        with unwatched(), without_function_modes():
            nodes = autograd_nodes(tensors_of_batch(outputs), self._first_node)
            unfolded = most_unfolded(nodes, observer.planned.kind.is_host, _shape)
            self.size = self.size.plus(result_bytes(counted(nodes)), unfolded)

    @contextmanager
    def around_backward(self, roots: list[Tensor]) -> Iterator[None]:
        """One inside a node, as a reentrant checkpoint's is, counts as that node's work."""
        is_new, self._is_new = self._is_new, False
        if in_backward() and not is_new:
            yield
            return
        with self._watch.around(roots):
            yield

    def keep_what_they_share(self) -> None:
        """Each is solved apart, so a storage is a forward's own only if no other touches it."""
        ops = ops_of(self._observer.builder.graph)
        for forward in self.found:
            own = forward.op_indices
            for storage in {s for op in ops[own.start : own.stop] for s in op.reads}:
                if storage.made_by_step and storage.born < own.start:
                    storage.must_keep = "a later forward of the step reads it"
                    for save in storage.saves:
                        save.in_forward = False


def _shape(saved: Any) -> Any:
    return getattr(getattr(saved, "spec", saved), "shape", None)
