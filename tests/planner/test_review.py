"""Editing and checking plans, pins, and the next questions."""

import json
import re
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
import yaml

from cost_models.hardware import Hardware
from planner import BudgetError, Plan, PlannerError, PlanWarning
from planner.batch_size import largest_size
from planner.files.plan_file import to_yaml
from tests import models, rig
from tests.conftest import MODEL
from tests.meter import assert_holds, assert_same, train


def edit(old, new, count=1):
    text = Path("plan.yaml").read_text()
    assert old in text
    Path("plan.yaml").write_text(text.replace(old, new, count))


@pytest.fixture
def planned(run):
    assert run("model.py", "--budget=60%", "-o", "plan.yaml")[0] == 0
    return run


def test_checking_an_untouched_plan_changes_no_byte(planned):
    assert planned("check", "model.py", "plan.yaml", "-o", "again.yaml")[0] == 0
    assert Path("again.yaml").read_bytes() == Path("plan.yaml").read_bytes()


@pytest.mark.parametrize(
    ("old", "new", "status"), [("checkpoint", "keep", 1), ("keep", "checkpoint", 0)]
)
def test_an_edited_plan_is_priced_truly(planned, old, new, status):
    edit("budget_bytes: ", "budget_bytes: 1" if status == 0 else "budget_bytes: ")
    edit(f"0:addmm: {{action: {old}", f"0:addmm: {{action: {new}", -1)
    assert planned("check", "model.py", "plan.yaml", "-o", "priced.yaml")[0] == status
    plan, job = Plan.load("priced.yaml"), models.mlp()
    plan.apply(job.model)
    with pytest.warns(PlanWarning, match="over its budget") if status else nullcontext():
        assert train(job).peak == pytest.approx(plan.predicted_peak_bytes, rel=0.01)


def test_check_refuses_another_step(planned):
    status, said = planned("check", "model.py", "plan.yaml", source=MODEL + "model.eval()")
    assert status == 2 and "plan.yaml" in said and "which the step does not make" in said


def test_an_action_that_would_not_be_exact_is_refused_on_loading(tmp_path):
    text = to_yaml(models.llama().plan("100%"))
    line = next(line for line in text.splitlines() if "only: [keep]" in line)
    (tmp_path / "plan.yaml").write_text(text.replace(line, line.replace("n: keep", "n: offload")))
    with pytest.raises(PlannerError, match="its action must be keep: not recomputed, since"):
        Plan.load(tmp_path / "plan.yaml")


@pytest.mark.slow
def test_a_deep_model_folds_into_a_few_screens_and_says_what_it_assumed():
    with torch.device("meta"):
        job = models.llama(layers=32)
    job.batch = models.llama().batch
    text = to_yaml(job.plan("70%"))
    assert text.count("\n") < 300 and "(unpadded)" in text and "optimizer: adamw" in text


def test_pins_hold_and_the_solver_plans_the_rest(tmp_path):
    job = models.mlp()
    pin = {"0": "keep", "1.*": "Offload", "3": "checkpoint", "3.0": "keep"}
    plan = job.plan("75%", pin=pin, offload_dir=tmp_path)
    actions = {decision.node: decision.action for decision in plan.decisions}
    assert {action for node, action in actions.items() if node.startswith("0.")} == {"keep"}
    assert (actions["1.0:addmm"], actions["1.2:mul"]) == ("offload", "offload")
    assert (actions["3.0:addmm"], actions["3.2:mul"]) == ("keep", "checkpoint")
    plan.apply(job.model)
    assert_holds(plan, train(job), train(models.mlp()))


@pytest.mark.slow
@pytest.mark.parametrize(("after", "expected"), [("checkpoint", "offload"), ("keep", None)])
def test_an_unsaved_tensor_pinned_to_offload_is_copied_only_for_a_replay(after, expected, tmp_path):
    def build():
        return rig.network(lambda layer, h: (h + 1).relu())

    pin = {"*": "keep", "1:add": "offload", "1:relu": after}
    plan = rig.plan_for(build(), "100%", pin=pin, offload_dir=tmp_path)
    assert {d.node: d.action for d in plan.decisions}.get("1:add") == expected
    assert (plan.predicted_host_bytes > 0) == bool(expected)
    assert_same(rig.run(plan.apply(build(), offload_dir=tmp_path)), rig.run(build()))


def test_a_pin_holds_even_when_the_model_fits_and_may_rule_out_a_budget():
    assert models.mlp().plan("1GB", pin={"2": "checkpoint"}).predicted_overhead > 0
    with pytest.raises(BudgetError):
        models.mlp().plan("70%", pin={"*": "keep"})


@pytest.mark.parametrize(
    ("pin", "saying"),
    [("1.9=keep", "matches nothing"), ("1=drop", "Use keep"), ("1=offload", "offload_dir")],
)
def test_a_bad_pin(run, pin, saying):
    status, said = run("model.py", "--budget=1GB", "--pin", pin)
    assert status == 2 and saying in said


def test_a_sweep_trades_time_for_memory_all_the_way(run):
    status, said = run("model.py", "--sweep", "--json")
    peaks, costs = zip(*(point.values() for point in json.loads(said)["sweep"]), strict=True)
    assert status == 0 and len(peaks) > 4 and costs[0] == 0
    assert list(peaks) == sorted(peaks, reverse=True) and list(costs) == sorted(costs)


@pytest.mark.slow
def test_a_smaller_budget_never_measures_a_higher_peak():
    peaks = []
    for percent in range(95, 44, -10):
        job = models.mlp(depth=6)
        job.plan(f"{percent}%").apply(job.model)
        peaks.append(train(job).peak)
    assert peaks == sorted(peaks, reverse=True)


@pytest.mark.slow
def test_the_largest_batch_fits_and_one_more_row_does_not(run):
    rows = json.loads(run("model.py", "--budget=5MB", "--largest-batch", "--json")[1])[
        "largest_batch"
    ]
    job = models.mlp(rows=rows)
    job.plan("5MB").apply(job.model)
    assert train(job).peak <= 5_000_000
    with pytest.raises(BudgetError):
        models.mlp(rows=rows + 1).plan("5MB")


@pytest.mark.parametrize("budget", [5, 11, 1000, 10**9])
def test_the_batch_search_on_a_curve_that_is_not_a_line(budget):
    def peak(rows):
        return 10 + max(rows, rows * rows // 7)

    rows = largest_size(peak, budget, start=8, limit=1 << 20)
    assert (rows == 0 or peak(rows) <= budget) and peak(rows + 1) > budget


def test_verify_reports_measurements_and_notices_a_difference(run):
    result = json.loads(run("model.py", "--budget=60%", "--verify", "--json")[1])
    measured = result["verification"]
    assert measured["equal"] and measured["fits"]
    assert measured["planned"]["peak_bytes"] == pytest.approx(
        result["predicted_peak_bytes"], rel=0.01
    )
    unrepeatable = (
        "import os\nmodel.register_forward_hook(lambda m, a, o: o + sum(os.urandom(99)) / 1e4)"
    )
    status, said = run("model.py", "--budget=1GB", "--verify", source=MODEL + unrepeatable)
    assert status == 1 and "DIFFER" in said


@pytest.mark.slow
def test_a_calibrated_file_plans(run):
    assert run("calibrate", "model.py", "-o", "here.yaml")[0] == 0
    assert "addmm 96 1024x24 24x96" in Path("here.yaml").read_text()
    fitted = yaml.safe_load(Path("here.yaml").read_text())
    for name in ("record_seconds", "region_seconds"):
        assert fitted[name] != Hardware.model_fields[name].default
    status, said = run("model.py", "--budget=60%", "--hardware=here.yaml")
    assert status == 0 and "calibrated cpu" in " ".join(said.split())


@pytest.mark.slow
def test_each_way_out_of_a_refusal_works():
    with pytest.raises(BudgetError) as refusal:
        models.mlp(rows=2048).plan("1MB")
    ways = dict(re.findall(r"- With (.*), (\S+) works", str(refusal.value)))
    half, narrow = models.mlp(rows=1024), models.mlp(rows=2048)
    narrow.model, narrow.batch = narrow.model.bfloat16(), narrow.batch.bfloat16()
    for job, way, micro_batches in (
        (half, "a batch of 1024 and gradient accumulation", 2),
        (narrow, "the model and its inputs in bfloat16", 1),
    ):
        plan = job.plan(ways[way], grad_accumulation=micro_batches > 1)
        plan.apply(job.model)
        assert (
            0.9 * plan.budget_bytes
            < train(job, micro_batches=micro_batches).peak
            <= plan.budget_bytes
        )
