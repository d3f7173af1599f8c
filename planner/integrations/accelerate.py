"""A loop of one's own on Accelerate."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import nn
from torch.optim import Optimizer

from passes.ir.errors import PlannerError
from passes.step.workload import on_device

from ..analysis import Analysis
from ..assumptions import workload_of
from ..budget import parse_budget
from ..options import Options
from ..plan import Plan
from ..ranks import planned_together
from .batches import largest_batch


def plan_accelerate(
    accelerator: Any,
    model: nn.Module,
    optimizer: Optimizer,
    dataloader: Any,
    budget: float | str,
    *,
    loss_fn: Callable[..., Any] | None = None,
    target: Any = None,
    **options: Any,
) -> Plan:
    """Plan and apply, for what `accelerator.prepare` returned and a loop of `model(**batch)`.

    Args:
        accelerator: Its precision and accumulation are counted.
        model: It is changed in place.
        optimizer: Its memory counts.
        dataloader: It is searched for its largest batch.
        budget: As for `optimize`. So are `loss_fn` and `target`.
        options: As for `plan_trainer`. For another call than `model(**batch)`, give the model's
            largest arguments as `sample_input`.
    """
    wanted, given = parse_budget(budget), options.pop("sample_input", None)
    Options.of(options, for_a_trainer=True)
    accumulates = accelerator.gradient_accumulation_steps > 1
    known = {"optimizer": optimizer, "grad_accumulation": accumulates}
    chosen = Options(loss_fn=loss_fn, target=target, **known | options)

    def plan_alone() -> Plan:
        batch = largest_batch(dataloader) if given is None else given
        if batch is None or (given is None and isinstance(batch, (list, tuple))):
            raise PlannerError(
                "The loader does not show what the model is called with at most. Give that as "
                "sample_input, with loss_fn and target if the model computes no loss."
            )
        workload = workload_of(model, on_device(batch, accelerator.device), chosen)
        workload = replace(workload, waiting_batches=2)
        return Analysis(workload, chosen).plan_alone(wanted)

    with accelerator.no_sync(model) if accumulates else nullcontext():
        plan = planned_together(model, plan_alone)
    plan.apply(model)
    return plan
