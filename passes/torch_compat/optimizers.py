"""An optimizer's hooks, and its choice of kernels."""

import functools
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ..patches import Slot, replaced
from . import needs
from .tensors import FakeTensor


def takes_hooks(optimizer: Optimizer) -> bool:
    """Some wrappers skip `Optimizer.__init__`. They load their state through what they wrap."""
    return hasattr(optimizer, "_optimizer_load_state_dict_pre_hooks")


def step_without_hooks(optimizer: Optimizer) -> None:
    step: Any = type(optimizer).step
    (step.__wrapped__ if hasattr(step, "hooked") else step)(optimizer)


@contextmanager
def foreach_by_default(is_on: bool) -> Iterator[None]:
    """Let torch pick each optimizer's path for this thread's fake tensors as it does on a GPU."""
    namespace, thread = vars(sys.modules[Optimizer.__module__]), threading.get_ident()
    with needs("Planning with an optimizer instance"):
        slot = Slot(namespace, name := "_get_foreach_kernels_supported_devices", namespace[name])
        supported = namespace["_foreach_supported_types"]

    def devices() -> list[str]:
        is_ours = is_on and threading.get_ident() == thread
        return [*slot.function(), "cpu"] if is_ours else slot.function()

    supported.append(FakeTensor)
    try:
        with replaced([(slot, devices)]):
            yield
    finally:
        supported.remove(FakeTensor)


def has_own_step(optimizer: Optimizer) -> bool:
    """On the instance. A scheduler's wrapper is not counted, since all it does is count."""
    own = vars(optimizer).get("step")
    return bool(own) and not hasattr(own, "_wrapped_by_lr_sched")


def step_replaced(
    optimizer: Optimizer, other: Callable[..., Any]
) -> tuple[Slot, Callable[..., Any]]:
    """`other` is called with the real step first. A scheduler notices no difference."""
    slot = Slot(vars(optimizer), "step", optimizer.step)

    @functools.wraps(slot.function)
    def step(*args: Any, **kwargs: Any) -> Any:
        vars(optimizer)["_opt_called"] = True
        return other(slot.function, *args, **kwargs)

    return slot, step


def post_accumulate_hooks(parameter: Tensor) -> list[Callable[..., Any]]:
    """With one that does as `_apply_optimizer_in_backward`, whose own hook cannot be read."""
    hooks = list((parameter._post_accumulate_grad_hooks or {}).values())
    if optimizers := getattr(parameter, "_in_backward_optimizers", None):
        hooks.append(functools.partial(_step_and_clear, optimizers))
    return hooks


def _step_and_clear(optimizers: list[Optimizer], parameter: Tensor) -> None:
    for optimizer in optimizers:
        optimizer.step()
    parameter.grad = None
