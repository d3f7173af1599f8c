"""The public functions that plan one call of one model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from passes.actions.rows.wrapper import SlicedLoss
from passes.actions.states.host_storage import adopt_parameters
from passes.devices import device_at
from passes.devices.host_memory import why_no_host_memory
from passes.introspect.modules import check_is_module
from passes.ir.errors import PlannerError

from .analysis import Analysis
from .assumptions import workload_of
from .budget import parse_budget
from .options import Options, takes_options
from .plan import Model, Plan
from .ranks import planned_together


@takes_options
def optimize(model: nn.Module, sample_input: Any, budget: float | str, **options: Any) -> Plan:
    """Find the fastest way to train `model` within `budget`. The model is left as it was.

    For a model under DDP or FSDP, call it on every rank. All get one plan, or all raise.

    Args:
        model: It is traced in its present mode, and under the caller's autocast.
        sample_input: A tensor, a tuple of arguments or a mapping of keyword arguments. Give the
            largest batch that training will see.
        budget: Bytes, or `"12GB"`, `"12GiB"`, `"60%"` of the unplanned peak, `"min"` or `"auto"`.
        options: ...

    Raises:
        BudgetError: No plan fits. Its `min_budget_bytes` does.
        PlannerError: An argument is bad, or the step cannot be traced.
    """

    def plan() -> Plan:
        wanted = parse_budget(budget)
        return analyze(model, sample_input, **options).plan_alone(wanted)

    return planned_together(model, plan)


@takes_options
def analyze(model: nn.Module, sample_input: Any, **options: Any) -> Analysis:
    """Trace one step, to ask many questions of it. The model is left as it was.

    Args:
        model: As for `optimize`.
        sample_input: As for `optimize`.
        options: ...
    """
    chosen = Options.of(options)
    return Analysis(workload_of(model, sample_input, chosen), chosen)


def to_device(model: Model, device: torch.device | str) -> Model:
    """`model.to(device)` for weights that exceed the card. They stay in pinned host memory.

    They work there, slowly, until a plan with `offload_states=True` is applied.

    Args:
        model: It is changed in place, and returned.
        device: A CUDA device. For any other, this is `model.to(device)`.
    """
    check_is_module(model)
    if torch.device(device).type == "cuda":
        if refusal := why_no_host_memory():
            raise PlannerError(f"to_device cannot be used, since {refusal}.")
        if not torch.cuda.is_available():
            raise PlannerError("to_device needs a CUDA device, and torch sees none.")
        adopt_parameters(model, device_at(torch.empty(0, device=device).device))
    return model.to(device)


def sliced_loss(loss_fn: Callable[..., Any]) -> Callable[..., Any]:
    """`loss_fn` with the same results, but with its row-wise work on the logits done in slices.

    Use the returned function in training, and pass it to `optimize` so that the plan counts on it.

    Args:
        loss_fn: Any function or module, such as a cross-entropy or a distillation loss.
    """
    if not callable(loss_fn):
        raise PlannerError(f"loss_fn must be callable, not {type(loss_fn).__name__}.")
    return SlicedLoss(loss_fn)
