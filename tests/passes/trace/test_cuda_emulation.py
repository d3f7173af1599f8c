"""Plans for a GPU, made without one."""

import warnings

import pytest
import torch
from torch import nn

from planner import PlannerError, PlanWarning, optimize
from tests import models
from tests.meter import assert_same, train


def sizes(model, batch, **options):
    plan = optimize(model, batch, "auto", hardware="h100", **options)
    return {decision.node: decision.size_bytes for decision in plan.decisions}


def test_counts_what_cudas_kernels_save():
    with torch.device("meta"):
        layer = nn.TransformerEncoderLayer(512, 8, 1024, batch_first=True)
        model = nn.Sequential(layer, nn.RMSNorm(512), nn.Linear(512, 8)).bfloat16()
        saved = sizes(model, torch.empty(4, 1024, 512, dtype=torch.bfloat16))
    tokens = 4 * 1024
    assert max(saved.values()) < 4 * 8 * 1024 * 1024  # Nothing has a row for every pair.
    assert saved["0.self_attn:attention"] == tokens * 512 * 2
    assert saved["0.self_attn:attention.1"] == tokens * 8 * 4
    assert saved["0.dropout:dropout.1"] == tokens * 1024
    assert saved["0.norm1:layer_norm.1"] == tokens * 4
    assert [node for node in saved if node.startswith("1:")] == [
        "1:fused_rms_norm",
        "1:fused_rms_norm.1",
    ]


def test_follows_cudas_autocast():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(512, 512), nn.Softmax(-1), nn.Linear(512, 8))
    with torch.autocast("cpu", torch.bfloat16):
        assert sizes(model, torch.empty(1024, 512))["1:softmax"] == 1024 * 512 * 4


@pytest.mark.slow
def test_a_large_model_gets_all_three_actions_and_gains_from_the_link():
    with torch.device("meta"):
        layers = (nn.TransformerEncoderLayer(4096, 32, 16384, batch_first=True) for _ in range(6))
        model = nn.Sequential(*layers).bfloat16()
        batch = torch.empty(8, 4096, 4096, dtype=torch.bfloat16)
    options = {"hardware": "h100", "optimizer": "none", "time_limit": 3}
    mixed = optimize(model, batch, "55%", **options)
    actions = {decision.action for decision in mixed.decisions if decision.module.startswith("1")}
    assert actions == {"keep", "offload", "checkpoint"}
    without = optimize(model, batch, "55%", offload=False, **options)
    assert mixed.predicted_overhead < without.predicted_overhead


def test_a_short_host_budget_is_spent_on_what_is_dearest_to_recompute():
    """Equal blocks tie, and each could offload everything for free."""
    with torch.device("meta"):
        layers = ((nn.Linear(8192, 8192), nn.GELU()) for _ in range(48))
        model = nn.Sequential(*(nn.Sequential(*layer) for layer in layers))
        batch = torch.empty(1 << 15, 8192)
    options = {"hardware": "h100", "optimizer": "none", "host_budget": 30 * batch.nbytes}
    plan = optimize(model, batch, 48 * batch.nbytes, time_limit=30, **options)
    assert sum(decision.action == "offload" for decision in plan.decisions) <= 30
    recomputed = {d.node.rpartition(":")[2] for d in plan.decisions if d.action == "checkpoint"}
    assert recomputed == {"gelu"}


@pytest.mark.slow
def test_a_plan_for_a_gpu_stays_exact_on_the_cpu(tmp_path):
    job = models.encoder()
    plan = job.plan("min", hardware="t4")
    assert any(decision.action == "offload" for decision in plan.decisions)
    with pytest.warns(PlanWarning, match="for cuda"):
        plan.apply(job.model)
    with pytest.raises(PlannerError, match="not on a GPU"):
        job.forward()
    with warnings.catch_warnings(action="ignore", category=PlanWarning):
        plan.apply(job.model, offload_dir=tmp_path)
        assert_same(train(job).results, train(models.encoder()).results)


def test_auto_leaves_the_headroom_and_a_larger_budget_warns():
    job = models.mlp()
    assert job.plan("auto", hardware="T4").budget_bytes == int(14.5 * 2**30) - 10**9
    with pytest.warns(PlanWarning, match="headroom"):
        job.plan("15GB", hardware="t4")
