"""Run the user's code, and leave no trace of that.

The model's own objects run, since hooks and loss functions refer to them. A `journal` puts back
what they change, and their tensors are shielded by `stand_ins`.
"""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from ..introspect.tensors import is_bare, tensors_of_batch, viewing
from ..ir import Result
from ..step.workload import Workload
from ..torch_compat.modes import Unobserved
from ..torch_compat.modules import global_module_hooks
from ..torch_compat.tensors import map_tensors
from .iterators import is_opaque_iterator
from .journal import Journal, unwatched
from .rng import RngState, has_other_threads, private_python_rng, private_rng
from .stand_ins import StandIns

_LARGEST_COPY = 64 << 20


@contextmanager
def state_restored(
    root: Any,
    rng: AbstractContextManager[dict[int, Any]],
    on_tensor: Callable[[Tensor], Tensor | None] = lambda tensor: None,
) -> Iterator[Journal]:
    """Put back all that `root`, and the code that runs meanwhile, lead to.

    `rng` looks after the global generators, as `private_rng` does. `on_tensor` is shown each
    tensor that is found, and may give another to put in its places.
    """

    def swap(thing: Any) -> Any:
        if not issubclass(type(thing), Tensor):
            return redirected.get(id(thing), thing)
        with Unobserved():
            return thing if (other := on_tensor(thing)) is None else other

    with (
        rng as redirected,
        # On a GPU, backward would run hooks on a thread of its own, out of the journal's sight.
        torch.autograd.set_multithreading_enabled(False),
        Journal(swap).watching(root, global_module_hooks()) as journal,
    ):
        yield journal


_HAS_EFFECTS: dict[Any, bool] = {}


def without_effects(op: Any, call: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Result:
    """A call of a custom op that the user did not make. Its kernel may be Python.

    Its schema says that it has no effects. It is watched until a call has borne that out.
    """
    if not _HAS_EFFECTS.get(op, True):
        return call(*args, **kwargs)
    is_alone, rng = not has_other_threads(), RngState.now()
    with state_restored(None, private_python_rng(rng, is_alone)) as journal:
        result = call(*args, **kwargs)
        has_drawn = is_alone and RngState.now().digest() != rng.digest()
    _HAS_EFFECTS[op] = _HAS_EFFECTS.get(op, False) or journal.has_changed or has_drawn
    return result


class Sandbox(NamedTuple):
    workload: Workload
    """Its batch is of stand-ins. Run it within `stand_ins.swapping()`."""
    stand_ins: StandIns
    journal: Journal


@contextmanager
def sandbox(
    workload: Workload, stand_in: Callable[[Tensor], Tensor], start: RngState | None = None
) -> Iterator[Sandbox]:
    """`start` is for `private_rng`."""
    model, batch = workload.model, (workload.args, workload.kwargs, workload.target)
    copies: dict[UntypedStorage, UntypedStorage] = {}

    def make(tensor: Tensor) -> Tensor:
        is_data = is_bare(tensor) and not (tensor.requires_grad or isinstance(tensor, nn.Parameter))
        if not (is_data and journal.is_shared(tensor)):
            return stand_in(tensor)
        # To put its content back would undo what another thread has written meanwhile.
        if (storage := tensor.untyped_storage()).nbytes() > _LARGEST_COPY:
            return tensor.data
        return viewing(copies.get(storage) or copies.setdefault(storage, storage.clone()), tensor)

    stand_ins, rng = StandIns(make), private_rng(workload.device, start)
    with state_restored((model, workload.loss_fn, batch), rng, stand_ins.note) as journal:
        with unwatched():
            for tensor in (*model.parameters(), *model.buffers(), *tensors_of_batch(batch)):
                stand_ins.of(tensor)
        args, kwargs, target = map_tensors(stand_ins.of, batch)
        args = tuple(journal.read_ahead(a) if is_opaque_iterator(type(a)) else a for a in args)
        step = dataclasses.replace(workload, args=args, kwargs=kwargs, target=target)
        yield Sandbox(step, stand_ins, journal)
