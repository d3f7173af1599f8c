"""Optimizers, by name and as copies."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from functools import partial

from torch import Tensor
from torch.optim import SGD, Adafactor, Adam, AdamW, Optimizer

from ..ir.errors import PlannerError


def fresh_twin(optimizer: Optimizer, stand_in: Callable[[Tensor], Tensor | None]) -> Optimizer:
    """The same settings over stand-ins for its parameters, without its state or hooks."""
    twin = copy.copy(optimizer)  # As in pickling, this carries over only the standard attributes.
    vars(twin).update({k: v for k, v in vars(optimizer).items() if k not in vars(twin)})
    vars(twin).pop("step", None)  # A scheduler's wrapper would step the original.
    if vars(twin).get("is_paged"):  # Such state fills the card too, and is never given back.
        vars(twin)["is_paged"] = False
    twin.state = defaultdict(dict)
    twin.param_groups = [
        {**group, "params": [p for p in map(stand_in, group["params"]) if p is not None]}
        for group in optimizer.param_groups
    ]
    return twin


def start_training(twin: Optimizer) -> None:
    """Schedule-free optimizers have modes, as modules do, and step only in that of training."""
    if callable(train := getattr(twin, "train", None)):
        train()


_BY_NAME: dict[str, Callable[[list[Tensor]], Optimizer]] = {
    "adafactor": Adafactor,
    "adam": Adam,
    "adamw": AdamW,
    "sgd": SGD,
    "sgd_momentum": partial(SGD, momentum=0.9),
}


Optimizers = list[str | Optimizer]


def is_a_known_name(name: str) -> bool:
    return name in _BY_NAME or name == "none"


def checked_optimizers(given: object) -> Optimizers:
    """One, or a list of them."""
    several = given if isinstance(given, (list, tuple)) else [given]
    return list(dict.fromkeys(map(_checked, several))) or ["none"]


def instances(optimizers: Optimizers) -> list[Optimizer]:
    return [each for each in optimizers if isinstance(each, Optimizer)]


def held_by(optimizers: Iterable[Optimizer]) -> set[int]:
    """The ids of their parameters."""
    return {id(p) for each in optimizers for group in each.param_groups for p in group["params"]}


def is_described(optimizer: Optimizer, given: Optimizers) -> bool:
    """Whether its step takes no more temporaries than those do. With "none" it is not counted."""
    is_adam = type(optimizer) in (Adam, AdamW) and not optimizer.defaults.get("foreach")
    is_named = is_adam and not {"adam", "adamw"}.isdisjoint(given)
    return is_named or optimizer in given or given == ["none"] or type(optimizer) is SGD


def name_of(optimizers: Optimizers) -> str:
    return "+".join(each if isinstance(each, str) else type(each).__name__ for each in optimizers)


def _checked(optimizer: object) -> str | Optimizer:
    if isinstance(optimizer, Optimizer):
        # Accelerate and Lightning wrap the one that does the work.
        inner = getattr(optimizer, "optimizer", None)
        return _checked(inner) if isinstance(inner, Optimizer) else optimizer
    name = str(optimizer).strip().lower()
    if name not in (names := [*_BY_NAME, "none"]):
        raise PlannerError(
            f"Unknown optimizer {optimizer!r}. Pass an instance, or one of {', '.join(names)}."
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
    start_training(twin := fresh_twin(optimizer, lambda parameter: stand_ins.get(id(parameter))))
    return twin
