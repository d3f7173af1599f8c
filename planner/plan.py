"""The plan that users hold."""

from __future__ import annotations

import pkgutil
import weakref
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from pydantic import Field, InstanceOf
from torch import nn
from torch.optim import Optimizer

from passes.actions.module_checkpoint.code import as_code
from passes.ir import PathLike
from passes.ir.errors import PlannerError
from passes.ir.plan import PlanData
from passes.rewrite import Replanner, install, prepare, uninstall
from passes.runtime.runner import Runner
from passes.step.optimizers import checked_optimizers, instances
from passes.torch_compat.compiler import Compilations

from .files.plan_file import from_yaml, to_yaml
from .files.yaml_io import write_text
from .ranks import same_on_all_ranks
from .report.summary import as_html, summarize

Model = TypeVar("Model", bound=nn.Module)


class Remembered(weakref.ref[Optimizer]):
    """A plan neither keeps its optimizer alive nor pickles it."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def still_alive(optimizers: Iterable[Remembered | None]) -> list[Optimizer]:
    return [alive for each in optimizers if each and (alive := each())]


@dataclass(frozen=True)
class Request:
    """What `optimize` was given beyond a plan's assumptions. Copies and pickles go without."""

    loss_fn: Callable[..., Any] | None = None
    target: Any = None
    optimizers: tuple[str | Remembered, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    compilations: Compilations | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Request, ()

    def replanner(self, runner: Runner) -> Replanner:
        """Only this needs the tracer and the solver, so they are not imported before."""
        return pkgutil.resolve_name("planner.adaptive.recompiled:replanner")(self, runner)


class Plan(PlanData):
    """A decision for each node of a training step, and what is predicted to come of them."""

    offload_dir: str | None = Field(default=None, exclude=True, repr=False)
    """As given to `optimize`. It belongs to one machine, so it is not saved."""
    optimizers: tuple[Any, ...] = Field(default=(), exclude=True, repr=False)
    """The same, if the plan offloads states."""
    request: InstanceOf[Request] = Field(default_factory=Request, exclude=True, repr=False)

    def apply(
        self,
        model: Model,
        *,
        optimizer: Optimizer | list[Optimizer] | None = None,
        offload_dir: PathLike | None = None,
    ) -> Model:
        """Change the model in place, and return it. This replaces any plan that it has.

        For a model under DDP or FSDP, call it on every rank.

        Args:
            model: The one that was planned, or another with the same modules and shapes.
            optimizer: Its state is offloaded from now on, and not only from its next step.
            offload_dir: Where the CPU offloads to, unless `optimize` was told.
        """
        several = optimizer if isinstance(optimizer, (list, tuple)) else [optimizer]
        if optimizer is None:
            several = still_alive(self.optimizers)
        if not all(isinstance(each, Optimizer) for each in several):
            raise PlannerError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}.")
        runner = same_on_all_ranks(
            model, self, lambda: prepare(self, model, offload_dir or self.offload_dir)
        )
        install(runner, model, instances(checked_optimizers(several)), self.request.replanner)
        return model

    def remove(self, model: Model) -> Model:
        """Undo `apply`, and bring offloaded states back. Without a plan, nothing happens."""
        uninstall(model)
        return model

    def code(self) -> str:
        """The source of a function `apply(model)` that imports only torch.

        The plan must have been made with `regions="modules"`.
        """
        return as_code(self)

    def save(self, path: PathLike) -> None:
        """Write it as YAML to `path`, whole or not at all."""
        write_text(path, to_yaml(self))

    @classmethod
    def load(cls, path: PathLike) -> Plan:
        """Read the YAML at `path`. If it was edited, the predictions are `None`."""
        return from_yaml(cls, path)

    def __eq__(self, other: object) -> bool:
        """A plan equals its saved copy, which has no `offload_dir` and groups its decisions."""
        return isinstance(other, Plan) and _contents(self) == _contents(other)

    def __hash__(self) -> int:
        return hash((self.budget_bytes, frozenset(self.decisions)))

    def _repr_html_(self) -> str:
        return as_html(self)

    def __str__(self) -> str:
        return summarize(self)


def _contents(plan: Plan) -> tuple[object, ...]:
    return plan.model_dump(exclude={"decisions"}), set(plan.decisions)
