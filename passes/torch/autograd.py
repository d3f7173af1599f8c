"""Autograd's graph, its engine and its saved-tensor hooks."""

import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from . import AUTOGRAD, C


class HookSwitch:
    """Only the top pair fires. Under a user's `checkpoint` or `save_on_cpu`, that stays theirs."""

    def __init__(self, pack: Callable[[Tensor], Any], unpack: Callable[[Any], Tensor]) -> None:
        self._pack, self._unpack = pack, unpack
        self.is_on = False

    def set(self, on: bool) -> None:
        if on == self.is_on:
            return
        if on and active_pack_hook() is None and saved_tensor_hooks_allowed():
            push_saved_tensor_hooks(self._pack, self._unpack)
            self.is_on = True
        elif not on and active_pack_hook() is self._pack:
            pop_saved_tensor_hooks()
            self.is_on = False

    @contextmanager
    def switched_on(self) -> Iterator[None]:
        self.set(True)
        try:
            yield
        finally:
            self.set(False)


def rejects_hooks(error: BaseException) -> bool:
    """Whether this is `torch.func` refusing to run under saved-tensor hooks."""
    return "support saved tensor hooks" in str(error)


@contextmanager
def gradients_restored(leaves: list[Tensor]) -> Iterator[None]:
    """Shield tensors that no stand-in replaced, such as a loss function's own parameters."""
    before = [leaf.grad for leaf in leaves]
    for leaf in leaves:
        leaf.grad = None
    try:
        yield
    finally:
        for leaf, gradient in zip(leaves, before, strict=True):
            leaf.grad = gradient


def autograd_nodes(outputs: Iterable[Tensor], since: int = 0) -> list[Any]:
    found: dict[Any, None] = {}
    waiting: list[Any] = [tensor.grad_fn for tensor in outputs]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in found and node._sequence_nr() >= since:
            found[node] = None
            for parent, _ in node.next_functions:
                waiting.append(parent)
    return list(found)


push_saved_tensor_hooks = AUTOGRAD._push_saved_tensors_default_hooks
pop_saved_tensor_hooks = AUTOGRAD._pop_saved_tensors_default_hooks
saved_tensor_hooks_allowed = AUTOGRAD._saved_tensors_hooks_is_enabled


def active_pack_hook() -> Any:
    hooks = AUTOGRAD._top_saved_tensors_default_hooks(True)
    return hooks and hooks[0]


def active_hooks() -> tuple[Any, Any]:
    return AUTOGRAD._top_saved_tensors_default_hooks(True)


running_node: Callable[[], Any] = C._current_autograd_node
current_backward: Callable[[], int] = C._current_graph_task_id


def in_backward() -> bool:
    return current_backward() != -1


def backward_keeps_graph() -> bool:
    return in_backward() and AUTOGRAD._get_current_graph_task_keep_graph()


def under_no_grad() -> bool:
    """The forward of a custom Function does not count. It switches off forward mode too."""
    return not torch.is_grad_enabled() and (
        C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def in_functorch_transform() -> bool:
    return C._functorch.peek_interpreter_stack() is not None


def after_backward(callback: Callable[[], None]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(callback)


def next_sequence_number() -> int:
    return AUTOGRAD._get_sequence_nr()


sequence_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")
