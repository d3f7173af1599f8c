"""transformers' `Trainer`, and the trainers that derive from it."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from passes.ir.errors import PlannerError
from passes.step.workload import on_device
from passes.torch_compat.modules import is_sharded

from ..adaptive.new_plans import Loop
from ..adaptive.phases import Held, Phase
from .batches import largest_batch
from .trainers import StepPlanner

Method = Callable[..., Any]

_EVALUATION = Phase("evaluation", "per_device_eval_batch_size or eval_accumulation_steps")


def plan_trainer(trainer: Any, budget: float | str, **options: Any) -> StepPlanner:
    """Make `trainer.train()` fit the budget.

    Precision, accumulation and the optimizer are read from the trainer. The result has `plans`,
    for batches of several sizes, and `plan`, that of the largest.

    Args:
        trainer: A `transformers.Trainer`, or one that derives from it.
        budget: As for `optimize`.
        options: Those of `optimize` that do not describe the step. With `sample_input`, that batch
            is planned first, so that a budget too low for it is refused at once.
    """
    if not all(hasattr(trainer, name) for name in ("compute_loss", "callback_handler")):
        raise PlannerError(
            f"plan_trainer needs a transformers Trainer, not {type(trainer).__name__}."
        )
    return attach(trainer, StepPlanner(budget, options))


def attach(trainer: Any, planner: StepPlanner) -> StepPlanner:
    """It replaces any earlier planner."""
    settings = trainer.args
    generates = hasattr(settings, "max_completion_length")

    def largest(given: Any, is_thorough: bool) -> Any:
        if given is None and not generates:  # Prompts are not what the loss gets.
            given = largest_batch(trainer.callback_handler.train_dataloader, is_thorough)
        return on_device(given, settings.device)

    def held() -> Held:
        models = [trainer.model, *_other_models(trainer).values()]
        return Held(models, trainer.optimizer, getattr(trainer, "_buffered_inputs", None))

    def compute_loss(own: Method, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (trainer.is_in_train and model.training and torch.is_grad_enabled()):
            with planner.evaluating():
                return own(model, inputs, *args, **kwargs)
        # It loads a whole update's batches at once, and its loader is one more ahead.
        micro_batches = settings.gradient_accumulation_steps
        waiting = 1 + max(micro_batches, getattr(settings, "steps_per_generation", None) or 0)
        known = {"optimizer": trainer.optimizer, "grad_accumulation": micro_batches > 1}
        loop = Loop({"model": model, **_other_models(trainer)}, known, waiting)
        return planner.step(lambda batch: own(model, batch, *args, **kwargs), inputs, loop, largest)

    def prepare_inputs(own: Method, *args: Any, **kwargs: Any) -> Any:
        if not (trainer.is_in_train and trainer.model.training):
            return own(*args, **kwargs)
        prefetching = planner.evaluating() if generates and planner.options.offload_states else None
        with prefetching or nullcontext(), planner.phase(_preparation(settings), held, True):
            return own(*args, **kwargs)

    def evaluation_loop(own: Method, *args: Any, **kwargs: Any) -> Any:
        with planner.phase(_EVALUATION, held, trainer.is_in_train):
            return own(*args, **kwargs)

    def resume(own: Method, *args: Any, **kwargs: Any) -> Any:
        with planner.resuming():
            return own(*args, **kwargs)

    _wrap(trainer, "compute_loss", compute_loss)
    _wrap(trainer, "_prepare_inputs", prepare_inputs)
    _wrap(trainer, "evaluation_loop", evaluation_loop)
    _wrap(trainer, "_load_optimizer_and_scheduler", resume)
    if planner.options.offload and getattr(settings, "activation_offloading", False):
        trainer.maybe_activation_offload_context = nullcontext()  # Its hooks would shut ours out.
    return planner


def _wrap(trainer: Any, name: str, around: Method) -> None:
    if method := getattr(trainer, name, None):
        own = getattr(method, "unplanned", method)

        @functools.wraps(own)
        def planned(*args: Any, **kwargs: Any) -> Any:
            return around(own, *args, **kwargs)

        vars(planned)["unplanned"] = own
        setattr(trainer, name, planned)


def _preparation(settings: Any) -> Phase:
    if not hasattr(settings, "max_completion_length"):
        return Phase("preparation of a batch", "per_device_train_batch_size")
    has_its_own = hasattr(settings, "steps_per_generation")
    rows = "steps_per_generation" if has_its_own else "gradient_accumulation_steps"
    return Phase("generation", f"{rows} or max_completion_length")


def _other_models(trainer: Any) -> dict[str, nn.Module]:
    """Reference, teacher and reward models, which are on the device even while they do not run."""
    found, first = {}, next(trainer.model.parameters())
    for name, value in vars(trainer).items():
        is_listed = name.startswith("reward") and isinstance(value, (list, tuple))
        for number, model in enumerate(value if is_listed else [value]):
            own = next(model.parameters(), None) if isinstance(model, nn.Module) else None
            if own is not None and own is not first and own.device == first.device:
                found[f"{name}_{number}" if is_listed else name] = model
    return {name: model for name, model in found.items() if not is_sharded(model)}
