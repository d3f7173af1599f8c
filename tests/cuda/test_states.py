"""Offloaded states under CUDA's allocator."""

import io
from unittest import mock

import pytest
import torch

from passes.introspect.tensors import is_offloaded
from planner import PlannerError, to_device
from tests.cuda.rig import counter, decoder, gpu_only, needs_states, peak_of, stand_in_only
from tests.meter import assert_same, seed

pytestmark = needs_states


def planned(job, budget):
    optimizer = torch.optim.AdamW(job.model.parameters())
    plan = job.plan(budget, optimizer=optimizer, offload_states=True, time_limit=1)
    plan.apply(job.model)
    return plan, optimizer


def small(device="cuda"):
    seed(0)
    return decoder(device, rows=1, length=128, vocabulary=2000)


@stand_in_only
def test_weights_that_never_pass_through_the_card_train_and_resume():
    job, before = small("cpu"), torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    to_device(job.model, "cuda")
    assert torch.cuda.max_memory_allocated() - before < 10**6
    job.batch = {key: value.cuda() for key, value in job.batch.items()}
    plan, optimizer = planned(job, "min")
    fetched = counter("in_beside")
    assert 0.7 * plan.budget_bytes < peak_of(job, optimizer=optimizer) <= plan.budget_bytes
    weights, pinned = sum(p.nbytes for p in job.model.parameters()), counter("pinned")
    # In each of three steps: for forward, for backward, and with its gradient for the update.
    assert counter("in_beside") - fetched >= 3 * 3.5 * weights
    peak_of(job, optimizer=optimizer)
    assert counter("pinned") == pinned
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    optimizer.load_state_dict(torch.load(file, "cpu"))
    assert torch.cuda.max_memory_allocated() <= plan.budget_bytes
    plan.remove(job.model)
    assert not any(is_offloaded(p.untyped_storage()) for p in job.model.parameters())


def test_a_failed_pin_is_named_and_loses_no_weight():
    job = small()
    pointers = [p.data_ptr() for p in job.model.parameters()]
    plan = job.plan("min", offload_states=True, time_limit=0)
    out_of_memory = mock.Mock(wraps=torch.cuda.cudart(), cudaHostRegister=lambda *_: 2)
    with (
        mock.patch("torch.cuda.cudart", return_value=out_of_memory),
        pytest.raises(PlannerError, match="Cannot pin"),
    ):
        plan.apply(job.model)
    assert [p.data_ptr() for p in job.model.parameters()] == pointers


@gpu_only
def test_exact(deterministic):
    peak_of(plain := small())
    expected = {name: value.cpu() for name, value in plain.model.state_dict().items()}
    del plain
    peak_of(job := small(), optimizer=planned(job, "min")[1])
    assert_same({name: value.cpu() for name, value in job.model.state_dict().items()}, expected)
