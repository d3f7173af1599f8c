"""The second of two protocols: a change to the step itself, such as a loss in slices.

A transform has a `Matcher` for the trace, and is `Installed` on a model. In between, its variants
say what the graph would be, and its decisions what the solver chose.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from .actions import Resources, Technique

if TYPE_CHECKING:
    from torch import UntypedStorage, nn
    from torch.optim import Optimizer

    from ..devices.base import Device
    from ..lower import SearchSpace
    from ..patches import Slot
    from ..runtime.recorder import Recorder
    from ..simulate import Solution
    from ..trace.autograd import TracedSaves
    from ..trace.observer import Observer
    from ..trace.tracer import FinishedStep
    from .plan import Decision, PlanData

CallHandler = Callable[[Any, tuple[Any, ...], dict[str, Any], Callable[[], Any]], Any]
"""Gets a call of a torch function, as `func`, `args` and `kwargs`, and a way to run it as it is."""


def call_through(
    handlers: Iterable[CallHandler], func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    run = partial(func, *args, **kwargs)
    for handler in handlers:
        run = partial(handler, func, args, kwargs, run)
    return run()


class Matcher:
    """A transform's part in one run of the tracer."""

    def around_forward(self, model: nn.Module) -> AbstractContextManager[None]:
        return nullcontext()

    def call_handler(self) -> CallHandler | None:
        """It sees each call of a torch function."""
        return None

    def finish(self, step: FinishedStep) -> Any:
        """What it has found, for `Trace.matches`."""
        return None


class Pinnable(NamedTuple):
    name: str
    words: Collection[str]
    """The actions that it may be pinned to."""
    by_name_only: bool = False
    """A pattern for whole modules can only keep it."""


class Wrapper(NamedTuple):
    """A function to put around a module's call. The ops in that call are not recorded."""

    path: str
    slot: Slot
    build: Callable[[Device], Callable[..., Any]]
    """Called for each forward."""


class Installed:
    """A transform's part in a planned model."""

    needs_recorder = False
    intercepted: Collection[str] = ()
    """Modules whose calls its `call_handler` must see, besides those that the trace marked."""
    wrapped: Collection[str] = ()
    """The paths of its `wrappers`."""
    before_reading: Callable[[UntypedStorage], None] | None = None
    """A replay calls it with each storage that it starts from."""

    def check(self, model: nn.Module) -> None:
        """Raise if it cannot work on the model, as that is wrapped now."""

    def move_to(self, device: Device) -> None:
        """Called before any forward on this device."""

    def attach(
        self, model: nn.Module, optimizers: Iterable[Optimizer], earlier: Installed | None
    ) -> None:
        """`earlier` is the same transform's part in the plan that this one replaces."""

    def detach(self, model: nn.Module) -> None:
        """The plan is being removed, and no other takes its place."""

    def close(self) -> None:
        """Undo its changes to torch."""

    def wrappers(self, model: nn.Module) -> Iterable[Wrapper]:
        return ()

    def around_forward(self, model: nn.Module) -> AbstractContextManager[None]:
        """With or without gradients."""
        return nullcontext()

    def around_evaluation(
        self, model: nn.Module, paths: Callable[[], Mapping[int, str]]
    ) -> AbstractContextManager[None]:
        """Inside `around_forward`, if there are no gradients. `paths` names modules by their id."""
        return nullcontext()

    def call_handler(self, recorder: Recorder) -> CallHandler | None:
        """For one forward. It sees the calls in modules that are intercepted."""
        return None

    def on_output(self, output: Any) -> Any:
        """The forward has returned, and is still being recorded."""
        return output

    def after_forward(self, output: Any, inputs: Any) -> Any:
        return output


class Transform(Technique):
    def matcher(self, observer: Observer, saves: TracedSaves, variant: Any) -> Matcher:
        """`variant` is None, unless the step is traced again with the transform in place."""
        return Matcher()

    def pinnable(self, space: SearchSpace) -> Iterable[Pinnable]:
        return ()

    def decisions(self, solution: Solution, space: SearchSpace) -> list[Decision]:
        """`space` is as it was before any `change`."""
        raise NotImplementedError

    def decisions_in(self, plan: PlanData) -> list[Decision]:
        """Those that are its own."""
        raise NotImplementedError

    def label(self, decision: Decision) -> str | None:
        """What a summary calls one of them, if not by its op."""
        return None

    def assumptions(self, plan: PlanData) -> list[str]:
        """For a summary."""
        return []

    def advice(self, space: SearchSpace, solution: Solution, baseline: Solution) -> list[str]:
        """What the user could change so that it saves more."""
        return []

    def install(self, plan: PlanData, resources: Resources) -> Installed:
        raise NotImplementedError
