"""From options to the step that is planned, and between that and a plan's assumptions."""

import math
import re
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from cost_models.hardware import Hardware
from passes.actions import REGISTRY
from passes.devices import device_at
from passes.devices.base import Device
from passes.introspect.modules import describe_precision
from passes.ir.actions import KEEP, SavedTensorAction
from passes.ir.errors import PlannerError
from passes.ir.plan import Assumptions
from passes.step.distributed import ranks_on_this_host
from passes.step.optimizers import Optimizers, checked_optimizers, name_of
from passes.step.workload import Workload, assuming_parallelism, describe_inputs, describe_step

from .budget import parse_budget
from .hardware import presets
from .options import Options, check_offload_dir


def workload_of(
    model: nn.Module, sample_input: Any, options: Options, kwargs: dict[str, Any] | None = None
) -> Workload:
    step = options.loss_fn, options.target, options.grad_accumulation
    dtype = options.fsdp_dtype
    dtype = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    workload = replace(
        describe_step(model, sample_input, *step, kwargs),
        replaces_checkpointing=options.recompute and options.regions == "nodes",
    )
    return assuming_parallelism(workload, options.ddp, options.fsdp, dtype)


def permissions(
    options: Options, hardware: Hardware, device: Device
) -> tuple[frozenset[SavedTensorAction], int | None]:
    """The actions that a plan may take, and the most that it may offload."""
    host_budget, folder = _host_budget(options.host_budget, hardware), options.offload_dir
    check_offload_dir(folder)
    if hardware.kind.is_host and not device.kind.is_host:
        raise PlannerError(f"The model is on a GPU, and the hardware {hardware.name} is a CPU.")
    has_room = host_budget != 0 and not (hardware.kind.is_host and folder is None)
    allowed = (
        action
        for action in REGISTRY.actions
        if action is not KEEP and (options.recompute or not action.replays)
        if (options.offload and has_room) or not action.uses_host
    )
    return frozenset(allowed), host_budget


def options_assumed(assumed: Assumptions, own_optimizer: Any) -> dict[str, Any]:
    """Those that a plan was made with. It knows an optimizer instance only by its class."""
    is_the_one = name_of(checked_optimizers(own_optimizer)) == assumed.optimizer
    return {
        "optimizer": own_optimizer if is_the_one else assumed.optimizer,
        "grad_accumulation": assumed.grad_accumulation,
        "offload_states": bool(assumed.offload_states),
        "hardware": assumed.hardware if assumed.hardware in presets() else None,
        "host_budget": assumed.host_budget_bytes,
        "exact": assumed.exact,
        "regions": assumed.regions or "nodes",
        "ddp": bool(assumed.ddp),
        "fsdp": assumed.fsdp,
        "fsdp_dtype": assumed.fsdp_dtype,
    }


def _host_budget(given: float | str | None, hardware: Hardware) -> int | None:
    if given is None:
        return hardware.host_memory_bytes and hardware.host_memory_bytes // (
            2 * ranks_on_this_host()
        )
    if re.fullmatch(r"0+\.?0*\s*[kmgt]?i?b?", str(given).strip().lower()):
        return 0
    budget = parse_budget(given)
    if budget.kind != "bytes":
        raise PlannerError(f"host_budget must be a size such as 64GB, not {given!r}.")
    return math.floor(budget.amount)


def assumptions_of(
    workload: Workload, optimizers: Optimizers, hardware: Hardware, host_budget: int | None
) -> Assumptions:
    def short(dtype: torch.dtype) -> Any:
        return str(dtype).removeprefix("torch.")

    device, units = workload.device.kind.name, workload.parallelism.units
    autocast = (
        short(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else None
    )
    return Assumptions(
        inputs=describe_inputs(workload.args, workload.kwargs)
        + describe_inputs((), {"target": workload.target}),
        optimizer=name_of(optimizers),
        grad_accumulation=workload.grad_accumulation,
        precision=describe_precision(workload.model),
        autocast=autocast,
        hardware=hardware.name,
        device=hardware.device,
        host_budget_bytes=host_budget,
        ddp=tuple(sorted(workload.parallelism.ddp_holds(workload.grad_accumulation))) or None,
        fsdp=max((unit.ranks for unit in units), default=None),
        fsdp_dtype=next((short(unit.param_dtype) for unit in units if unit.param_dtype), None),
        settings=device_at(hardware.device).settings(),
        fsdp_no_sync=any(not unit.syncs for unit in units) or None,
    )
