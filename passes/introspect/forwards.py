"""Split a step into its forwards, in the same way in the trace and in a run.

Most steps have one. But a function may call `backward` itself and go on, and a hook may run a model
inside backward, as gradient caching does. So a forward ends at a call of `backward`, and the next
begins when a module is called with gradients. Inside backward, it ends when that module returns.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn

from ..ir.names import is_in_a_block
from ..patches import Patch, attribute_set
from ..torch_compat.autograd import (
    active_pack_hook,
    current_backward,
    in_backward,
    in_functorch_transform,
    running_node,
)
from ..torch_compat.compiler import is_being_compiled, never_a_compiled_frame
from ..torch_compat.modules import GlobalHooks
from .tensors import find_tensors

_ACTIVE = threading.local()


class Forwards:
    """The first has begun already. A subclass says what happens at their borders."""

    def __init__(self, paths: Mapping[int, str]) -> None:
        self._paths, self.is_in_one = paths, True
        self._ends_with: nn.Module | None = None
        self._backwards: list[int] = []
        """For each running call of `backward`, the pass from which it was made."""

    def on_begin(self) -> None:
        raise NotImplementedError

    def on_end(self, outputs: Any) -> None:
        raise NotImplementedError

    def around_backward(self, roots: list[Tensor]) -> AbstractContextManager[None]:
        return nullcontext()

    def end(self, outputs: Any) -> None:
        if self.is_in_one:
            self.is_in_one, self._ends_with = False, None
            self.on_end(outputs)

    def following_modules(self) -> GlobalHooks:
        """Enter it before other hooks that must see a forward's first module."""
        return GlobalHooks(self._before_module, self._after_module)

    @contextmanager
    def following_backward(self) -> Iterator[None]:
        outer, _ACTIVE.forwards = vars(_ACTIVE).get("forwards"), self
        try:
            with _seeing_backward:
                yield
        finally:
            _ACTIVE.forwards = outer

    @never_a_compiled_frame
    def _before_module(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or self.is_in_one or not torch.is_grad_enabled():
            return
        path = self._paths.get(id(module))
        is_ours = in_backward() or vars(_ACTIVE).get("forwards") is self
        # Checkpoints and reversible layers run a model's blocks again, and hold little for long.
        is_a_rerun = isinstance(running_node(), torch.autograd.function.BackwardCFunction)
        is_a_rerun = is_a_rerun and is_in_a_block(path or "")
        if path and is_ours and not (active_pack_hook() or is_a_rerun):
            self.is_in_one, self._ends_with = True, module if in_backward() else None
            self.on_begin()

    @never_a_compiled_frame
    def _after_module(self, module: nn.Module, args: Any, output: Any) -> None:
        if not torch.compiler.is_compiling() and module is self._ends_with:
            self.end(output)

    def backward(self, run: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if current_backward() in self._backwards:  # One of torch's functions calls the other.
            return run(*args, **kwargs)
        roots = list(
            find_tensors(args[0] if args else kwargs.get("tensors", kwargs.get("outputs")))
        )
        self.end(roots)
        self._backwards.append(current_backward())
        try:
            with self.around_backward(roots):
                return run(*args, **kwargs)
        finally:
            self._backwards.pop()


def _seen(backward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(backward)
    def seen(*args: Any, **kwargs: Any) -> Any:
        forwards = None if is_being_compiled() else vars(_ACTIVE).get("forwards")
        if forwards and (backward.__name__ == "backward" or _is_the_last_use(args, kwargs)):
            return forwards.backward(backward, *args, **kwargs)
        return backward(*args, **kwargs)

    return seen


def _is_the_last_use(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Of the graph, for `autograd.grad`. Otherwise the derivative is a part of the forward."""
    keeps_it = any(args[3:5]) or kwargs.get("retain_graph") or kwargs.get("create_graph")
    return not (keeps_it or in_functorch_transform())


@Patch
@contextmanager
def _seeing_backward() -> Iterator[None]:
    with ExitStack() as stack:
        for owner, name in (
            (Tensor, "backward"),
            (torch.autograd, "backward"),
            (torch.autograd, "grad"),
        ):
            stack.enter_context(attribute_set(owner, name, _seen(getattr(owner, name))))
        yield
