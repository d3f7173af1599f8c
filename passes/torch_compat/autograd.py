"""Autograd's graph, its engine and its saved-tensor hooks."""

import atexit
import functools
import operator
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..patches import attribute_set
from . import PLANNING, C, Private, needs
from .compiler import never_a_compiled_frame

AUTOGRAD = Private("torch._C._autograd")
_FUNCTORCH = Private("torch._C._functorch")
_LEAF = 2**64 - 1
"""The sequence number of every `AccumulateGrad`."""


@functools.cache
def node_class(name: str) -> type:
    return getattr(Private("torch._C._functions"), name)


def autograd_nodes(outputs: Iterable[Tensor], since: int = 0) -> list[Any]:
    """All that these lead to. A node made before the number `since` ends a path."""
    found: dict[Any, None] = {}
    for node in (ends := [tensor.grad_fn for tensor in outputs]):
        if node is not None and node not in found and sequence_number(node) >= since:
            found[node] = None
            ends += [parent for parent, _ in node.next_functions]
    return list(found)


def ops_from(roots: list[Any], since: int) -> tuple[list[Any], list[int | None]]:
    """The ops' nodes from the number `since` on, and the place among them at which each edge ends.

    Most transposes lead to a weight. So their edges are followed only while a number is missing.
    """
    places: dict[Any, int] = {}
    edges: list[Any] = []
    transposes: list[Any] = []
    transpose, ends = node_class("TBackward0"), list(roots)
    while ends:
        for node in ends:
            if node is not None and node not in places and since <= node._sequence_nr() < _LEAF:
                places[node] = len(places)
                if type(node) is transpose:
                    transposes.append(node)
                else:
                    for parent, _ in node.next_functions:
                        ends.append(parent)
        edges += ends
        is_whole = len(places) == next_sequence_number() - since
        ends, transposes = [] if is_whole else [t.next_functions[0][0] for t in transposes], []
    return list(places), list(map(places.get, edges))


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


def in_a_custom_forward() -> bool:
    """That of an `autograd.Function`, which switches off forward mode."""
    return not (C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def under_no_grad() -> bool:
    return not (torch.is_grad_enabled() or in_a_custom_forward())


def in_functorch_transform() -> bool:
    return _FUNCTORCH.peek_interpreter_stack() is not None


@needs(PLANNING)
def after_backward(callback: Callable[[], object]) -> None:
    engine: Any = torch.autograd.Variable._execution_engine
    engine.queue_callback(queued := partial(callback))
    if threading.current_thread() is not threading.main_thread():
        _QUEUED.add(queued)


_QUEUED: weakref.WeakSet[Callable[[], object]] = weakref.WeakSet()


@atexit.register
def _let_the_engine_finish() -> None:
    """A device's thread frees callbacks after backward returns. Once Python exits, that aborts."""
    deadline = time.monotonic() + 2
    while _QUEUED and time.monotonic() < deadline:
        time.sleep(0.02)


next_sequence_number: Callable[[], int] = AUTOGRAD._get_sequence_nr
sequence_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


@functools.cache
def _saved_slots(kind: type) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def saves_of(nodes: Iterable[Any]) -> list[Any]:
    """Each takes hooks of its own. Its `data` is a tensor, or what a pack hook returned."""
    saves = (save_at(node, name) for node in nodes for name in save_names(node))
    return [save for save in saves if save is not None]


SaveName = tuple[str, int | None]
"""A node's attribute, and the position in it if that is a list."""


def save_names(node: Any) -> Iterator[SaveName]:
    for name in _saved_slots(type(node)):  # type: ignore[arg-type]
        slot = save_at(node, (name, None))
        yield from ((name, at) for at in (range(len(slot)) if type(slot) is tuple else [None]))


def save_at(node: Any, name: SaveName) -> Any:
    """One of `saves_of([node])`, or None."""
    try:
        slot = getattr(node, name[0])
        return slot if name[1] is None else slot[name[1]]
    except (RuntimeError, IndexError):  # A backward pass has released it, or the list is shorter.
        return None


@functools.cache
def _attribute(prefix: str, name: str) -> str:
    return sys.intern(prefix + name)  # Python caches a type's lookups only for such names.


def save_named(node: Any, name: str) -> Any:
    """One of `saves_of([node])`."""
    return getattr(node, _attribute("_raw_saved_", name))


def saved_scalar(node: Any, name: str) -> Any:
    return getattr(node, _attribute("_saved_", name))


def saved_scalars(*names: str) -> Callable[[Any], tuple[Any, ...]]:
    """Reads these from a node in one call."""
    return operator.attrgetter(*(f"_saved_{name}" for name in names))


results_metadata: Callable[[Any], Any] = operator.attrgetter("_input_metadata")
"""The shape and dtype of each result of a node's op."""


@contextmanager
def entry_points_wrapped(apply: Callable[..., Any], backward: Callable[..., Any]) -> Iterator[None]:
    """Route each `Function.apply` and each backward pass through these.

    They are called with the original function first, and `apply` then with the Function's class.
    """
    with needs(PLANNING):
        base = torch.autograd.function._SingleLevelFunction
        run_backward = torch.autograd._engine_run_backward

    @never_a_compiled_frame
    def applied(cls: Any, *args: Any, **kwargs: Any) -> Any:
        return apply(super(base, cls).apply, cls, *args, **kwargs)

    with (
        attribute_set(base, "apply", classmethod(applied)),
        attribute_set(torch.autograd, "_engine_run_backward", partial(backward, run_backward)),
    ):
        yield
