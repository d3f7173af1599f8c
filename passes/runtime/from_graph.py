"""Run a module as plain PyTorch, and drop its cheap saves from the autograd graph that it leaves.

A `grad_fn` names its op and holds its operands, which is all that a tape entry needs. So no mode
and no hook runs meanwhile. Until it returns, the module holds all that it saves.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..introspect.grad_fns import call_of, maker_of, with_recipes
from ..introspect.tensors import find_tensors
from ..patches import Slot
from ..torch_compat.autograd import autograd_nodes, next_sequence_number, saves_of
from ..torch_compat.modes import Unobserved
from ..torch_compat.modules import call_slot
from ..torch_compat.tensors import address_of, has_storage, version_of
from .hooks import unpack
from .policy import Drops, Policy
from .recorder import Recorder


def around_modules(
    modules: Mapping[str, nn.Module], policy: Policy, recorder: Recorder
) -> Iterator[tuple[Slot, Callable[..., Any]]]:
    for path, module in modules.items():
        slot = call_slot(module)
        yield slot, partial(_call, slot.function, path, policy, recorder)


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
    if (drops := policy.from_graph.get(scope := recorder.scopes.next_call(path))) is None:
        return function(*args, **kwargs)
    first = next_sequence_number()
    with recorder.stepping_aside(path):
        output = function(*args, **kwargs)
        if drops or recorder.tape.tracked:
            with Unobserved():
                if not _drop(drops, list(find_tensors(output)), first, recorder):
                    del policy.from_graph[scope]  # It takes another path, which the tape follows.
    return output


def _drop(drops: Drops, outputs: list[Tensor], first: int, recorder: Recorder) -> bool:
    """False if the graph lacks one of them."""
    nodes, tape = autograd_nodes(outputs, first), recorder.tape
    saves = [(save, save.data) for save in saves_of(nodes) if _holds_a_tensor(save)]
    # Hooks end autograd's check of the version, and a result that was overwritten has no recipe.
    saves = [pair for pair in saves if has_storage(pair[1]) and not version_of(pair[1])]
    results = {maker_of(tensor): tensor for _, tensor in saves}
    results.update((maker_of(t), t) for t in outputs if t.requires_grad and not version_of(t))
    missing = len(drops)
    for name, node in with_recipes(nodes).items():
        if name in drops and node in results and (call := call_of(node, _holds_a_tensor)):
            missing -= tape.adopt(*call, results[node], *drops[name])
    for save, tensor in saves:
        if address_of(tensor.untyped_storage()) in tape.tracked:
            save.register_hooks(recorder.hooks.pack, unpack)
    return not missing


def _holds_a_tensor(save: Any) -> bool:
    """And not what a hook of the user's made of one."""
    return save.unpack_hook is None and save.data is not None
