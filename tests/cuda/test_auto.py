"""`budget="auto"`, and running out of memory. Each takes a process, since settings last."""

import random

import pytest
import torch
from torch import nn

from passes.torch_compat.backends import allocator_settings, set_allocator_settings
from planner import PlanWarning, within
from tests.cuda.rig import encoder, in_a_fresh_process, peak_of
from tests.meter import Job

LEFT = 6 * 10**9


def fill_the_card(left=LEFT):
    return torch.empty(torch.cuda.mem_get_info()[0] - left, dtype=torch.uint8, device="cuda")


def mlp():
    with torch.device("cuda"):
        blocks = (
            nn.Sequential(nn.Linear(1024, 3072), nn.GELU(), nn.Linear(3072, 1024))
            for _ in range(12)
        )
        return Job(nn.Sequential(*blocks), torch.randn(40_000, 1024))


def train_on_auto(settings):
    if settings:
        set_allocator_settings(settings)
    other, job = fill_the_card(left=9 * 10**9), mlp()
    plan = job.plan("auto", offload=False, time_limit=2)
    untouched = not allocator_settings()[1]
    plan.apply(job.model)
    lengths = [40_000, *random.Random(0).sample(range(10_000, 40_000), 40), 40_000]
    peak = peak_of(job, batches=[job.batch[:length] for length in lengths]) - other.nbytes
    return plan, peak, untouched, allocator_settings()


def test_auto_counts_what_else_is_there_and_stops_fragmentation():
    plan, peak, untouched, (_, is_expandable) = in_a_fresh_process(train_on_auto, "")
    assert 0.9 * plan.budget_bytes < peak <= plan.budget_bytes < plan.baseline_peak_bytes
    assert untouched and is_expandable and "expandable segments" in " ".join(plan.notes)


def test_auto_leaves_the_users_settings_alone_and_room_for_fragmentation():
    settings = "garbage_collection_threshold:0.9"
    plan, peak, _, after = in_a_fresh_process(train_on_auto, settings)
    assert peak <= plan.budget_bytes and after == (settings, False)
    assert "expandable" not in " ".join(plan.notes)


def train_within_auto():
    other, model = fill_the_card(left=9 * 10**9), mlp().model
    optimizer = torch.optim.AdamW(model.parameters())

    @within("auto", optimizer=optimizer, offload=False, time_limit=1)
    def loss_of(x):
        return model(x).mean()

    for length in [*random.Random(0).sample(range(10_000, 40_000), 40), 40_000]:
        loss_of(torch.randn(length, 1024, device="cuda")).backward()
        optimizer.step()
        optimizer.zero_grad()
    return loss_of.plans, torch.cuda.max_memory_allocated() - other.nbytes


def test_within_auto_trains_on_varying_lengths():
    plans, peak = in_a_fresh_process(train_within_auto)
    assert 0.9 * plans[-1].budget_bytes < peak <= plans[-1].budget_bytes
    assert plans[0].predicted_overhead < plans[-1].predicted_overhead and len(plans) <= 12


def run_under_other_settings():
    job = encoder()
    job.plan("auto").apply(job.model)
    set_allocator_settings("expandable_segments:False")
    with pytest.warns(PlanWarning, match="expandable_segments:True"):
        job.forward()
    return allocator_settings()[1]


def test_a_plan_that_counts_on_expandable_segments_warns_where_they_are_ruled_out():
    assert in_a_fresh_process(run_under_other_settings) is False


@pytest.mark.parametrize("phase", ["forward", "backward", "no plan"])
def test_running_out_of_memory_under_a_plan_gains_a_note(phase):
    def overflow(*_):
        torch.empty(1 << 42, device="cuda")

    job = encoder()
    plan = job.plan("600MB", time_limit=1)
    plan.apply(job.model)
    output = job.forward()
    job.model.layers[1].register_forward_hook(overflow)
    job.model.layers[1].linear1.weight.register_hook(overflow)
    if phase == "no plan":
        plan.remove(job.model)
    with pytest.raises(torch.OutOfMemoryError) as caught:
        output.sum().backward() if phase == "backward" else job.forward()
    notes = " ".join(getattr(caught.value, "__notes__", ()))
    if phase == "no plan":
        assert not notes
    else:
        assert "budget of 600.0 MB" in notes and "iB was reserved but unusable" in notes
        assert "budget='auto'" in notes
