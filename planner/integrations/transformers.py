"""transformers' `Trainer`, and the trainers that derive from it."""

import functools
from typing import Any

import torch
from torch import nn

from passes.ir.errors import PlannerError
from passes.torch.workload import on_device

from .batches import largest_batch
from .loss_function import LossFunction, StepPlanner


def plan_trainer(trainer: Any, budget: int | str, **options: Any) -> StepPlanner:
    """Make `trainer.train()` fit the budget. The result's `plan` is set in the first step.

    Batch shape, precision, accumulation and the optimizer are read from the trainer.

    Args:
        trainer: A `transformers.Trainer`, or one that derives from it.
        budget: As for `optimize`.
        options: `sample_input`, in place of the largest batch of the training set, and those of
            `optimize` that do not describe the step.
    """
    if not all(hasattr(trainer, name) for name in ("compute_loss", "callback_handler")):
        raise PlannerError(
            f"plan_trainer needs a transformers Trainer, not {type(trainer).__name__}."
        )
    planner = StepPlanner(budget, options)
    compute_loss = getattr(trainer.compute_loss, "unplanned", trainer.compute_loss)

    def largest(given: Any) -> Any:
        batch = largest_batch(trainer.callback_handler.train_dataloader) if given is None else given
        return on_device(batch, trainer.args.device)

    @functools.wraps(compute_loss)
    def planned(model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if not (trainer.is_in_train and model.training and torch.is_grad_enabled()):
            with planner.evaluating():
                return compute_loss(model, inputs, *args, **kwargs)
        # It loads a whole update's batches at once, and its loader is one more ahead.
        micro_batches = trainer.args.gradient_accumulation_steps
        loop = {"optimizer": trainer.optimizer, "grad_accumulation": micro_batches > 1}
        loop["waiting_batches"] = micro_batches + 1
        step = LossFunction(model, functools.partial(compute_loss, model))
        return planner.planned(step, (inputs, args, kwargs), largest, **loop)(inputs, args, kwargs)

    vars(planned)["unplanned"] = compute_loss
    trainer.compute_loss = planned
    return planner
