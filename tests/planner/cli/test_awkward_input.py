"""Model files, flags and pasted files as people have them."""

import sys
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

from passes.solve import Work
from planner import BudgetError, Plan, PlannerError, analyze
from planner.hardware import presets
from tests.conftest import MODEL
from tests.models import mlp

SPARSE = """
import torch
model = torch.nn.Linear(500, 64, bias=False)
model.forward = lambda rows: torch.sparse.mm(rows, model.weight.T).tanh()
sample_input = torch.eye(8, 500).to_sparse(layout=torch.{})
"""


@pytest.mark.parametrize("is_marked", [True, False], ids=["package", "namespace"])
def test_a_model_file_may_import_relatively(run, monkeypatch, is_marked):
    name = f"net_{is_marked}"
    Path(name, "parts").mkdir(parents=True)
    for folder in (name, f"{name}/parts") if is_marked else ():
        Path(folder, "__init__.py").touch()
    Path(name, "sizes.py").write_text("WIDTH = 3")
    Path(name, "parts/model.py").write_text("from ..sizes import WIDTH\n" + MODEL)
    status, said = run(f"{name}/parts/model.py", "--budget", "100%")
    assert status == 0 and sys.modules[f"{name}.sizes"].WIDTH == 3, said


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("layout", ["sparse_coo", "sparse_csr"])
def test_the_largest_batch_of_sparse_rows(run, layout):
    status, said = run("model.py", "--budget=2MB", "--largest-batch", source=SPARSE.format(layout))
    assert status == 0 and 500 < int(said.partition("fits has ")[2].split()[0]) < 2500, said


@pytest.mark.slow
@pytest.mark.parametrize("zero", ["0", "0GB"])
def test_a_host_budget_of_zero_means_no_offload(run, zero):
    flags = "--no-recompute", "--offload-dir=.", f"--host-budget={zero}"
    assert run("model.py", "--budget=70%", *flags)[0] == 1
    assert run("model.py", "--budget=70%", *flags[:2])[0] == 0


def test_a_file_pasted_with_its_fence_loads(tmp_path):
    (plan := mlp().plan("100%")).save(path := tmp_path / "plan.yaml")
    path.write_text(f"```yaml\n{path.read_text()}```\n", newline="\r\n")
    assert Plan.load(path) == plan


@pytest.mark.slow
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("memory_bandwidth", "1.0e-300"),
        ("offload_bandwidth", "1.0e-9"),
        ("record_seconds", "1.0e+300"),
        ("workspace_bytes", str(10**30)),
        ("headroom_bytes", str(10**30)),
    ],
)
def test_an_extreme_value_in_a_hardware_file_is_named(run, field, value):
    lines = presets()["h100"].read_text().splitlines()
    kept = [line for line in lines if not line.startswith(field)]
    Path("card.yaml").write_text("\n".join([*kept, f"{field}: {value}"]))
    status, said = run("model.py", "--budget=auto", "--hardware=card.yaml")
    assert status == 2 and field in said, said


def test_a_budget_under_the_weights_takes_no_search_and_names_one_that_works(monkeypatch):
    job = mlp()
    analysis = analyze(job.model, job.batch, loss_fn=job.loss_fn)
    with monkeypatch.context() as patch, pytest.raises(BudgetError, match="quick") as refusal:
        patch.setattr("passes.solve.pareto.NodeIlp", None)
        analysis.plan("10kB")
    least = refusal.value.min_budget_bytes
    assert analysis.plan(least).predicted_peak_bytes <= least < 0.6 * analysis.search.baseline.peak


@pytest.mark.parametrize(("rows", "is_refused"), [(400, True), (40, False)])
def test_a_step_past_the_limit_on_ops_is_refused_early(monkeypatch, capsys, rows, is_refused):
    class Loop(nn.RNNCell):
        def forward(self, x):
            state = None
            for row in x:
                state = super().forward(row, state)
                print(end=".")
            return state

    monkeypatch.setattr("passes.trace.observer.MAX_OPS", 2000)
    with pytest.raises(PlannerError, match="too many") if is_refused else nullcontext():
        assert len(analyze(Loop(4, 4), torch.ones(rows, 2, 4)).graph.nodes) > 10 * rows
    assert len(capsys.readouterr().out) < 200


def test_the_time_limit_bounds_simulated_trials_too(monkeypatch):
    def trials(time_limit):
        counted.clear()
        mlp(8).plan("min", time_limit=time_limit)
        return len(counted)

    counted, simulate = [], Work.simulate
    monkeypatch.setattr(Work, "simulate", lambda *args: counted.append(1) or simulate(*args))
    assert 2 * trials(0.01) < trials(3)
