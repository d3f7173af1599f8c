"""How a planned model is wrapped, which may change at any time after `apply`."""

import weakref
from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..compiled.step import hooks_around_compiled_calls
from ..introspect.grad_fns import needs_a_note
from ..introspect.modules import compiled_modules, module_paths, named_modules
from ..ir.errors import PlannerError
from ..ir.names import enclosing, module_in
from ..ir.plan import PlanData
from ..ir.transforms import Installed
from ..step.checkpointing import their_checkpoints
from ..step.distributed import describe_units, find_parallelism
from ..torch_compat.fsdp import fsdp_slots
from ..torch_compat.modules import (
    active_ddp,
    children_of,
    compiled_in_place,
    ddp_slots,
    is_sharded,
    parameters_of,
)
from .monitor.resident import Tables


class Wrapping:
    """It holds no reference to the root, whose forward holds it."""

    def __init__(self, model: nn.Module, plan: PlanData, installed: Sequence[Installed]) -> None:
        check_wrappers(plan, model, installed)
        root, *others = modules = list(model.modules())
        self._families = list(filter(None, map(children_of, modules)))
        self._fingerprint = self._take_fingerprint(root)
        self.paths, self.tables = module_paths(model), Tables(modules)
        tables = [
            table
            for table in map(parameters_of, modules)
            if any(p is not None for p in table.values())
        ]
        self._tables = [*tables[:: 1 + len(tables) // 3], *tables[-1:]]
        self.parallel_slots = [slot for m in others if is_sharded(m) for slot in fsdp_slots(m)]
        """What DDP and FSDP run inside the forward. The trace left it out."""
        for module in others:
            if isinstance(module, DistributedDataParallel):
                self.parallel_slots += ddp_slots(module)
        self.wrappers = [wrapper for each in installed for wrapper in each.wrappers(model)]
        self.their_checkpoints = list(
            their_checkpoints(model) if plan.layout.replaces_checkpointing else ()
        )
        self.compiled = {path for path, _, _ in compiled_modules(model)}
        self.compiled_in_place = hooks_around_compiled_calls(model)
        named, wrapped = named_modules(model), {wrapper.path for wrapper in self.wrappers}
        # A region holds the modules inside it to how they were in its first run.
        outside = (p for p in plan.layout.drop_on_return if wrapped.isdisjoint(enclosing(p)))
        self.drop_on_return = {path: named[path] for path in outside if path in named}
        noted = {module_in(d.node) for d in plan.decisions if d.grad_fn and needs_a_note(d.grad_fn)}
        self.noted_layers = [named[path] for path in noted if path in named]
        """Their results are dropped from the autograd graph, whose nodes lack an argument."""
        outermost = next(filter(is_sharded, modules), None)
        self.sharded_root = (lambda: None) if outermost is None else weakref.ref(outermost)

    def sample_parameters(self) -> list[nn.Parameter]:
        """A few parameters from all over the model, which show where it is now."""
        return [p for table in self._tables for p in table.values() if p is not None]

    def is_current(self, model: nn.Module) -> bool:
        return self._take_fingerprint(model) == self._fingerprint

    def _take_fingerprint(self, model: nn.Module) -> tuple[Any, ...]:
        # This runs in every forward, and is ten times as fast as `model.modules()`.
        modules = [m for family in self._families for m in family.values() if m is not None]
        each = (list(map(aspect, modules)) for aspect in (id, type, compiled_in_place))
        return type(model), id(active_ddp()), *each


def check_wrappers(
    plan: PlanData,
    model: nn.Module,
    installed: Sequence[Installed],
    may_be_wrapped_later: bool = False,
) -> None:
    parallelism, assumed = find_parallelism(model), plan.assumptions
    for each in installed:
        each.check(model)
    if uncounted := parallelism.ddp_holds(assumed.grad_accumulation).difference(assumed.ddp or ()):
        raise PlannerError(
            f"The plan leaves no room for DDP's {' and '.join(sorted(uncounted))}. Wrap the model "
            "first, and pass the wrapper to optimize. For DDP's default settings, planning the "
            "plain model with ddp=True works too."
        )
    planned, actual = plan.layout.units, describe_units(parallelism, model)
    if may_be_wrapped_later and not actual:
        return
    for path in {**actual, **planned}:
        if planned.get(path) != actual.get(path):
            raise PlannerError(
                f"The plan is for another sharding. At {path or 'the root'!r} it expects "
                f"{_unit(planned.get(path))}, and this model has {_unit(actual.get(path))}. "
                "Call fully_shard first, then optimize, then apply."
            )


def _unit(settings: str | None) -> str:
    return f"an FSDP unit ({settings})" if settings else "no FSDP unit"
