"""Optimizers that step inside the traced call, or from hooks in its backward.

Their steps are left out of the trace. Each is one op, whose temporaries are found apart.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from ..introspect.reachable import reachable
from ..ir.graph import Storage
from ..patches import replaced
from ..sandbox import Sandbox
from ..sandbox.journal import unwatched
from ..step.optimizers import checked_optimizers, instances
from ..torch_compat.optimizers import post_accumulate_hooks, step_replaced
from .graph_builder import GraphBuilder

Updates = dict[Optimizer, list[Storage]]
"""The temporaries of each step, which have no size yet."""


@contextmanager
def updates_marked(box: Sandbox, builder: GraphBuilder) -> Iterator[Updates]:
    workload, thread = box.workload, threading.get_ident()
    updates: Updates = {}

    def step(optimizer: Optimizer, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != thread:
            return own(*args, **kwargs)
        closure = args[0] if args else kwargs.get("closure")
        loss = closure() if callable(closure) else None
        (temporaries,) = builder.take("temporaries", [0])
        temporaries.freed = builder.op_index
        updates.setdefault(optimizer, []).append(temporaries)
        return loss

    with ExitStack() as stack:
        with unwatched():
            hooks = [
                (parameter, hook)
                for parameter in workload.model.parameters()
                for hook in post_accumulate_hooks(parameter)
                if parameter.requires_grad and not workload.parallelism.unit_of(parameter)
                if any(_optimizers_in(hook))
            ]
            found = [*workload.optimizers, *_optimizers_in([hook for _, hook in hooks])]
            optimizers = instances(checked_optimizers(found))
            # If the journal met an optimizer only later, it would put our `step` back.
            box.journal.add(*optimizers, *(hook for _, hook in hooks))
        for parameter, hook in hooks:
            own = partial(_with_the_original, hook, parameter)
            stack.enter_context(box.stand_ins.of(parameter).register_post_accumulate_grad_hook(own))
        stack.enter_context(replaced(step_replaced(o, partial(step, o)) for o in optimizers))
        yield updates


def _optimizers_in(root: Any) -> Iterator[Optimizer]:
    things = (thing for _, thing in reachable(root, enters_modules=False))
    return (thing for thing in things if issubclass(type(thing), Optimizer))


def _with_the_original(hook: Callable[..., Any], parameter: nn.Parameter, stand_in: Tensor) -> None:
    """It may look the parameter up by identity. Whatever it does to it goes to the stand-in."""
    hook(parameter)
