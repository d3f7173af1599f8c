"""Install a plan on a model, and take it off again.

The root's `forward` attribute changes, and a few weights get a hook. Submodules are not touched.
"""

from __future__ import annotations

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .actions import REGISTRY
from .devices import device_of
from .introspect.modules import check_is_module, describe_modules, unwrapped
from .ir import PathLike
from .ir.actions import Resources
from .ir.errors import PlannerError
from .ir.plan import PlanData
from .runtime.forwards import finish_open_forwards
from .runtime.runner import Runner
from .runtime.wrappers import check_wrappers
from .torch_compat.compiler import is_exporting, is_under_the_compiler, outside_the_graph

_WHY_THE_GRAPH_BREAKS = (
    "A planned model hands its plan to the compiler outside the graph. Use fullgraph=True on its "
    "blocks, or compile the whole model without it."
)


class PlannedForward:
    """Stands in for the root's `forward`, with its name and signature."""

    def __init__(self, model: nn.Module, own: Callable[..., Any] | None, runner: Runner) -> None:
        """`own` is the `forward` that was set on the instance before, if any."""
        self.own, self.runner, self.is_lifted = own, runner, False
        self._model = weakref.ref(model)
        self.__name__, self.__doc__ = (
            "forward",
            inspect.getattr_static(type(model), "forward").__doc__,
        )
        _INSTALLED[model] = weakref.ref(self)

    @property
    def model(self) -> nn.Module:
        model = self._model()  # Weak, so that deleting the model frees it at once, as before.
        if model is None:
            raise PlannerError("This forward's model has been deleted. Keep a reference to it.")
        return model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self.own or type(self.model).forward.__get__(self.model)

    def __getattr__(self, name: str) -> Any:
        """Libraries inspect `forward.__code__` and the like, or wrap its `__func__`."""
        if name not in ("__code__", "__func__", "__self__", "__qualname__", "__annotations__"):
            raise AttributeError(name)
        plain = getattr(self.__wrapped__, name)
        if name != "__func__":
            return plain

        @functools.wraps(plain)
        def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if module is self._model():
                return self(*args, **kwargs)
            return plain(module, *args, **kwargs)

        return forward

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        is_compiling = is_under_the_compiler()
        if self.is_lifted or is_exporting() or torch.jit.is_tracing():
            return self._plain()(*args, **kwargs)
        if not torch.is_grad_enabled():
            if is_compiling:
                return self._plain()(*args, **kwargs)
            return self.runner.evaluate(self.model, self._plain(), args, kwargs)
        if not is_compiling:
            return self._run(None, args, kwargs)
        if not self.runner.is_exact:
            return outside_the_graph(self._run, _WHY_THE_GRAPH_BREAKS, args, kwargs)
        self.runner.coverage.on_compiled()
        return self._plain()(*args, **kwargs)

    def _plain(self) -> Callable[..., Any]:
        """The compiler of torch 2.11 cannot trace the binding in `__wrapped__`."""
        return self.own or functools.partial(type(self.model).forward, self.model)

    def _run(self, compiled: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.runner.run(self.model, self.__wrapped__, args, kwargs, compiled)

    def __deepcopy__(self, memo: dict[int, Any]) -> PlannedForward:
        model, own = copy.deepcopy(self.model, memo), copy.deepcopy(self.own, memo)
        runner = new_runner(self.runner.plan, Resources(self.runner.resources.offload_dir))
        return PlannedForward(model, own, runner)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model gets its plain forward, and so loads without this package."""
        if self.own:
            return functools.partial, (self.own,)
        return getattr, (self.model, "forward")


# Accelerate and others wrap a model's forward, and ours can then not be found on the model.
_INSTALLED: weakref.WeakKeyDictionary[nn.Module, weakref.ref[PlannedForward]] = (
    weakref.WeakKeyDictionary()
)


def new_runner(plan: PlanData, resources: Resources) -> Runner:
    return Runner(plan, REGISTRY, resources)


def prepare(plan: PlanData, model: nn.Module, offload_dir: PathLike | None) -> Runner:
    """All of applying a plan that can fail. It changes nothing."""
    check_match(plan, model)
    runner = new_runner(plan, Resources(offload_dir))
    check_wrappers(plan, model, runner.installed, may_be_wrapped_later=True)
    device = device_of(model.parameters())
    if offload_dir is not None or device.kind.name == plan.assumptions.device:
        runner.move_to(device)  # Otherwise the model may be moved to its device later.
    runner.coverage.compare(unwrapped(model))
    return runner


def install(runner: Runner, model: nn.Module, optimizers: Collection[Optimizer] = ()) -> None:
    """Replaces any plan that the model already has."""
    model = unwrapped(model)
    earlier = _planned_forward(model)
    runner.attach(model, optimizers, earlier.runner if earlier else None)
    _close(model)
    runner.coverage.watch(model)
    vars(model)["forward"] = PlannedForward(model, vars(model).get("forward"), runner)


def uninstall(model: nn.Module) -> None:
    forward = _planned_forward(model := unwrapped(model))
    for each in forward.runner.installed if forward else ():
        each.detach(model)
    _close(model)


def _close(model: nn.Module) -> None:
    if forward := _planned_forward(model):
        forward.runner.close()
    _lift(model)


def _lift(model: nn.Module) -> None:
    forward = _planned_forward(model)
    if forward is None:
        return
    del _INSTALLED[model]
    forward.is_lifted = True
    is_outermost = vars(model).get("forward") is forward
    if is_outermost and forward.own:
        vars(model)["forward"] = forward.own
    elif is_outermost:
        del vars(model)["forward"]


@contextmanager
def plans_lifted(model: nn.Module) -> Iterator[None]:
    """Let a model, or parts of it, that already have a plan run plainly for a while."""
    finish_open_forwards()
    planned = [
        (m, f, vars(m).get("forward")) for m in model.modules() if (f := _planned_forward(m))
    ]
    for module, _, _ in planned:
        _lift(module)
    try:
        yield
    finally:
        for module, forward, outermost in planned:
            _INSTALLED[module], forward.is_lifted = weakref.ref(forward), False
            if outermost is not None:
                vars(module)["forward"] = outermost


def _planned_forward(model: nn.Module) -> PlannedForward | None:
    return _INSTALLED[model]() if model in _INSTALLED else None


def check_match(plan: PlanData, model: nn.Module) -> None:
    check_is_module(model)
    planned, actual = plan.layout.modules, describe_modules(model)
    for path in {**actual, **planned}:
        if planned.get(path) != actual.get(path):
            raise PlannerError(
                f"The plan is for another model. At {path or 'the root'!r} it expects "
                f"{planned.get(path, 'no module')}, and this model has "
                f"{actual.get(path, 'no module')}. Plan again for this model."
            )
