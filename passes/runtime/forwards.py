"""The borders of a running step's forwards, for the recorder and the monitor."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor, nn

from ..introspect.forwards import Forwards
from ..introspect.tensors import find_tensors
from ..torch_compat.autograd import after_backward
from ..torch_compat.modes import Unobserved
from .monitor.step import Step
from .recorder import Recorder


class RunningForwards(Forwards):
    def __init__(self, paths: Mapping[int, str], step: Step | None, inputs: Any) -> None:
        super().__init__(paths)
        self._step, self._inputs, self._has_returned = step, inputs, False
        self.recorder: Recorder | None = None

    def finish(self, output: Any) -> None:
        """The call has returned this."""
        self._has_returned = True
        self.end(output)
        self._has_returned = False

    def on_begin(self) -> None:
        if self._step:
            self._step.begin_forward()
        if self.recorder:
            self.recorder.resume()

    def on_end(self, outputs: Any) -> None:
        if self.recorder:
            self.recorder.rest()
        inputs, self._inputs = self._inputs, ()
        if self._step:
            tape = self.recorder.tape if self.recorder else None
            self._step.end_forward(outputs, inputs, tape, self._has_returned)

    def only_inside(
        self, ours: Callable[..., Any], plain: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        return (ours if self.is_in_one else plain)(*args, **kwargs)


_OPEN: list[ExitStack] = []


class _Closer:
    """A hook on what a call has returned. It also closes if that is freed with no backward."""

    def __init__(self, stack: ExitStack) -> None:
        self._close = weakref.finalize(self, _close, stack)

    def __call__(self, gradient: Tensor) -> None:
        after_backward(self._close)


def leave_open(stack: ExitStack, output: Any) -> None:
    """Keep its wrappers and hooks until the end of backward, for the forwards that run there."""
    _OPEN.append(own := stack.pop_all())
    closer = _Closer(own)
    with Unobserved():
        for tensor in find_tensors(output):
            if tensor.requires_grad and not isinstance(tensor, nn.Parameter):
                tensor.register_hook(closer)


def _close(stack: ExitStack) -> None:
    if stack in _OPEN:
        _OPEN.remove(stack)
        stack.close()


def finish_open_forwards() -> bool:
    """Before anything else wraps modules, since wrappers come off in the reverse order.

    Returns whether there were any.
    """
    for stack in (stacks := _OPEN[::-1]):
        _close(stack)
    return bool(stacks)
