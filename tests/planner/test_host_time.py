"""The host's time: how it is fitted, and what the solver does about it."""

import pytest
import torch
from torch import nn

from passes.devices import device_at
from planner import analyze, optimize
from planner.hardware import load_hardware, save_hardware
from planner.host_time import _stack, split_seconds


def test_the_constants_come_back_from_the_times_that_they_give():
    record, region, op = 40e-6, 300e-6, 25e-6
    node = 3 * record + op
    fitted = split_seconds(6 * node + region, 3 * (node + region), op)
    assert fitted == pytest.approx({"record_seconds": record, "region_seconds": region})
    assert split_seconds(1e-3, -1e-3, 1.0) == {"record_seconds": 0, "region_seconds": 0}


def test_the_reference_plans_replay_the_ops_that_the_fit_counts():
    def products(dropped):
        model = _stack(x := torch.randn(64, 32), dropped)
        loss = model(x).sum()
        with torch.profiler.profile() as profile:
            loss.backward()
        return sum(event.name == "aten::mul" for event in profile.events())

    plain = products(range(0))
    assert (products(range(1, 7)) - plain, products(range(1, 7, 2)) - plain) == (8 * 6, 8 * 3)


class Mixed(nn.Module):
    """It saves many small tensors that are cheap to make again, and a large one that is not."""

    def __init__(self):
        super().__init__()
        self.up, self.scale = nn.Linear(256, 2048), nn.Parameter(torch.ones(256))

    def forward(self, x):
        wide = self.up(x).sin().view(len(x), 8, 256).sum(1)
        for _ in range(12):
            x = x * self.scale
        return x + wide


@pytest.mark.slow
def test_a_step_bound_by_launches_drops_few_large_tensors(tmp_path):
    def dropped(**host):
        card = load_hardware("t4", device_at("cpu")).model_copy(update=host)
        save_hardware(card, path := tmp_path / "card.yaml")
        with torch.device("meta"):
            model, x = nn.Sequential(*(Mixed() for _ in range(8))), torch.empty(2048, 256)
        plan = optimize(model, x, "80%", loss_fn=torch.sum, hardware=path, offload=False)
        return [d.size_bytes for d in plan.decisions if d.action == "checkpoint"]

    quick, slow = dropped(launch_seconds=1e-8), dropped(launch_seconds=2e-4, record_seconds=1e-3)
    assert 3 * len(slow) < len(quick) and sum(slow) / len(slow) > 4 * max(quick)


def test_the_prediction_counts_each_module_call_once_anything_is_dropped(tmp_path):
    cpu = load_hardware("cpu", device_at("cpu")).model_copy(update={"record_seconds": 1e-4})
    save_hardware(cpu, path := tmp_path / "cpu.yaml")

    def extra_seconds(idle_modules, budget):
        model = nn.Sequential(*(Mixed() for _ in range(3)))
        model.extend(nn.Identity() for _ in range(idle_modules))
        analysis = analyze(model, torch.randn(512, 256), hardware=path)
        unplanned = analysis.search.baseline.lowered.step_seconds
        return analysis.plan(budget).predicted_overhead * unplanned

    assert extra_seconds(50, "80%") - extra_seconds(0, "80%") == pytest.approx(50e-4, rel=0.01)
    assert extra_seconds(50, "100%") == 0
