"""`analyze`, the options, and what importing the package brings along."""

import inspect
import pickle
import subprocess
import sys
import traceback

import pytest
import torch
from torch import fx, nn

from planner import BudgetError, PlannerError, analyze, optimize
from tests import models


def small():
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 2))
    return analyze(model, torch.randn(4, 8), loss_fn=torch.sum)


def test_a_user_can_read_bytes_and_flops_from_the_graph():
    graph, aten = small().graph, torch.ops.aten
    graph.lint()
    assert isinstance(graph, fx.Graph)
    first, second = graph.find_nodes(op="call_function", target=aten.addmm.default)
    assert (first.meta["cost"].bytes, first.meta["cost"].flops) == (4 * 16 * 4, 2 * 4 * 8 * 16)
    assert (second.meta["op"].scope, second.meta["op"].makes[0].name) == ("2", "2:addmm")
    assert [user.target for user in first.users] == [aten.tanh.default]
    weights = [node.meta["storage"] for node in first.all_input_nodes]
    assert {w.name: w.nbytes for w in weights} == {"0.bias": 64, "input": 128, "0.weight": 512}
    products = graph.find_nodes(op="call_function", target=aten.mm.default)
    assert sum(node.meta["cost"].flops for node in products) == 2 * 4 * (8 * 16 + 2 * 16 * 2)


def test_plans_are_made_from_the_graph():
    def plan_after(change):
        job = models.mlp()
        analysis = analyze(job.model, job.batch, loss_fn=job.loss_fn)
        for node in reversed(analysis.graph.nodes):
            change(node)
        return analysis.plan("75%")

    def make_addmm_dear(node):
        if node.target is torch.ops.aten.addmm.default:
            node.meta["cost"] = node.meta["cost"]._replace(replay_seconds=10.0)

    def recomputes_addmm(plan):
        return any("addmm" in d.node and d.action == "checkpoint" for d in plan.decisions)

    assert recomputes_addmm(plan_after(lambda node: None))
    assert not recomputes_addmm(plan_after(make_addmm_dear))
    with pytest.raises((IndexError, ValueError)):
        plan_after(lambda node: node.graph.erase_node(node))


def test_one_trace_answers_many_questions(tmp_path):
    job, calls = models.mlp(), []
    analysis = analyze(job.model, job.batch, loss_fn=job.loss_fn)
    with job.model.register_forward_hook(lambda *_: calls.append(1)):
        plan, curve = analysis.plan("60%"), analysis.sweep()
        analysis.report(tmp_path / "plan.html", plan)
    assert plan == job.plan("60%") and not calls
    assert curve[0] == (plan.baseline_peak_bytes, 0) and curve[-1].peak_bytes < plan.budget_bytes
    assert "With this plan" in (tmp_path / "plan.html").read_text()


def test_options_are_spelled_out_and_a_wrong_one_is_named():
    for function in (optimize, analyze):
        assert inspect.signature(function).parameters["time_limit"].default == 30
        assert "host_budget: The most to offload" in function.__doc__
    with pytest.raises(PlannerError, match=r"no option ofload.*offload"):
        optimize(nn.Linear(2, 2), torch.ones(2), "1GB", ofload=False)


def test_errors_print_and_pickle_under_their_public_names():
    error = pickle.loads(pickle.dumps(BudgetError("too small", 5)))
    assert traceback.format_exception_only(error) == ["planner.BudgetError: too small\n"]


@pytest.mark.slow
def test_a_saved_plan_trains_without_the_solver_or_the_tracer(tmp_path):
    models.mlp().plan("60%").save(tmp_path / "plan.yaml")
    program = f"""
import sys, torch, planner
from torch import nn
block = lambda: nn.Sequential(nn.Linear(24, 96), nn.GELU(), nn.Dropout(0.2), nn.Linear(96, 24))
model = nn.Sequential(*(block() for _ in range(4)))
planner.Plan.load({str(tmp_path / "plan.yaml")!r}).apply(model)
model(torch.ones(1024, 24)).sum().backward()
assert not {{"ortools", "passes.trace", "passes.solve"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
