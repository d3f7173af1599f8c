"""Run real steps with and without a plan, and compare them."""

from dataclasses import dataclass

import torch

from passes.introspect.checksums import checksum
from passes.introspect.tensors import storages_of
from passes.ir.errors import PlannerError
from passes.rewrite import plans_lifted
from passes.step.optimizers import Optimizers
from passes.step.workload import Workload

from ..measurement import Measurement, training
from ..plan import Plan


@dataclass(frozen=True)
class Verification:
    planned: Measurement
    unplanned: Measurement | None
    """None if it ran out of memory."""
    fits: bool
    equal: bool | None


def verify(plan: Plan, workload: Workload, optimizers: Optimizers) -> Verification:
    if plan.assumptions.device != workload.device.kind.name:
        raise PlannerError(
            f"The plan is for {plan.assumptions.hardware}: verify it on that device."
        )
    with plans_lifted(workload.model):
        plan.apply(workload.model)
        try:
            planned, results = _train(workload, optimizers)
        finally:
            plan.remove(workload.model)
        fits = planned.peak_bytes <= plan.budget_bytes
        try:
            unplanned, expected = _train(workload, optimizers)
        except torch.OutOfMemoryError:
            return Verification(planned, None, fits, None)
    return Verification(planned, unplanned, fits, results == expected)


def _train(workload: Workload, optimizers: Optimizers) -> tuple[Measurement, list[int]]:
    """Also returns checksums of the last loss and gradients, the weights, and the generator."""
    with training(workload, optimizers) as loop:
        measurement, model = loop.measure(), loop.workload.model
        loop.accumulate()
        gradients = (parameter.grad for parameter in model.parameters())
        tensors = (
            loop.loss,
            *gradients,
            *model.parameters(),
            *model.buffers(),
            torch.get_rng_state(),
            workload.device.generator().get_state(),
        )
        storages = (s for tensor in tensors if tensor is not None for s in storages_of(tensor))
        return measurement, [int(checksum(s)) for s in storages]
