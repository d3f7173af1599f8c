"""Hardware presets and files, and how much of a device a budget may take."""

import difflib
import math
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
import yaml
from pydantic import ValidationError
from torch import Tensor, UntypedStorage

from cost_models.hardware import Hardware
from passes.devices.base import Device
from passes.introspect.tensors import all_storages, is_offloaded, tensors_of_batch
from passes.ir import PathLike
from passes.ir.errors import PlannerError
from passes.ir.graph import Trace, costs_of, storages_in
from passes.step.optimizers import Optimizers, instances
from passes.step.workload import Workload

from .files.yaml_io import check_format, first_fault, read_yaml, write_text

FORMAT = 1
_LONGEST_STEP, _MOST_BYTES = 2e6, 1 << 50


def presets() -> dict[str, Path]:
    installed = Path(__file__).with_name("presets")
    folder = installed if installed.is_dir() else Path(__file__).parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def preset_at_hand() -> str | None:
    """That of this machine's card, if it has one."""
    card = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return next(
        (name for name, path in presets().items() if card and card in _read(path).cards), None
    )


def load_hardware(hardware: PathLike | None, device: Device) -> Hardware:
    """From a preset's name or a file's path, or else for the device that the model is on."""
    known = presets()
    if hardware is None:
        return _for_device(device, known)
    if not isinstance(hardware, (str, os.PathLike)):
        raise PlannerError(f"hardware must be a preset's name or a path, not {hardware!r}.")
    name = os.fspath(hardware).strip().lower()
    if isinstance(hardware, str) and name in known:
        return _read(known[name])
    if Path(hardware).suffix or Path(hardware).exists():
        return _read(hardware)
    nearest = difflib.get_close_matches(name, known, n=1, cutoff=0.4)
    guess = f" Did you mean {nearest[0]}?" if nearest else ""
    raise PlannerError(
        f"There is no hardware preset {os.fspath(hardware)!r}.{guess} "
        f"Choose from {', '.join(known)}, or give the path of a hardware file."
    )


def save_hardware(hardware: Hardware, path: PathLike) -> None:
    write_text(
        path,
        yaml.safe_dump(hardware.model_dump(mode="json", exclude_defaults=True), sort_keys=False),
    )


def check_is_plausible(hardware: Hardware, trace: Trace) -> None:
    """The solver counts nanoseconds and bytes in 64 bits."""
    ops, nbytes = len(trace.graph.nodes), sum(s.nbytes for s in storages_in(trace.graph))
    seconds = {
        "flops, op_flops, op_seconds, memory_bandwidth, efficiency and launch_seconds": sum(
            cost.seconds for cost in costs_of(trace.graph)
        ),
        "offload_bandwidth": nbytes / hardware.offload_bandwidth / hardware.efficiency,
        "fetch_bandwidth": nbytes / hardware.fetch_bandwidth / hardware.efficiency,
        "record_seconds": ops * hardware.record_seconds,
        "region_seconds": ops * hardware.region_seconds,
        "op_flops": nbytes / min(hardware.op_flops.values(), default=math.inf),
    }
    for fields in (fields for fields, total in seconds.items() if not total < _LONGEST_STEP):
        raise PlannerError(
            f"On the hardware {hardware.name!r}, one step would take weeks. Check its {fields}: "
            "rates are in FLOPs or bytes per second, and times in seconds."
        )
    if hardware.workspace_bytes > _MOST_BYTES:
        raise PlannerError(f"The hardware {hardware.name!r} has absurd workspace_bytes. Check it.")


def is_guessed(hardware: Hardware, device: Device) -> bool:
    """Whether the card at hand has taken the rates of another."""
    return device.card().get("name") == hardware.name and hardware.name not in hardware.cards


def _for_device(device: Device, known: dict[str, Path]) -> Hardware:
    card = device.card()
    if not card:
        return _read(known["cpu"])

    def distance(preset: Hardware) -> tuple[float, ...]:
        size = abs(math.log((preset.memory_bytes or 1) / card["memory_bytes"]))
        return card["name"] not in preset.cards, preset.capability != card["capability"], size

    presets = (preset for preset in map(_read, known.values()) if preset.cards)
    own = card | {"host_memory_bytes": host_memory_bytes() // max(1, torch.cuda.device_count())}
    return min(presets, key=distance).model_copy(update=own)


def host_memory_bytes(root: Path = Path("/")) -> int:
    """The machine's RAM, or the limit of a container or a batch job if that is less."""
    membership = root / "proc/self/cgroup"
    lines = membership.read_text().splitlines() if membership.exists() else []
    groups = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines]
    folders = {folder for group in groups for folder in (group, *group.parents)}
    top = root / "sys/fs/cgroup"
    files = [top / folder / "memory.max" for folder in folders]
    files += [top / "memory" / folder / "memory.limit_in_bytes" for folder in folders]
    limits = (file.read_text().strip() for file in files if file.exists())
    return min([psutil.virtual_memory().total, *map(int, filter(str.isdecimal, limits))])


def _read(path: PathLike) -> Hardware:
    document = read_yaml(path)
    check_format(document, path, FORMAT)
    try:
        return Hardware.model_validate(document)
    except ValidationError as error:
        raise PlannerError(f"{path} is not a hardware file. {first_fault(error)}.") from error


# Kernels that are loaded later, and pages that expandable segments use only in part.
_LEAST_HEADROOM, _HEADROOM_SHARE = 400 * 10**6, 0.05
# What fixed segments can leave reserved but unusable. Up to 18% of a card has been seen.
_FRAGMENTATION_SHARE = 0.25


class Room(NamedTuple):
    auto_bytes: int
    """The most that is safe."""
    fragmented_bytes: int
    """The same, unless expandable segments are switched on."""


def room_for(workload: Workload, optimizers: Optimizers, hardware: Hardware) -> Room:
    device, capacity = workload.device, hardware.memory_bytes or host_memory_bytes()
    room, can_expand = capacity - hardware.headroom_bytes, True
    if hardware.kind.is_host:
        return Room(room, room)
    card, available = device.card(), device.available_bytes()
    if available is not None and card["name"] in (hardware.name, *hardware.cards):
        headroom = max(_LEAST_HEADROOM, int(_HEADROOM_SHARE * capacity))
        room = min(room, available + resident_bytes(workload, optimizers) - headroom)
        can_expand = device.can_expand_segments()
    fragmented = int((1 - _FRAGMENTATION_SHARE) * room)
    return Room(room if can_expand else fragmented, fragmented)


def resident_bytes(workload: Workload, optimizers: Optimizers) -> int:
    """What is on the device already, of all that the budget counts."""
    model, batch = workload.model, (workload.args, workload.kwargs, workload.target)
    gradients = [parameter.grad for parameter in model.parameters()]
    state = [optimizer.state for optimizer in instances(optimizers)]
    tensors: list[Tensor] = [*model.parameters(), *model.buffers()]
    tensors += tensors_of_batch((batch, gradients, state))
    return _bytes_on(workload.device, all_storages(tensors))


def _bytes_on(device: Device, storages: Iterable[UntypedStorage]) -> int:
    return sum(s.nbytes() for s in set(storages) if device.holds(s) and not is_offloaded(s))
