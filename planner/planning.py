"""`optimize`: trace, annotate, solve, and name the result as a plan."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from cost_models.hardware import Hardware
from cost_models.optimizer import optimizer_memory
from passes.annotate import annotate
from passes.decisions import describe_layout, name_decisions
from passes.errors import BudgetError, PlannerError, PlanWarning
from passes.lower import Lowered, lower
from passes.problem import How
from passes.progress import Progress
from passes.rewrite import plans_lifted
from passes.schema import Assumptions
from passes.solve.search import Solution, Solver
from passes.step import Step
from passes.trace.capture import trace
from passes.trace.optimizer import trace_optimizer
from passes.units import format_bytes, format_rounded_up
from passes.workload import Workload, describe_step, find_tensors

from .budget import Budget, parse_budget
from .files import PathLike
from .hardware import capacity_bytes, load_hardware
from .optimizers import checked_optimizer
from .plan import Plan
from .progress import ProgressLine
from .summary import describe_breakdown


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
        time_limit: The solver's limit, in deterministic work units of about a second.

    Raises:
        BudgetError: No plan fits. Its `min_budget_bytes` does.
        PlannerError: An argument is bad, or the step cannot be traced.
    """
    wanted = parse_budget(budget)
    if (
        isinstance(time_limit, bool)
        or not isinstance(time_limit, (int, float))
        or not time_limit >= 0
    ):
        raise PlannerError(f"time_limit must be a number of seconds, not {time_limit!r}.")
    workload = describe_step(model, sample_input, loss_fn, target, grad_accumulation)
    with ProgressLine() as progress:
        analysis = analyze(workload, optimizer, hardware, offload, recompute, offload_dir, progress)
        solver = Solver(analysis.step, analysis.lowered, time_limit, progress)
        return analysis.plan_within(wanted, solver)


@dataclass
class Analysis:
    """One traced step, from which plans for any budget can be made."""

    workload: Workload
    hardware: Hardware
    assumptions: Assumptions
    step: Step
    lowered: Lowered
    offload_dir: str | None

    def plan_within(self, budget: Budget, solver: Solver) -> Plan:
        room = capacity_bytes(self.hardware) - self.hardware.headroom_bytes
        if budget.kind == "min":
            return self.plan_of(solver.lowest, solver.lowest.peak, solver.baseline)
        scale = solver.baseline.peak if budget.kind == "share" else 1
        nbytes = room if budget.kind == "auto" else math.floor(budget.amount * scale)
        solution = solver.fastest(nbytes)
        if solution.peak > nbytes:
            raise self._refusal(nbytes, solution)
        if nbytes > room and self.hardware.device == "cuda":
            warnings.warn(
                f"A budget of {format_bytes(nbytes)} leaves {self.hardware.name} less than its "
                f"headroom for the context and fragmentation. Use {format_bytes(room)} or 'auto'.",
                PlanWarning,
                stacklevel=3,
            )
        return self.plan_of(solution, nbytes, solver.baseline)

    def plan_of(self, solution: Solution, budget_bytes: int, baseline: Solution) -> Plan:
        step, workload = self.step, self.workload
        decisions = name_decisions(step, self.lowered, solution)
        step_seconds = sum(op.seconds for op in step.ops)
        elements = sum(tensor.numel() for tensor in find_tensors((workload.args, workload.kwargs)))
        return Plan(
            budget_bytes=budget_bytes,
            predicted_peak_bytes=solution.peak,
            baseline_peak_bytes=baseline.peak,
            predicted_overhead=round(solution.outcome.seconds / step_seconds, 5),
            solver_gap=round(solution.gap, 3),
            peak_breakdown=self.breakdown(solution),
            assumptions=self.assumptions,
            notes=tuple(step.notes),
            decisions=tuple(decisions),
            layout=describe_layout(workload.model, step, decisions, solution, elements),
            offload_dir=self.offload_dir,
        )

    def breakdown(self, solution: Solution) -> dict[str, int]:
        tick = int(solution.profile.argmax())
        parts = {kind: int(profile[tick]) for kind, profile in self.lowered.fixed.items()}
        parts["activations"] = parts.get("activations", 0) + solution.peak - sum(parts.values())
        return {kind: n for kind, n in sorted(parts.items(), key=lambda part: -part[1]) if n}

    def _refusal(self, budget: int, lowest: Solution) -> BudgetError:
        fixed = self.lowered.fixed
        kinds = ("parameters", "gradients", "optimizer state")
        state = sum(int(fixed[kind][-1]) for kind in kinds if kind in fixed)
        if state > budget:
            advice = (
                f"Parameters, gradients and optimizer state alone take {format_bytes(state)}, so "
                "no activation plan can help. Shard them with FSDP, train adapters on a frozen "
                "base, or use lower-precision weights or an optimizer with less state."
            )
        else:
            advice = "Raise the budget, or use a smaller batch with gradient accumulation."
        return BudgetError(
            f"No plan fits in {format_bytes(budget)}. The least budget that works is "
            f"{format_rounded_up(lowest.peak)} ({lowest.peak} bytes), filled by "
            f"{describe_breakdown(self.breakdown(lowest))}. {advice}",
            lowest.peak,
        )


def analyze(
    workload: Workload,
    optimizer: str | Optimizer,
    hardware: PathLike | None,
    offload: bool,
    recompute: bool,
    offload_dir: PathLike | None,
    progress: Progress,
) -> Analysis:
    device, optimizer = workload.device, checked_optimizer(optimizer)
    machine = load_hardware(hardware, device)
    if offload_dir is not None and not os.path.isdir(offload_dir):
        raise PlannerError(f"offload_dir {offload_dir} is not a directory. Create it first.")
    with plans_lifted(workload.model):
        step = trace(workload, progress)
    progress("Measuring kernels", 0, 1)
    on_meta = any(parameter.is_meta for parameter in workload.model.parameters())
    annotate(step, machine, None if on_meta or machine.device != device.type else device)
    if isinstance(optimizer, str):
        memory = optimizer_memory(optimizer, step.trained_sizes, machine.device)
    else:
        memory = trace_optimizer(optimizer, device, machine.device)
    allowed = {How.RECOMPUTE, How.PACK} if recompute else set()
    if offload and (machine.device == "cuda" or offload_dir is not None):
        allowed.add(How.OFFLOAD)
    return Analysis(
        workload,
        machine,
        _assumptions(workload, optimizer, machine),
        step,
        lower(step, machine, memory, allowed),
        None if offload_dir is None else os.path.abspath(offload_dir),
    )


def _assumptions(workload: Workload, optimizer: str | Optimizer, machine: Hardware) -> Assumptions:
    def short(dtype: torch.dtype) -> str:
        return str(dtype).removeprefix("torch.")

    named = {"input": workload.args, **workload.kwargs, "target": workload.target}
    inputs = (
        f"{name} {short(tensor.dtype)}[{'x'.join(map(str, tensor.shape))}]"
        for name, value in named.items()
        for tensor in find_tensors(value)
    )
    dtypes = sorted({short(parameter.dtype) for parameter in workload.model.parameters()})
    precision = f"{' and '.join(dtypes) or 'no'} weights"
    if torch.is_autocast_enabled(workload.device.type):
        precision += f" under {short(torch.get_autocast_dtype(workload.device.type))} autocast"
    return Assumptions(
        inputs=tuple(inputs),
        optimizer=optimizer if isinstance(optimizer, str) else type(optimizer).__name__,
        grad_accumulation=workload.grad_accumulation,
        precision=precision,
        hardware=machine.name,
        device=machine.device,
    )
