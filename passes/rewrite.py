"""Install a plan on a model, and take it off again.

Only the root's `forward` attribute changes. Submodules, hooks and parameters are never touched.
"""

from __future__ import annotations

import copy
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from .decisions import choice_of, describe_modules
from .errors import PlannerError
from .problem import Choice, How
from .runtime.guard import Guard
from .runtime.interceptor import Slicing
from .runtime.leaks import LeakWatch
from .runtime.recorder import Policy, Recorder
from .runtime.scheduler import Scheduler
from .runtime.stores import FileStore, PinnedStore, Store
from .runtime.tape import Tape
from .schema import PlanData
from .scopes import module_of, module_paths, split_name
from .torch_private import (
    active_pack_hook,
    in_functorch_transform,
    never_compiled,
    next_sequence_number,
)

# About 30 ms on one CPU core, of which a region then takes under 2%.
_FLOPS_PER_REGION = 2 * 10**9

Directory = str | os.PathLike[str]


class PlannedForward:
    """Stands in for the root's `forward`, with its name and signature."""

    def __init__(
        self, model: nn.Module, own: Callable[..., Any] | None, plan: PlanData, store: Store | None
    ) -> None:
        """`own` is the `forward` that was set on the instance before, if any."""
        self.plan, self.own = plan, own
        self._model, self._store = weakref.ref(model), store
        self._policy = _policy(plan)
        self._paths: dict[int, str] | None = None
        self._tapes: weakref.WeakSet[Tape] = weakref.WeakSet()
        sizes_vary = any(decision.max_size_bytes for decision in plan.decisions)
        self._guard = Guard(plan.layout.held_bytes, plan.layout.input_elements, sizes_vary)
        self._leaks = LeakWatch(plan.assumptions.grad_accumulation)
        self._running = False
        self.__name__, self.__doc__ = "forward", type(model).forward.__doc__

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
        """Libraries inspect `forward.__code__`, `__func__` and the like."""
        if name not in ("__code__", "__func__", "__self__", "__qualname__", "__annotations__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._call_uncompiled(args, kwargs)
        model, forward = self.model, self.__wrapped__
        if self._running or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        if in_functorch_transform() or (self._policy and active_pack_hook() is not None):
            if self._policy:
                self._guard.warn_of_bypass()
            return forward(*args, **kwargs)
        self._leaks.before_forward(model)
        first_node, tape = next_sequence_number(), None
        self._running = True
        try:
            if self._policy is None:
                output = forward(*args, **kwargs)
            else:
                self._paths = self._paths or module_paths(model)
                policy, store = self._policy, self._store
                scheduler = Scheduler(store, policy.window, policy.fetch_order) if store else None
                tape = Tape(scheduler, self._tapes)
                with Recorder(self._policy, self._paths, tape).recording(model):
                    output = forward(*args, **kwargs)
        finally:
            self._running = False
        self._guard.check(model, (args, kwargs), output, first_node, tape)
        self._leaks.after_forward(output)
        return output

    @never_compiled
    def _call_uncompiled(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._guard.warn_of_compilation()
        return self(*args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> PlannedForward:
        model, own = copy.deepcopy(self.model, memo), copy.deepcopy(self.own, memo)
        return PlannedForward(model, own, self.plan, self._store)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled model gets its plain forward, and so loads without this package."""
        if self.own:
            return functools.partial, (self.own,)
        return getattr, (self.model, "forward")


def install(plan: PlanData, model: nn.Module, offload_dir: Directory | None) -> None:
    """Replaces any plan that the model already has. Nothing changes if this raises."""
    check_match(plan, model)
    store = _store_for(plan, model, offload_dir)
    uninstall(model)
    vars(model)["forward"] = PlannedForward(model, vars(model).get("forward"), plan, store)


def uninstall(model: nn.Module) -> None:
    forward = vars(model).get("forward")
    if isinstance(forward, PlannedForward):
        if forward.own:
            vars(model)["forward"] = forward.own
        else:
            del vars(model)["forward"]


@contextmanager
def plans_lifted(model: nn.Module) -> Iterator[None]:
    """Let a model, or parts of it, that already have a plan run plainly for a while."""
    forwards = [(module, vars(module).get("forward")) for module in model.modules()]
    planned = [(module, f) for module, f in forwards if isinstance(f, PlannedForward)]
    for module, _ in planned:
        uninstall(module)
    try:
        yield
    finally:
        for module, forward in planned:
            vars(module)["forward"] = forward


def check_match(plan: PlanData, model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise PlannerError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    planned, actual = plan.layout.modules, describe_modules(model)
    for path in {**actual, **planned}:
        if planned.get(path) != actual.get(path):
            raise PlannerError(
                f"The plan is for another model. At {path or 'the root'!r} it expects "
                f"{planned.get(path, 'no module')}, and this model has "
                f"{actual.get(path, 'no module')}. Plan again for this model."
            )


def _store_for(plan: PlanData, model: nn.Module, offload_dir: Directory | None) -> Store | None:
    if all(decision.action != "offload" for decision in plan.decisions):
        return None
    planned_for_gpu = plan.assumptions.device == "cuda" and offload_dir is None
    if planned_for_gpu or any(parameter.is_cuda for parameter in model.parameters()):
        return PinnedStore()
    if offload_dir is None:
        raise PlannerError(
            "This plan offloads from the CPU. Say where to: plan.apply(model, offload_dir=...)."
        )
    if not os.path.isdir(offload_dir):
        raise PlannerError(f"offload_dir {offload_dir} is not a directory. Create it first.")
    return FileStore(offload_dir)


def _policy(plan: PlanData) -> Policy | None:
    choices: dict[str, dict[str, dict[int, Choice]]] = {}
    for name in plan.layout.passing:
        scope, op, _ = split_name(name)
        choices.setdefault(scope, {})[op] = {}
    busy, slicings = set(), {}
    for decision in plan.decisions:
        if decision.node in plan.layout.losses:
            if decision.action == "checkpoint":
                classes, links = plan.layout.losses[decision.node]
                slicings[decision.node] = Slicing(decision.slice_rows, classes, links)
            continue
        scope, op, position = split_name(decision.node)
        results = choices.setdefault(scope, {}).setdefault(op, {})
        if (choice := choice_of(decision)).how is not How.KEEP:
            results[position] = choice
            busy.add(scope)
    if not busy and not slicings:
        return None
    # A parent's own ops stay watched too: an untraced branch there may belong to a busy block.
    parents = set()
    for path in map(module_of, busy):
        while path:
            parents.add(path := path.rpartition(".")[0])
    busy.update(plan.layout.writers)
    return Policy(
        choices=choices,
        idle=frozenset(s for s in choices if s not in busy and module_of(s) not in parents),
        bystanders=frozenset(plan.layout.bystanders),
        unhooked=frozenset(plan.layout.unhooked),
        intercepted=frozenset(plan.layout.intercepted),
        slicings=slicings,
        regions=1
        + sum(d.recompute_flops for d in plan.decisions if d.action == "checkpoint")
        // _FLOPS_PER_REGION,
        drain_at=plan.layout.drain_at,
        window=plan.layout.window_bytes,
        fetch_order={node: rank for rank, node in enumerate(plan.layout.fetch_order)},
        recomputes=any(d.action == "checkpoint" and d.node not in slicings for d in plan.decisions),
    )
