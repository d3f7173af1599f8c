"""Every error and warning of ours."""

from typing import Any


class PlannerError(RuntimeError):
    """The input is bad, or a step cannot be planned or run exactly."""


class BudgetError(PlannerError):
    """No plan meets the budget. `min_budget_bytes` is a budget that works."""

    def __init__(self, message: str, min_budget_bytes: int) -> None:
        super().__init__(message)
        self.min_budget_bytes = min_budget_bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), self.min_budget_bytes)


class StateLeak(PlannerError):
    """Planning may have changed something that it could not put back."""


class StepFailed(PlannerError):
    """The user's own code raised, on real tensors. That exception is the cause."""

    def __reduce__(self) -> tuple[Any, ...]:
        return PlannerError, (str(self),)


class IllegalTransform(Exception):
    """The step was traced with a transform in place. The argument says, by path, why it may not."""


def plan_mismatch(what: str) -> PlannerError:
    return PlannerError(f"{what}. The model, its mode or its input has changed: plan again.")


class PlanWarning(UserWarning):
    """Training stays exact, but may take more memory than the plan says."""


# Tracebacks then name them as users do.
PlannerError.__module__ = BudgetError.__module__ = PlanWarning.__module__ = "planner"
