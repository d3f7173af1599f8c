"""A plan adds no race to a program that has none, and guards against what CUDA leaves open."""

import ctypes
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
from torch import nn

from passes.devices import device_at
from planner import PlannerError, PlanWarning, analyze, measure
from tests.cuda.races import checked
from tests.cuda.rig import encoder, peak_of, stand_in_only
from tests.meter import Job

pytestmark = stand_in_only


def train(job, optimizer=None, micro_batches=1):
    optimizer = optimizer or torch.optim.AdamW(job.model.parameters())
    for _ in range(2):
        for _ in range(micro_batches):
            job.loss_fn(job.forward()).backward()
        nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()


def races_of(work, *args):
    with checked() as races:
        work(*args)
    return races


def beside():
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    return side


@contextmanager
def switched(name):
    switch = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), f"dry_{name}")
    switch.value = 1
    try:
        yield
    finally:
        switch.value = 0


def read_too_early(waits):
    side, x = beside(), torch.ones(1 << 20, device="cuda")
    side.wait_stream(torch.cuda.current_stream()) if waits else None
    with torch.cuda.stream(side):
        x.sum()


def freed_too_early(waits):
    x = torch.ones(1 << 20, device="cuda")
    with torch.cuda.stream(side := beside()):
        x.sum()
    del x
    torch.cuda.current_stream().wait_stream(side) if waits else None
    torch.zeros(1 << 20, device="cuda")


def host_reads_too_early(waits):
    torch.ones(8, device="cuda").to("cpu", non_blocking=not waits).sum()


@pytest.mark.parametrize(
    ("work", "kind"),
    [(read_too_early, "streams"), (freed_too_early, "reuse"), (host_reads_too_early, "host")],
)
def test_the_checker_finds_each_kind_of_race(work, kind):
    assert {race.kind for race in races_of(work, False)} == {kind}
    assert not races_of(work, True)


@pytest.mark.parametrize(
    ("budget", "options"),
    [("60%", {"recompute": False}), ("min", {"offload_states": True, "grad_accumulation": True})],
    ids=["activations", "states"],
)
def test_offloading_has_no_race_but_would_without_its_waits(budget, options):
    job = encoder()
    job.plan(budget, time_limit=1, **options).apply(job.model)
    assert not races_of(train, job, None, 1 + len(options) // 2)
    with mock.patch.object(torch.cuda.Stream, "wait_event"):
        assert races_of(train, job)


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.own, self.other = (
            nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256)) for _ in range(2)
        )
        self.side = torch.cuda.Stream()

    def forward(self, x):
        main = torch.cuda.current_stream()
        side = self.side or main
        side.wait_stream(main)
        x.record_stream(side)
        with torch.cuda.stream(side):
            other = self.other(x)
        own = self.own(x)
        main.wait_stream(side)
        other.record_stream(main)
        return own * other


def forked():
    return Job(nn.Sequential(*(Forked() for _ in range(4))).cuda(), torch.randn(8192, 256).cuda())


@pytest.mark.parametrize("options", [{"offload": False}, {"recompute": False}])
def test_a_model_with_its_own_streams_saves_on_the_steps_stream_only(options):
    job = forked()
    plan = job.plan("min", time_limit=1, **options)
    moved = {d.module for d in plan.decisions if d.action != "keep"}
    assert any(".own" in path for path in moved) and not any(".other" in path for path in moved)
    assert not races_of(train, Job(plan.apply(job.model), job.batch))
    torch._C._cuda_clearCublasWorkspaces()
    one_workspace = device_at("cuda").card()["workspace_bytes"]
    assert plan.predicted_peak_bytes - 4 * one_workspace < peak_of(job) <= plan.budget_bytes
    torch._C._cuda_clearCublasWorkspaces()


def test_streams_that_the_plan_cannot_serve_are_refused_by_name():
    job = forked()
    with pytest.raises(PlannerError, match=r"0\.other\.0 runs on a CUDA stream of its own"):
        job.plan("min", offload_states=True)
    sides = [vars(block).update(side=None) or block for block in job.model]
    job.plan("min", offload=False, time_limit=1).apply(job.model)
    sides[1].side = torch.cuda.Stream()
    with pytest.raises(PlannerError, match=r"1\.other.* runs on a CUDA stream of its own"):
        train(job)
    torch._C._cuda_clearCublasWorkspaces()


def test_states_leave_safely_under_another_stream():
    job, plan = encoder(), encoder().plan("min", offload_states=True, time_limit=1)
    with checked() as races:
        with torch.cuda.stream(beside()):
            plan.apply(job.model)
        held = [torch.zeros(1 << 18, device="cuda") for _ in range(64)]
    assert held and not races
    with torch.cuda.stream(beside()), pytest.warns(PlanWarning, match="a stream of its own"):
        assert not races_of(train, job)
    torch._C._cuda_clearCublasWorkspaces()


def test_backward_may_be_called_from_another_stream():
    def work():
        with torch.cuda.stream(side := beside()):
            loss = job.loss_fn(job.forward())
        torch.cuda.current_stream().wait_stream(side)
        loss.backward()
        nn.utils.clip_grad_norm_(job.model.parameters(), 1.0)

    job = encoder()
    with torch.cuda.stream(beside()):
        job.plan("min", offload_states=True, time_limit=1).apply(job.model)
    assert not races_of(work)
    torch._C._cuda_clearCublasWorkspaces()


@pytest.mark.parametrize("regions", ["nodes", "modules"])
def test_the_cards_generator_is_never_set(regions, monkeypatch):
    """After `set_state`, cuDNN's RNNs would seed their dropout anew."""
    job = encoder()
    spy = mock.Mock(wraps=(own := torch.cuda.default_generators[0]), device=own.device)
    monkeypatch.setattr(torch.cuda, "default_generators", (spy,))
    before = own.get_offset()
    job.plan("min", offload=False, regions=regions, time_limit=1).apply(job.model)
    measure(job.model, job.batch)
    assert own.get_offset() == before
    train(job)
    assert spy.graphsafe_set_state.called and not spy.set_state.called


def test_planning_leaves_out_an_rnns_dropout():
    """cuDNN draws it from a state of its own. The stand-in can only run torch's own cells."""
    with torch.backends.cudnn.flags(enabled=False):
        model, x = nn.LSTM(8, 8, 2, dropout=0.5).cuda(), torch.zeros(3, 2, 8, device="cuda")
        targets = [str(node.target) for node in analyze(model, x).graph.nodes]
    assert any("lstm_cell" in each for each in targets)
    assert not any("dropout" in each for each in targets)


def test_a_card_that_maps_host_memory_elsewhere_is_refused():
    job = encoder()
    plan = job.plan("min", offload_states=True, time_limit=1)
    with switched("host_offset"), pytest.raises(PlannerError, match="another address"):
        plan.apply(job.model)


def test_capture_in_a_cuda_graph_is_refused():
    job = encoder()
    job.plan("70%", time_limit=1).apply(job.model)
    with switched("capturing"), pytest.raises(PlannerError, match="CUDA graph"):
        job.forward()


def test_remove_leaves_the_error_and_the_allocator_as_they_were():
    def state():
        settings = torch.cuda.memory._snapshot()["allocator_settings"]
        return dict(vars(torch.OutOfMemoryError)), settings

    job, before = encoder(), state()
    plan = job.plan("70%", time_limit=1)
    assumed = plan.assumptions.model_copy(update={"expandable_segments": True})
    plan.model_copy(update={"assumptions": assumed}).apply(job.model)
    job.forward()
    assert all(map(dict.__ne__, state(), before))
    plan.remove(job.model)
    assert state() == before
