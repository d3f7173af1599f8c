"""Presets, the card that is at hand, and the host."""

import pytest
import torch

from passes.devices import device_at
from passes.devices.cuda import Cuda
from planner import PlannerError
from planner.hardware import host_memory_bytes, is_guessed, load_hardware, presets

GIB = 1 << 30


def test_every_preset_loads_and_each_card_has_one_with_a_source():
    found = {name: load_hardware(name, device_at("cpu")) for name in presets()}
    assert all(name == preset.name for name, preset in found.items())
    owned = {"rtx3060", "rtx3090", "rtx4090", "rtx5090", "rtx-a6000", "t4", "l4", "l40s", "a10g"}
    assert found.keys() == owned | {"cpu", "a100-40gb", "a100-80gb", "h100", "h200", "b200"}
    cards = [card for preset in found.values() for card in preset.cards]
    assert len(cards) == len(set(cards)) >= len(found) - 1
    assert all(
        "/" in presets()[name].read_text().split("format:")[0] for name in found.keys() - {"cpu"}
    )


@pytest.mark.parametrize(
    ("name", "capability", "size", "preset", "is_a_guess"),
    [
        ("NVIDIA L40S", (8, 9), 44, "l40s", False),
        ("NVIDIA L4", (8, 9), 22, "l4", False),
        ("NVIDIA A100-SXM4-80GB", (8, 0), 79, "a100-80gb", False),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", (8, 9), 16, "l4", True),
        ("NVIDIA H100 PCIe", (9, 0), 79, "h100", True),
        ("AMD Instinct MI300X", (9, 4), 192, "b200", True),
    ],
)
def test_cards_match_by_their_whole_name(name, capability, size, preset, is_a_guess, monkeypatch):
    card = {"name": name, "capability": capability, "memory_bytes": size * GIB}
    monkeypatch.setattr(Cuda, "card", lambda _: card | {"workspace_bytes": 123})
    found = load_hardware(None, device_at("cuda"))
    assert found.flops == load_hardware(preset, device_at("cpu")).flops
    assert (found.name, found.memory_bytes, found.workspace_bytes) == (name, size * GIB, 123)
    assert is_guessed(found, device_at("cuda")) == is_a_guess


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": GIB}),
        ("0::/job/step", {"job/memory.max": GIB, "job/step/memory.max": "max"}),
        ("4:memory:/docker/abc\n3:cpu:/", {"memory/memory.limit_in_bytes": GIB}),
    ],
)
def test_host_memory_is_within_a_containers_limit(membership, limits, tmp_path):
    assert host_memory_bytes(tmp_path) > GIB
    files = {f"sys/fs/cgroup/{name}": limit for name, limit in limits.items()}
    for name, text in (files | {"proc/self/cgroup": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert host_memory_bytes(tmp_path) == GIB


@pytest.mark.parametrize("place", ["mps", "xpu:0"])
def test_other_accelerators_are_refused_by_name(place):
    with pytest.raises(PlannerError, match=f"is on {place}. Plans run on the CPU and on CUDA"):
        device_at(torch.device(place))
