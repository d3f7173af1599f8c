"""A function as a module, whose children are the models that it reaches."""

import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from passes.introspect.modules import on_module_calls, refuse_lazy_modules, unwrapped
from passes.introspect.reachable import Place, reachable
from passes.step.optimizers import checked_optimizers, instances
from passes.torch_compat.modules import children_of, is_compiled_in_place, parameters_of

from ..options import Options
from .signature import Arguments

Held = nn.Module | nn.Parameter


class Unlisted(BaseException):
    """Its argument refers weakly to a model that was called, and had not been found.

    It is no `Exception`, so that neither the user's code nor the tracer catches it.
    """


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any], parts: Mapping[str, Held]) -> None:
        super().__init__()
        vars(self)["_function"] = function  # It may be a module, which is then a part already.
        for name, part in parts.items():
            (children_of if isinstance(part, nn.Module) else parameters_of)(self)[name] = part

    def calling(self, function: Callable[..., Any]) -> "Function":
        vars(self)["_function"] = function
        return self

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return vars(self)["_function"](*args, **kwargs)


class Reach:
    """The models and loose parameters that a function gets at, by the names that it uses."""

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Mapping[str, Any],
        given: Mapping[str, nn.Module],
        others: Iterable[Any],
    ) -> None:
        """`given` are named by the caller. `others` are optimizers, and models seen to run."""
        others = list(others)
        own = list(_held_by([function]))
        self._places = [(place, part) for _, place, part in own if isinstance(part, nn.Module)]
        names = [*own, *_held_by([dict(arguments), others])]
        called = [*given.values(), *(other for other in others if isinstance(other, nn.Module))]
        found = [*given.values(), *_runnable([part for _, _, part in names], called)]
        named: dict[int, object] = {id(unwrapped(part)): name for name, part in given.items()}
        for name, _, part in (each for each in names if isinstance(each[0], str)):
            named.setdefault(id(unwrapped(part) if isinstance(part, nn.Module) else part), name)
        parts: dict[str, Held] = {}
        for part in _outermost(found, list(given.values())):
            inner = unwrapped(part) if isinstance(part, nn.Module) else part
            stem = re.sub(r"\W", "_", str(named.get(id(inner), type(inner).__name__.lower())))
            free = (stem if n == 1 else f"{stem}_{n}" for n in range(1, len(parts) + 2))
            parts[next(name for name in free if name not in parts)] = part
        self.root = Function(function, parts)
        things = (thing for _, thing in reachable([function, dict(arguments), others], False))
        self.optimizers = weakref.WeakSet(t for t in things if issubclass(type(t), Optimizer))
        self.identity = tuple(weakref.ref(module) for module in self.root.children())

    def is_current(self) -> bool:
        """False once a variable has been given another model."""
        return all(place.get() is part for place, part in self._places)


class Models:
    """A function's `Reach`, found again whenever it may have changed."""

    def __init__(self) -> None:
        self._reach: Reach | None = None
        self._reached_through: object = None
        self._unlisted: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.passing: set[type] = set()
        """Classes of models that the function itself builds."""

    @property
    def root(self) -> Function:
        assert self._reach
        return self._reach.root

    @property
    def identity(self) -> object:
        return self._reach and self._reach.identity

    @property
    def optimizers(self) -> list[Optimizer]:
        """Those that the function could step."""
        return list(self._reach.optimizers) if self._reach else []

    def add_unlisted(self, model: nn.Module | None, kind: type) -> None:
        """`model` is None if it has not outlived the call."""
        if model is None or model in self._unlisted:
            self.passing.add(kind)
        else:
            self._unlisted.add(model)
        self._reach = None

    def find(
        self,
        function: Callable[..., Any],
        arguments: Arguments,
        passed: list[Any],
        given: Mapping[str, nn.Module],
        options: Options,
    ) -> bool:
        """`passed` are the models among the arguments. Returns whether `root` is a new one."""
        through = id(getattr(function, "__self__", None)), passed, [*map(id, given.values())]
        if self._reach and through == self._reached_through and self._reach.is_current():
            self._reach.root.calling(function)
            return False
        optimizers = instances(checked_optimizers(options.optimizer))
        others = [*self._unlisted, *optimizers, options.loss_fn]
        # A call that does not suit the signature raises Python's own error.
        signature = inspect.signature(function, follow_wrapped=False)
        named = signature.bind(*arguments[0], **arguments[1]).arguments
        refuse_lazy_modules((reach := Reach(function, named, given, others)).root)
        self._reach, self._reached_through = reach, through
        return True


def _held_by(roots: list[Any]) -> Iterator[tuple[object, Place, Held]]:
    for place, part in reachable(roots, enters_modules=False):
        if issubclass(type(part), (nn.Module, nn.Parameter)):
            yield place.name, place, part


def _tensors_of(part: Held) -> list[nn.Parameter]:
    return list(part.parameters()) if isinstance(part, nn.Module) else [part]


def _runnable(parts: list[Held], called: list[nn.Module]) -> Iterator[Held]:
    """What is not built yet, or is on another card, counts only once it is seen to run."""
    places = [p.device for part in (*called, *parts) for p in _tensors_of(part)]
    cards = [place for place in places if place.type not in ("cpu", "meta")]
    usable = {torch.device("cpu"), *cards[:1]}
    for part in parts:
        own = _tensors_of(part)
        is_usable = all(p.device in usable and not nn.parameter.is_lazy(p) for p in own)
        if is_usable or any(part is other for other in called):
            yield part


def _outermost(parts: list[Held], given: list[nn.Module]) -> list[Held]:
    """A given model stands for whatever wraps it."""
    distinct, chosen = {id(part): part for part in parts}, set(map(id, given))
    inside = {
        key: {*map(id, part.modules()), *map(id, part.parameters())} - {key}
        for key, part in distinct.items()
        if isinstance(part, nn.Module)
    }
    wrappers = {key for key, own in inside.items() if key not in chosen and own & chosen}
    hidden = wrappers.union(*(own for key, own in inside.items() if key not in wrappers))
    return [part for key, part in distinct.items() if key not in hidden]


@contextmanager
def watching_for_others(root: Function, passing: set[type]) -> Iterator[None]:
    """Raise `Unlisted` before a model runs that is no part of `root`, nor of a `passing` class."""
    listed = set(map(id, root.modules()))

    def is_other(thing: object) -> bool:
        is_new = isinstance(thing, nn.Module) and id(thing) not in listed
        return is_new and type(thing) not in passing and bool(_tensors_of(thing))  # type: ignore[arg-type]

    def enter(module: nn.Module, args: Any) -> None:
        if type(module) in passing:
            listed.update(map(id, module.modules()))
        elif is_other(module):
            frame = inspect.currentframe()
            while frame and frame.f_code is not Function.forward.__code__:
                owner = frame.f_locals.get("self")  # It may have been entered by another method.
                module, frame = (
                    owner if owner is not None and is_other(owner) else module,
                    frame.f_back,
                )
            raise Unlisted(weakref.ref(module), type(module))

    with on_module_calls(enter, lambda *_: None):
        yield


def state_of(root: Function) -> tuple[object, list[nn.Module], list[nn.Parameter]]:
    """All about the models that decides what a step does, and their modules and parameters."""
    modules: list[nn.Module] = [root]
    for module in modules:  # This runs in every call, and is ten times as fast as `modules()`.
        modules += [child for child in children_of(module).values() if child is not None]
    parameters = [p for m in modules for p in parameters_of(m).values() if p is not None]
    state = (
        tuple([(type(m), m.training, is_compiled_in_place(m)) for m in modules]),
        tuple([(p.requires_grad, p.dtype, p.device, p.shape) for p in parameters]),
        tuple(
            torch.is_autocast_enabled(d) and torch.get_autocast_dtype(d) for d in ("cpu", "cuda")
        ),
    )
    return state, modules, parameters
