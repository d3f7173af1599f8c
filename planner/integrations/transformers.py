"""transformers' `Trainer`, and the trainers that derive from it."""

import functools
from typing import Any

import torch
from torch import nn

from passes.ir.errors import PlannerError
from passes.step.workload import on_device

from ..adaptive.budgeted import Loop
from .batches import largest_batch
from .trainers import StepPlanner


def plan_trainer(trainer: Any, budget: float | str, **options: Any) -> StepPlanner:
    """Make `trainer.train()` fit the budget.

    Precision, accumulation and the optimizer are read from the trainer. The result has `plans`,
    one for each size of batch, and `plan`, that of the largest.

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
        known = {"optimizer": trainer.optimizer, "grad_accumulation": micro_batches > 1}
        loop = Loop({"model": model}, known, micro_batches + 1)
        return planner.step(
            lambda batch: compute_loss(model, batch, *args, **kwargs), inputs, loop, largest
        )

    vars(planned)["unplanned"] = compute_loss
    trainer.compute_loss = planned
    return planner
