"""The `optimizer` argument: a name, or an instance."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

from torch import Tensor
from torch.optim import SGD, Adafactor, Adam, AdamW, Optimizer

from cost_models.optimizer import NAMES
from passes.errors import PlannerError
from passes.trace.optimizer import fresh_twin

_BY_NAME: dict[str, Callable[[list[Tensor]], Optimizer]] = {
    "adafactor": Adafactor,
    "adam": Adam,
    "adamw": AdamW,
    "sgd": SGD,
    "sgd_momentum": partial(SGD, momentum=0.9),
}


def checked_optimizer(optimizer: str | Optimizer | None) -> str | Optimizer:
    if isinstance(optimizer, Optimizer):
        # Accelerate and Lightning wrap the one that does the work.
        inner = getattr(optimizer, "optimizer", None)
        return checked_optimizer(inner) if isinstance(inner, Optimizer) else optimizer
    name = str(optimizer).strip().lower()
    if name not in NAMES:
        raise PlannerError(
            f"Unknown optimizer {optimizer!r}. Pass an instance, or one of {', '.join(NAMES)}."
        )
    return name


def build_optimizer(
    optimizer: str | Optimizer, stand_ins: Mapping[int, Tensor]
) -> Optimizer | None:
    """A new optimizer over the stand-ins, which are keyed by the id of the user's parameters."""
    trainable = [tensor for tensor in stand_ins.values() if tensor.requires_grad]
    if optimizer == "none" or not trainable:
        return None
    if isinstance(optimizer, str):
        return _BY_NAME[optimizer](trainable)
    return fresh_twin(optimizer, lambda parameter: stand_ins.get(id(parameter)))
