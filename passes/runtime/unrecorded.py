"""Run the modules that drop on return as plain PyTorch, with no mode and no hook."""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..introspect.grad_fns import note, takes_a_note
from ..introspect.tensors import find_tensors
from ..patches import Slot
from ..torch_compat.autograd import next_sequence_number
from ..torch_compat.modules import call_slot, forward_slot
from .from_graph import Returned, unwritten
from .policy import Policy
from .recorder import Recorder


def around_modules(
    modules: Mapping[str, nn.Module], policy: Policy, recorder: Recorder
) -> Iterator[tuple[Slot, Callable[..., Any]]]:
    for path, module in modules.items():
        slot = call_slot(module)
        yield slot, partial(_call, slot.function, path, policy, recorder)


def around_layers(
    modules: Iterable[nn.Module], recorder: Recorder
) -> Iterator[tuple[Slot, Callable[..., Any]]]:
    for slot in map(forward_slot, filter(takes_a_note, modules)):
        yield slot, partial(_noting, slot.function, recorder)


def _noting(forward: Any, recorder: Recorder, /, input: Tensor) -> Tensor:
    output: Tensor = forward(input)
    if isinstance(layer := forward.__self__, nn.LayerNorm):
        note(forward, output, partial(float, layer.eps))
    elif recorder.held is not None and threading.get_ident() == recorder.scopes.thread:
        # Nothing may save a ReLU's input, and its own save of the result does not lead to it.
        recorder.held += input, output
        note(forward, output, partial(_still_unwritten, weakref.ref(input)))
    return output


def _still_unwritten(reference: weakref.ref[Tensor]) -> Tensor | None:
    return unwritten(reference())


def _call(
    function: Callable[..., Any],
    path: str,
    policy: Policy,
    recorder: Recorder,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not recorder.can_step_aside(path):
        return function(*args, **kwargs)
    scope, returns = recorder.scopes.next_call(path), recorder.returns
    if returns.awaited not in (None, scope):
        returns.drop()
    if (drops := policy.from_graph.get(path, {}).get(scope)) is None:
        return function(*args, **kwargs)
    first = next_sequence_number()
    recorder.step_aside(path)
    try:
        output = function(*args, **kwargs)
        if drops or returns.awaited or recorder.tape.tracked:
            at_hand = [output] if type(output) is Tensor else list(find_tensors(output))
            at_hand += recorder.hand_over()
            returns.add(Returned(scope, drops, range(first, next_sequence_number()), at_hand))
    finally:
        recorder.step_back()
    return output
