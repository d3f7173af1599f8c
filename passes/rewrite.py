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
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .actions import REGISTRY
from .compiled.step import entering_compiled_code, leave_the_graph
from .devices import device_of
from .introspect.modules import check_is_module, describe_modules, unwrapped
from .ir import PathLike
from .ir.actions import Resources
from .ir.errors import PlannerError
from .ir.plan import PlanData
from .patches import Slot, replaced
from .runtime.forwards import finish_open_forwards
from .runtime.runner import Runner
from .runtime.wrappers import Wrapping, check_wrappers
from .step.workload import describe_inputs
from .torch_compat.compiler import (
    Compiled,
    is_exporting,
    is_under_the_compiler,
    outside_the_compiler,
    passed_over,
)
from .torch_compat.modules import compiled_slot, wrapped_by

Replanner = Callable[[nn.Module, Callable[..., Any], tuple[Any, ...], dict[str, Any]], Any]
"""Runs a forward under the plan's budget, and plans for it as it is compiled now."""
NewReplanner = Callable[[Runner], Replanner]


class PlannedForward:
    """Stands in for the root's `forward`, with its name and signature."""

    def __init__(
        self,
        model: nn.Module,
        own: Callable[..., Any] | None,
        runner: Runner,
        new_replanner: NewReplanner,
    ) -> None:
        """`own` is the `forward` that was set on the instance before, if any."""
        self.own, self.runner, self.is_lifted = own, runner, False
        self._model, self._identity = weakref.ref(model), str(id(self))
        self._new_replanner = new_replanner
        self._replanner: Replanner | None = None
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

    @passed_over
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if torch.is_grad_enabled() and not (self.is_lifted or is_exporting()):
                leave_the_graph(self._identity)
            return self._plain()(*args, **kwargs)
        if is_under_the_compiler():
            return outside_the_compiler(self._call, entering_compiled_code, args, kwargs)
        return self._call(None, args, kwargs)

    def _call(self, compiled: Compiled | None, args: Any, kwargs: dict[str, Any]) -> Any:
        forward = partial(compiled, self.__wrapped__) if compiled else self.__wrapped__
        if self.is_lifted or is_exporting() or torch.jit.is_tracing():
            return forward(*args, **kwargs)
        return self.run(forward, bool(compiled), args, kwargs)

    def run(self, forward: Callable[..., Any], is_compiled: bool, args: Any, kwargs: Any) -> Any:
        runner, model = self.runner, self.model
        if not (self._replanner or torch.is_grad_enabled()):
            return runner.evaluate(model, forward, args, kwargs)
        if not self._replanner:
            wrapping = runner.wrapping_of(model)
            if self._suits(wrapping, is_compiled, args, kwargs):
                return runner.run(model, forward, args, kwargs, wrapping=wrapping)
            self._replanner = self._new_replanner(runner)
        runner.coverage.on_forward()
        return self._replanner(model, forward, args, kwargs)

    def _suits(self, wrapping: Wrapping, is_compiled: bool, args: Any, kwargs: Any) -> bool:
        """Compiled code runs other kernels than eager code, and others again for another shape."""
        plan = self.runner.plan
        if not self.runner.is_compiled_as_planned(wrapping, is_compiled):
            return False
        planned = (each for each in plan.assumptions.inputs if not each.startswith("target "))
        return not plan.layout.compiled_calls or describe_inputs(args, kwargs) == tuple(planned)

    def _plain(self) -> Callable[..., Any]:
        """The compiler of torch 2.11 cannot trace the binding in `__wrapped__`."""
        return self.own or functools.partial(type(self.model).forward, self.model)

    def __deepcopy__(self, memo: dict[int, Any]) -> PlannedForward:
        model, own = copy.deepcopy(self.model, memo), copy.deepcopy(self.own, memo)
        runner = new_runner(self.runner.plan, Resources(self.runner.resources.offload_dir))
        return PlannedForward(model, own, runner, self._new_replanner)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model gets its plain forward, and so loads without this package."""
        if self.own:
            return functools.partial, (self.own,)
        return getattr, (self.model, "forward")


class PlannedCall:
    """Stands in for the call of a model that was compiled before it got its plan.

    The plan then runs outside the compiler, which sees the model as it was.
    """

    def __init__(self, forward: PlannedForward, own: Callable[..., Any]) -> None:
        self._forward, self.own, self.__wrapped__ = weakref.ref(forward), own, own

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._forward()
        if forward is None or forward.is_lifted or torch.compiler.is_compiling():
            return self.own(*args, **kwargs)
        slot, own = Slot(vars(forward.model), "forward", forward), forward.own
        with replaced([(slot, own)] if slot.holder.get(slot.key) is forward else []):
            return forward.run(partial(_lifted_in, forward, self.own), True, args, kwargs)


def _lifted_in(
    forward: PlannedForward, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    was_lifted, forward.is_lifted = forward.is_lifted, True
    try:
        return call(*args, **kwargs)
    finally:
        forward.is_lifted = was_lifted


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


def install(
    runner: Runner, model: nn.Module, optimizers: Collection[Optimizer], new_replanner: NewReplanner
) -> None:
    """Replaces any plan that the model already has."""
    given, model = model, unwrapped(model)
    earlier = _planned_forward(model)
    runner.attach(model, optimizers, earlier.runner if earlier else None)
    _close(model)
    runner.coverage.watch(model)
    forward = PlannedForward(model, vars(model).get("forward"), runner, new_replanner)
    vars(model)["forward"] = forward
    while (inner := wrapped_by(given)) not in (None, model):
        given = inner or given
    if found := compiled_slot(given) or compiled_slot(model):
        holder, key, call = found[0]
        holder[key] = PlannedCall(forward, call.own if isinstance(call, PlannedCall) else call)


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
