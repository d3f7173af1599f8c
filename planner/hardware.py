"""Hardware presets and files."""

from __future__ import annotations

import difflib
import os
from pathlib import Path

import torch
import yaml
from pydantic import ValidationError

from cost_models.hardware import Hardware
from passes.errors import PlannerError

from .files import PathLike, check_format, first_fault, read_yaml, write_text

FORMAT = 1


def presets() -> dict[str, Path]:
    installed = Path(__file__).with_name("presets")
    folder = installed if installed.is_dir() else Path(__file__).parents[1] / "configs"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}


def load_hardware(hardware: PathLike | None, device: torch.device) -> Hardware:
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
    write_text(path, yaml.safe_dump(hardware.model_dump(exclude_defaults=True), sort_keys=False))


def capacity_bytes(hardware: Hardware) -> int:
    return hardware.memory_bytes or _host_memory()


def _for_device(device: torch.device, known: dict[str, Path]) -> Hardware:
    if device.type == "cpu":
        return _read(known["cpu"])
    properties = torch.cuda.get_device_properties(device)
    # An unknown GPU gets the rates of a common one. Its memory, and the host's, are its own.
    model = properties.name.lower().replace(" ", "")
    preset = next((name for name in known if name.partition("-")[0] in model), "a100-80gb")
    workspace = known["h100" if properties.major >= 9 else preset]
    own = {
        "name": properties.name,
        "memory_bytes": properties.total_memory,
        "headroom_bytes": max(10**9, properties.total_memory // 20),
        "workspace_bytes": _read(workspace).workspace_bytes,
        "host_memory_bytes": _host_memory() // torch.cuda.device_count(),
    }
    return _read(known[preset]).model_copy(update=own)


def _host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _read(path: PathLike) -> Hardware:
    document = read_yaml(path)
    check_format(document, path, FORMAT)
    try:
        return Hardware.model_validate(document)
    except ValidationError as error:
        raise PlannerError(f"{path} is not a hardware file. {first_fault(error)}.") from error
