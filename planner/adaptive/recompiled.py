"""Keep a fixed plan's budget when its model runs other compiled code than was planned."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from passes.rewrite import Replanner
from passes.runtime.runner import Runner
from passes.step.optimizers import is_a_known_name
from passes.step.workload import default_loss

from ..hardware import presets
from ..plan import Request
from .budgeted import Budgeted
from .new_plans import Loop


def replanner(request: Request, runner: Runner) -> Replanner:
    if request.compilations and not runner.has_run:  # Training does not begin with the sample.
        request.compilations.undo()
    budgeted = Budgeted(runner.plan.budget_bytes, _options(request, runner), runner.resources)

    def run(model: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        return budgeted(forward, (args, kwargs), Loop({"model": model}))

    return run


def _options(request: Request, runner: Runner) -> dict[str, Any]:
    assumed = runner.plan.assumptions
    given = (each if isinstance(each, str) else each() for each in request.optimizers)
    name = assumed.optimizer.lower()
    return {
        "loss_fn": request.loss_fn and _Loss(request.loss_fn, request.target),
        "optimizer": list(filter(None, given)) or (name if is_a_known_name(name) else "adamw"),
        "grad_accumulation": assumed.grad_accumulation,
        "hardware": assumed.hardware if assumed.hardware in presets() else None,
        "host_budget": assumed.host_budget_bytes,
        "offload_states": bool(assumed.offload_states),
        "offload_dir": runner.resources.offload_dir,
        "exact": assumed.exact,
        **request.options,
    }


@dataclass
class _Loss:
    """The sample's loss, for as long as its target suits the batch."""

    loss_fn: Callable[..., Any]
    target: Any

    def __call__(self, output: Any) -> Any:
        try:
            return self.loss_fn(output, *([] if self.target is None else [self.target]))
        except (RuntimeError, ValueError, IndexError):
            return default_loss(output)
