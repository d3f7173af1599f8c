"""Make the ranks of a distributed model agree on one plan, or fail together."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist

from passes.ir.errors import BudgetError, PlannerError
from passes.ir.plan import PlanData
from passes.step.distributed import process_groups

PlanType = TypeVar("PlanType", bound=PlanData)
Result = TypeVar("Result")


def planned_together(model: object, make_plan: Callable[[], PlanType]) -> PlanType:
    """Each rank plans for its own sample. All take the plan of the one that needs the most."""
    groups = process_groups(model)
    if not groups:
        return make_plan()
    own, needs = _attempt(groups, make_plan, lambda plan: plan.baseline_peak_bytes)
    heaviest = max(sorted(needs), key=needs.__getitem__)
    fields = own.model_dump() if dist.get_rank() == heaviest else None
    chosen = type(own).model_validate(_gather(groups, fields)[heaviest])
    return own.model_copy(update={name: getattr(chosen, name) for name in PlanData.model_fields})


def failing_together(model: object, work: Callable[[], Result]) -> Result:
    groups = process_groups(model)
    return _attempt(groups, work, lambda _: None)[0] if groups else work()


def same_on_all_ranks(model: object, plan: PlanData, prepare: Callable[[], Result]) -> Result:
    groups = process_groups(model)
    if not groups:
        return prepare()
    digest = hashlib.sha256(
        repr((plan.budget_bytes, sorted(map(repr, plan.decisions)))).encode()
    ).digest()
    prepared, digests = _attempt(groups, prepare, lambda _: digest)
    if len(set(digests.values())) > 1:
        raise PlannerError(
            "The ranks were given different plans. Load the same file on each, or call optimize "
            "on the wrapped model, which gives all ranks one plan."
        )
    return prepared


def _attempt(
    groups: list[Any], work: Callable[[], Result], report: Callable[[Result], Any]
) -> tuple[Result, dict[int, Any]]:
    """This rank's result, and each rank's report of its own. If one fails, all raise."""
    failure: Exception | None = None
    try:
        result = work()
    except Exception as error:
        failure = error
    if failure is None:
        reports = _gather(groups, report(result))
    else:
        is_ours = isinstance(failure, PlannerError)  # Other errors may not survive pickling.
        reports = _gather(groups, failure if is_ours else PlannerError(repr(failure)))
    errors = {rank: said for rank, said in sorted(reports.items()) if isinstance(said, Exception)}
    if not errors:
        return result, reports
    # A budget that one rank names must work on all, and is no help against other faults.
    rank = max(errors, key=lambda r: getattr(errors[r], "min_budget_bytes", float("inf")))
    worst, message = errors[rank], f"On rank {rank}: {errors[rank]}"
    if isinstance(worst, BudgetError):
        raise BudgetError(message, worst.min_budget_bytes) from failure
    raise PlannerError(message) from failure


def _gather(groups: list[Any], value: Any) -> dict[int, Any]:
    known = {dist.get_rank(): value}
    for group in groups:
        parts: list[Any] = [None] * group.size()
        dist.all_gather_object(parts, known, group)
        known = {rank: each for part in parts for rank, each in part.items()}
    return known
