"""A new action is one class. Nothing else has to change to plan, save, load and train with it."""

import zlib
from typing import NamedTuple

import pytest
import torch

from passes.actions import REGISTRY
from passes.ir.actions import SavedTensorAction
from passes.ir.problem import PackedCost
from planner import Plan, PlannerError, analyze
from tests import models
from tests.meter import assert_holds, train


class Zipped(NamedTuple):
    content: bytes

    def unpack(self):
        content = bytearray(zlib.decompress(self.content))
        return torch.frombuffer(content, dtype=torch.uint8).clone().untyped_storage()


class Compress(SavedTensorAction):
    """Hold a tensor in Python's own heap, which the budget does not count."""

    word, reason = "compress", "zlib holds it without loss"

    def price(self, saved):
        seconds = saved.storage.nbytes / saved.hardware.memory_bandwidth
        return PackedCost(self, seconds=(seconds, seconds))

    def pack(self, name, storage):
        as_bytes = torch.empty(0, dtype=torch.uint8).set_(storage)
        return Zipped(zlib.compress(bytes(as_bytes.tolist()), 1))


@pytest.fixture
def registered(monkeypatch):
    monkeypatch.setattr(REGISTRY, "actions", (*REGISTRY.actions, Compress()))


def job():
    return models.mlp(rows=256)


def test_it_is_planned_saved_loaded_explained_and_trained(registered, tmp_path):
    planned = job()
    analysis = analyze(planned.model, planned.batch, loss_fn=planned.loss_fn, recompute=False)
    analysis.plan("60%").save(tmp_path / "plan.yaml")
    plan = Plan.load(tmp_path / "plan.yaml")
    assert {decision.action for decision in plan.decisions} == {"keep", "compress"}
    assert "compress" in str(plan) and analysis.repriced(plan) == plan
    analysis.report(tmp_path / "plan.html", plan)
    assert Compress.reason in (tmp_path / "plan.html").read_text()
    plan.apply(planned.model)
    assert_holds(plan, train(planned), train(job()))


def test_it_can_be_pinned_beside_the_others(registered):
    planned = job()
    plan = planned.plan("100%", pin={"1": "compress", "2": "checkpoint"})
    actions = {(decision.module[0], decision.action) for decision in plan.decisions}
    assert {("1", "compress"), ("2", "checkpoint")} <= actions
    plan.apply(planned.model)
    assert_holds(plan, train(planned), train(job()))


def test_its_plans_are_refused_where_it_is_not_registered(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(REGISTRY, "actions", (*REGISTRY.actions, Compress()))
        job().plan("60%", recompute=False).save(tmp_path / "plan.yaml")
    with pytest.raises(PlannerError, match=r"'offload' or 'checkpoint' \(got 'compress'"):
        Plan.load(tmp_path / "plan.yaml")
