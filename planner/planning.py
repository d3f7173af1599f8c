"""`optimize`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from passes.workload import describe_step

from .analysis import Options, analyze
from .budget import parse_budget
from .files import PathLike
from .plan import Plan
from .progress import ProgressLine


def optimize(
    model: nn.Module,
    sample_input: Any,
    budget: int | str,
    *,
    loss_fn: Callable[..., Any] | None = None,
    target: Any = None,
    optimizer: str | Optimizer = "adamw",
    grad_accumulation: bool = False,
    hardware: PathLike | None = None,
    offload: bool = True,
    recompute: bool = True,
    offload_dir: PathLike | None = None,
    host_budget: int | str | None = None,
    pin: Mapping[str, str] | None = None,
    time_limit: float = 30,
) -> Plan:
    """Find the fastest way to train `model` within `budget`. The model is left as it was.

    Args:
        sample_input: A tensor, a tuple of arguments or a mapping of keyword arguments. Give the
            largest batch that training will see.
        budget: Bytes, or `"12GB"`, `"12GiB"`, `"60%"` of the unplanned peak, `"min"` or `"auto"`.
        loss_fn: From the output to a scalar. By default, the output's own `loss`.
        target: If given, the loss is `loss_fn(output, target)`.
        optimizer: A name, an instance, or `"none"`. Its state and temporaries count.
        grad_accumulation: Whether gradients are resident during the forward.
        hardware: A preset's name, or the path of a hardware file. By default, the model's device.
        offload: Whether activations may be moved off the device.
        recompute: Whether activations may be dropped and rebuilt.
        offload_dir: Where a model that runs on the CPU offloads to.
        host_budget: The most to offload. By default, half of the hardware file's host RAM.
        pin: Actions by pattern over module paths, such as `{"*.mlp": "checkpoint"}`.
        time_limit: The solver's limit, in deterministic work units of about a second.

    Raises:
        BudgetError: No plan fits. Its `min_budget_bytes` does.
        PlannerError: An argument is bad, or the step cannot be traced.
    """
    wanted = parse_budget(budget)
    workload = describe_step(model, sample_input, loss_fn, target, grad_accumulation)
    options = Options(optimizer, hardware, offload, recompute, offload_dir, host_budget, pin or {})
    with ProgressLine() as progress:
        analysis = analyze(workload, options, progress)
        search = analysis.search(time_limit, progress)
        return analysis.plan_of(*analysis.solve(wanted, search), search.baseline)
