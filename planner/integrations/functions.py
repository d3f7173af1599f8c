"""Any function that returns a loss."""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

import torch
from torch.optim import Optimizer

from passes.compiled.step import entering_compiled_code, leave_the_graph
from passes.ir import PathLike
from passes.ir.errors import PlannerError
from passes.step.optimizers import checked_optimizers, fresh_twin
from passes.torch_compat.compiler import (
    Compiled,
    is_exporting,
    is_under_the_compiler,
    outside_the_compiler,
    passed_over,
)

from ..adaptive.budgeted import Budgeted
from ..adaptive.new_plans import Loop
from ..options import takes_options
from ..plan import Plan

Given = ParamSpec("Given")
Returned = TypeVar("Returned", covariant=True)


class Planned(Generic[Given, Returned]):
    """Stands in for a function. A plain wrapper would not follow its model into a deep copy."""

    __wrapped__: Callable[Given, Returned]

    def __init__(
        self, function: Callable[Given, Returned], budget: float | str, options: dict[str, Any]
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._budget, self._options, self._budgeted = budget, options, Budgeted(budget, options)
        first = function.__code__.co_varnames[:1] if inspect.isfunction(function) else ()
        self._is_a_method, self._identity = first == ("self",), str(id(self))

    @property
    def plan(self) -> Plan | None:
        """The last one used."""
        return self._budgeted.last

    @property
    def plans(self) -> list[Plan]:
        """From the smallest step to the largest."""
        return self._budgeted.plans

    def report(self, path: PathLike, plan: Plan | None = None) -> None:
        """Write one offline page that explains one of `plans`, by default the last one used."""
        self._budgeted.report(path, plan)

    @passed_over
    def __call__(self, /, *args: Given.args, **kwargs: Given.kwargs) -> Returned:
        if torch.compiler.is_compiling():
            if torch.is_grad_enabled() and not is_exporting():
                leave_the_graph(self._identity)
            return self.__wrapped__(*args, **kwargs)
        if is_under_the_compiler():
            return outside_the_compiler(self._call, entering_compiled_code, args, kwargs)
        return self._call(None, args, kwargs)

    def _call(self, compiled: Compiled | None, args: Any, kwargs: dict[str, Any]) -> Any:
        # What an object counts or logs is no part of the batch.
        binds = self._is_a_method and bool(args)
        bound = types.MethodType(self.__wrapped__, args[0]) if binds else self.__wrapped__
        function = functools.partial(compiled, bound) if compiled else bound
        return self._budgeted(function, (args[binds:], kwargs), Loop())

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __getattr__(self, name: str) -> Any:
        """Libraries inspect a function's `__code__` and the like."""
        if name not in ("__code__", "__defaults__", "__kwdefaults__", "__globals__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __deepcopy__(self, memo: dict[int, Any]) -> "Planned[Given, Returned]":
        function = copy.deepcopy(self.__wrapped__, memo)
        if function is self.__wrapped__:
            return self

        def of_the_copy(optimizer: str | Optimizer) -> object:
            if isinstance(optimizer, str) or id(optimizer) in memo:
                return memo.get(id(optimizer), optimizer)
            return fresh_twin(optimizer, lambda parameter: memo.get(id(parameter)))

        options = dict(self._options)
        if "optimizer" in options:
            options["optimizer"] = list(map(of_the_copy, checked_optimizers(options["optimizer"])))
        return Planned(function, self._budget, options)

    def __reduce__(self) -> str | tuple[Any, ...]:
        """By name if that leads to it. Otherwise unplanned, to load without this package."""
        name = vars(self).get("__qualname__", "")
        namespace: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            namespace = getattr(namespace, part, None)
        return name if namespace is self else (functools.partial, (self.__wrapped__,))


@takes_options
def within(
    budget: float | str, **options: Any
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
        return Planned(function, budget, options)

    return decorate
