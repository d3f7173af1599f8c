"""Any function that returns a loss."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar, cast

from passes.ir import PathLike
from passes.ir.errors import PlannerError

from ..options import takes_options
from ..plan import Plan
from ..shapes.budgeted import Budgeted, Loop

Given = ParamSpec("Given")
Returned = TypeVar("Returned", covariant=True)


class Planned(Protocol[Given, Returned]):
    plan: Plan | None
    """The last one used."""
    plans: list[Plan]
    """From the smallest step to the largest."""

    def __call__(self, *args: Given.args, **kwargs: Given.kwargs) -> Returned: ...

    def report(self, path: PathLike, plan: Plan | None = None) -> None: ...


@takes_options
def within(
    budget: int | str, **options: Any
) -> Callable[[Callable[Given, Returned]], Planned[Given, Returned]]:
    """A decorator for the function that computes a step's loss, or something that holds it.

    Every model that the function reaches is in the budget, and so are its backward and the
    optimizers' steps. It plans on the first call, and again for calls that no plan suits.
    The wrapper has `plan`, the last one used, `plans`, and `report(path, plan=None)`.

    Args:
        budget: As for `optimize`. A share, or `"min"`, is that of the largest call so far.
        options: ...

    Raises:
        BudgetError: From the first call, if no plan fits it. A later call warns instead.
    """
    if callable(budget):
        raise PlannerError('within needs a budget: write @planner.within("12GB").')
    Budgeted(budget, options)  # A mistake shows on this line.

    def decorate(function: Callable[Given, Returned]) -> Planned[Given, Returned]:
        if not callable(function):
            raise PlannerError(f"within wraps a function, not {type(function).__name__}.")
        budgeted, loop = Budgeted(budget, options), Loop()
        is_a_method = inspect.isfunction(function) and function.__code__.co_varnames[:1] == (
            "self",
        )

        def planned(*args: Any, **kwargs: Any) -> Any:
            # What an object counts or logs is no part of the batch.
            binds = is_a_method and bool(args)
            bound = types.MethodType(function, args[0]) if binds else function
            try:
                return budgeted(bound, (args[binds:], kwargs), loop)
            finally:
                vars(planned).update(plan=budgeted.last, plans=budgeted.plans)

        functools.update_wrapper(planned, function, updated=())
        vars(planned).update(plan=None, plans=[], report=budgeted.report)
        return cast(Planned[Given, Returned], planned)

    return decorate
