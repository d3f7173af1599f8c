"""The offload engine, its faults, and how the solver prices the link."""

import errno
import functools
import io
import os
import random
import tempfile
import threading

import pytest
import torch
from torch import nn

from passes.actions.offload import Schedule
from passes.devices import cpu, device_at, file_store
from passes.devices.extents import HostBudget
from passes.introspect.tensors import memory_of
from planner import BudgetError, PlannerError, measure, optimize
from planner.hardware import load_hardware, save_hardware
from tests import models
from tests.meter import assert_holds, assert_same, seed, state_of, train


def job():
    return models.mlp(depth=8)


@functools.cache
def plain():
    return train(job())


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    found = job().plan("60%", recompute=False, offload_dir=tmp_path_factory.mktemp("planning"))
    assert Schedule.of(found).window_bytes and Schedule.of(found).fetch_order
    return found


def file_bytes(model):
    shared = model.forward.runner.resources.shared.values()
    store = next(each for each in shared if isinstance(each, file_store.FileStore))
    return os.fstat(store._file.fileno()).st_size


def applied(plan, folder):
    planned = job()
    plan.apply(planned.model, offload_dir=folder)
    return planned


def assert_nothing_left(folder):
    assert len([each for each in threading.enumerate() if "offload" in each.name]) <= 1
    assert not folder.exists() or not list(folder.iterdir())


class LateStore:
    """A copy happens only once it is waited for, or by chance while a later one starts."""

    def __init__(self, directory):
        self.pending, self.rng, self.most_pending = {}, random.Random(0), {}

    def copy_out(self, storage):
        buffer = bytearray(storage.nbytes())
        return buffer, self._start("out", memoryview(buffer), memory_of(storage))

    def copy_in(self, buffer):
        storage = torch.full((len(buffer),), 255, dtype=torch.uint8).untyped_storage()
        return storage, self._start("in", memory_of(storage), memoryview(buffer))

    def _start(self, way, target, source):
        if self.pending and self.rng.random() < 0.3:
            self._finish(self.rng.choice(list(self.pending)))
        key = object()
        self.pending[key] = target, source
        self.most_pending[way] = max(self.most_pending.get(way, 0), len(self.pending))
        return functools.partial(self._finish, key)

    def _finish(self, key):
        if key in self.pending:
            target, source = self.pending.pop(key)
            target[:] = source


def test_copies_overlap_and_may_finish_late_and_out_of_order(plan, tmp_path, monkeypatch):
    store = LateStore(tmp_path)
    monkeypatch.setattr(cpu, "FileStore", lambda *_: store)
    assert_holds(plan, train(applied(plan, tmp_path)), plain())
    assert store.most_pending["out"] > 1 and store.most_pending["in"] > 1 and not store.pending


@pytest.mark.slow
def test_disk_use_stays_flat_and_nothing_is_left(plan, tmp_path):
    planned, sizes = applied(plan, tmp_path), []
    for step in range(200):
        planned.model(planned.batch[: 1024 - step]).sum().backward()
        planned.model.zero_grad()
        sizes.append(file_bytes(planned.model))
    assert max(sizes) == sizes[0] <= offloaded_bytes(plan)
    assert_nothing_left(tmp_path)


def test_a_full_disk_is_a_clear_error_and_the_next_step_works(plan, tmp_path, monkeypatch):
    class Full(io.FileIO):
        is_full = True

        def write(self, data):
            if Full.is_full:
                raise OSError(errno.ENOSPC, "No space left on device")
            return super().write(data)

    def new_file(stock=tempfile.TemporaryFile, **_):
        with stock(dir=tmp_path) as real:
            return Full(os.dup(real.fileno()), "r+")

    monkeypatch.setattr(file_store.tempfile, "TemporaryFile", new_file)
    planned = applied(plan, tmp_path)
    with pytest.raises(PlannerError, match="No space left"):
        planned.forward()
    Full.is_full = False
    assert_nothing_left(tmp_path)
    assert_same(train(planned).results, plain().results)


def test_a_directory_that_vanishes(plan, tmp_path):
    before, after = tmp_path / "before", tmp_path / "after"
    before.mkdir(), after.mkdir()
    early, late = applied(plan, before), applied(plan, after)
    late.forward()
    before.rmdir(), after.rmdir()
    with pytest.raises(PlannerError, match=f"Cannot offload to {before}"):
        early.forward()
    assert_same(train(late).results, plain().results)


@pytest.mark.skipif(not os.path.isdir("/proc"), reason="needs a directory that nobody can write to")
def test_an_unwritable_directory(plan):
    with pytest.raises(PlannerError, match="Cannot offload to /proc"):
        applied(plan, "/proc").forward()


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_ctrl_c_in_mid_step(plan, tmp_path, phase):
    def interrupt(*_):
        raise KeyboardInterrupt

    planned = applied(plan, tmp_path)
    layer = planned.model[2][0]
    hooked = layer.register_forward_hook if phase == "forward" else layer.weight.register_hook
    with hooked(interrupt), pytest.raises(KeyboardInterrupt):
        planned.forward().sum().backward()
    assert_nothing_left(tmp_path)
    planned.model.zero_grad()
    assert_same(train(planned).results, plain().results)


def train_in(rank, plan, folder):
    torch.set_num_threads(1)
    assert_same(train(applied(plan, folder), steps=6).results, train(job(), steps=6).results)


@pytest.mark.slow
def test_two_processes_share_a_directory(plan, tmp_path):
    torch.multiprocessing.spawn(train_in, (plan, tmp_path), nprocs=2)
    assert_nothing_left(tmp_path)


def offloaded_bytes(plan):
    return sum(d.size_bytes for d in plan.decisions if d.action == "offload")


@pytest.mark.slow
def test_the_host_budget_holds(tmp_path):
    options = {"recompute": False, "offload_dir": tmp_path, "host_budget": "3MB"}
    with pytest.raises(BudgetError) as caught:
        job().plan("50%", **options)
    plan = job().plan(caught.value.min_budget_bytes, **options)
    assert 2_500_000 < offloaded_bytes(plan) <= 3_000_000
    assert_holds(plan, train(applied(plan, tmp_path)), plain())


@pytest.mark.slow
def test_a_faster_link_never_gives_a_slower_plan(tmp_path):
    overheads = []
    for rate in (1e8, 1e9, 4e9, 1e11):
        link = {"offload_bandwidth": rate, "fetch_bandwidth": rate}
        machine = load_hardware("cpu", device_at("cpu")).model_copy(update=link)
        save_hardware(machine, tmp_path / "machine.yaml")
        plan = job().plan("40%", hardware=tmp_path / "machine.yaml", offload_dir=tmp_path)
        assert_holds(plan, train(applied(plan, tmp_path)), plain())
        overheads.append(plan.predicted_overhead)
    assert overheads == sorted(overheads, reverse=True) and overheads[-1] < overheads[0]


def test_measuring_leaves_the_pool_in_step_with_the_file(plan, tmp_path):
    planned = applied(plan, tmp_path)
    measure(planned.model, planned.batch, loss_fn=planned.loss_fn)
    assert_same(train(planned).results, plain().results)
    assert file_bytes(planned.model) <= offloaded_bytes(plan)


@pytest.mark.filterwarnings("ignore::planner.PlanWarning")
def test_no_sequence_of_shapes_passes_the_host_budget(plan, tmp_path):
    limit, rng = offloaded_bytes(plan), random.Random(0)
    assumptions = plan.assumptions.model_copy(update={"host_budget_bytes": limit})
    planned, twin = applied(plan.model_copy(update={"assumptions": assumptions}), tmp_path), job()
    for _ in range(12):
        batches = [torch.randn(rng.randint(1, 1500), twin.batch.shape[1]) for _ in range(2)]
        for model in (planned.model, twin.model):
            seed(0)
            sum(model(batch).square().mean() for batch in batches).backward()
        assert file_bytes(planned.model) <= limit
    assert_same(state_of(planned.model), state_of(twin.model))
    assert file_bytes(planned.model) > 0.9 * limit


def test_the_window_suits_what_is_copied_and_not_what_could_be():
    blocks = (
        nn.Sequential(nn.Linear(1024, 16384), nn.GELU(), nn.Linear(16384, 1024)) for _ in range(24)
    )
    with torch.device("meta"):
        model, batch = nn.Sequential(*blocks), torch.empty(8192, 1024)
    pin = {"*": "keep"} | {f"{block}.2:addmm": "offload" for block in range(20)}
    plan = optimize(model, batch, "100%", loss_fn=torch.mean, hardware="h100", pin=pin)
    copied = {d.size_bytes for d in plan.decisions if d.action == "offload"}
    assert copied == {batch.nbytes}
    assert Schedule.of(plan).window_bytes == 6 * batch.nbytes


def test_the_host_is_charged_for_a_result_whose_op_is_replayed_for_another(tmp_path, monkeypatch):
    charged, charge = [], HostBudget.charge
    monkeypatch.setattr(
        HostBudget, "charge", lambda *args: charged.append(args[2]) or charge(*args)
    )
    blocks = (nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8)) for _ in range(3))
    model, batch = nn.Sequential(*blocks), torch.randn(4096, 8)
    pin = {"*": "keep", "*:layer_norm": "checkpoint", "*:layer_norm.[12]": "offload"}
    plan = optimize(model, batch, "1GB", loss_fn=torch.mean, pin=pin, offload_dir=tmp_path)
    plan.apply(model)(batch).mean().backward()
    assert plan.predicted_host_bytes == sum(charged) == 3 * 2 * 4096 * 4
