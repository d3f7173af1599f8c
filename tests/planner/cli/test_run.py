"""`run`, on scripts in processes of their own."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.meter import assert_same

RUN = ["-m", "planner", "run", "--time-limit", "0.3", "--budget"]
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[3]), "GLOO_SOCKET_IFNAME": "lo"}

REPORTER = """\
import json, sys
print(json.dumps([__name__, __file__, sys.argv, sys.path[0], sys.modules["__main__"].__file__,
                  sorted({"torch", "transformers", "lightning", "numpy"} & set(sys.modules))]))
sys.exit(7)
"""
TRAINER = """\
import sys, torch
from tests.planner.integrations.test_trainers import run_trainer, trainer_for
run = run_trainer(trainer_for("out", max_steps=2))
torch.save((run.peak, run.results["state"]), "result.pt")
"""
LIGHTNING = """\
import os, sys, lightning, torch

class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
    def training_step(self, batch, index):
        return self.layer(batch).square().mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())
    def on_train_end(self):
        (plan,) = (each.plan for each in self.trainer.callbacks if hasattr(each, "plan"))
        open(f"rank{self.global_rank}", "w").write(str(plan.predicted_overhead > 0))

if __name__ == "__main__":
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    ranks = {"accelerator": "cpu", "devices": 2, "strategy": sys.argv[1]}
    trainer = lightning.Trainer(max_epochs=1, **ranks, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader(list(torch.ones(64, 64, 32)), 16))
"""


@pytest.fixture
def python(tmp_path):
    def python(source, *words):
        (tmp_path / "scripts").mkdir(exist_ok=True)
        (tmp_path / "scripts/train.py").write_text(source)
        given = {"cwd": tmp_path, "env": os.environ | ENVIRONMENT, "timeout": 200}
        return subprocess.run([sys.executable, *words], capture_output=True, text=True, **given)

    return python


@pytest.mark.parametrize("target", [["scripts/train.py"], ["-m", "scripts.train"]])
def test_the_script_sees_what_it_would_under_python(python, target):
    own = [*target, "--budget", "its own", "-m", "--", "--help"]
    plain, planned = python(REPORTER, *own), python(REPORTER, *RUN, "20GB", *own)
    assert json.loads(planned.stdout) == json.loads(plain.stdout)
    assert planned.returncode == 7 and "@planner.within('20GB'" in planned.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["lots", "scripts/train.py"], "is not a size"),
        (["1GB", "absent.py"], "There is no script"),
        (["1GB"], "name a script"),
        (["1GB", "--offload-dir", "absent", "scripts/train.py"], "Create it first"),
    ],
)
def test_bad_input_is_refused_before_the_script_runs(python, words, message):
    done = python(REPORTER, *RUN, *words)
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr


@pytest.mark.slow
def test_a_trainer_fits_and_keeps_its_bits(python, tmp_path):
    pytest.importorskip("transformers")
    python(TRAINER, "scripts/train.py")
    plain, expected = torch.load(tmp_path / "result.pt")
    said = python(TRAINER, *RUN, str(budget := int(0.7 * plain)), "scripts/train.py").stderr
    peak, weights = torch.load(tmp_path / "result.pt")
    assert_same(weights, expected)
    assert peak <= budget and said.count("Predicted peak") == said.count("the peak was") == 1, said


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_ranks_that_lightning_starts_are_planned_too(python, tmp_path, strategy):
    pytest.importorskip("lightning")
    said = python(LIGHTNING, *RUN, "80%", "scripts/train.py", strategy).stderr
    assert said.count("Predicted peak") == said.count("the peak was") == 1, said
    assert [(tmp_path / f"rank{rank}").read_text() for rank in range(2)] == ["True"] * 2
