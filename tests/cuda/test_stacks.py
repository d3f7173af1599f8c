"""The trainers, the command line and the GPU check, on a card."""

import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

from passes.devices import device_at
from planner import lightning_callback, plan_trainer, to_device
from tests.cuda.rig import (
    IS_STAND_IN,
    counter,
    decoder,
    encoder,
    in_a_fresh_process,
    needs_states,
    peak_of,
    stand_in_only,
)

MODEL = """\
from tests.cuda.rig import encoder
from tests.meter import mean_square as loss_fn

job = encoder()
model, sample_input = job.model, job.batch
"""


def assert_fits(plan):
    assert 0.85 * plan.budget_bytes < torch.cuda.max_memory_allocated() <= plan.budget_bytes
    assert plan.assumptions.device == "cuda" and plan.budget_bytes < plan.baseline_peak_bytes


def test_plan_trainer(tmp_path, fresh_accelerate):
    import transformers

    rows = [{"input_ids": [1] * 1000, "labels": [1] * 1000}] * 24
    arguments = transformers.TrainingArguments(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=8,
        fp16=False,
        bf16=True,
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(decoder(vocabulary=8000).model, arguments, train_dataset=rows)
    planned = plan_trainer(trainer, "70%", time_limit=2)
    torch.cuda.reset_peak_memory_stats()
    trainer.train()
    assert_fits(planned.plan)


@pytest.mark.filterwarnings("ignore:.*does not have many workers")
def test_lightning_callback():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = encoder("cpu").model

        def training_step(self, batch, index):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    callback = lightning_callback("60%", time_limit=2)
    trainer = lightning.Trainer(
        accelerator="cuda",
        devices=1,
        precision="bf16-mixed",
        max_steps=3,
        callbacks=[callback],
        barebones=True,
    )
    torch.cuda.reset_peak_memory_stats()
    trainer.fit(Module(), DataLoader(torch.zeros(192, 512, 256), 64))
    assert_fits(callback.plan)


def test_verify(run, deterministic):
    status, said = run("model.py", "--budget", "60%", "--verify", "--time-limit=2", source=MODEL)
    assert status == 0 and "The peak is within the budget" in said, said


def test_calibrate(run):
    status, said = run("calibrate", "model.py", "-o", "here.yaml", source=MODEL)
    assert status == 0 and "tf32" in Path("here.yaml").read_text(), said
    status, said = run("model.py", "--budget", "90%", "--hardware", "here.yaml", source=MODEL)
    assert status == 0 and "calibrated cuda" in " ".join(said.split()), said


def test_the_gpu_check_runs_to_its_end(tmp_path):
    script = Path(__file__).parents[2] / "benchmarks" / "gpu_check.py"
    command = [sys.executable, script, "--output", tmp_path / "out.json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = json.loads((tmp_path / "out.json").read_text())["rows"]
    assert sum(row.get("fits", False) for row in rows) >= 16
    has_values = any(key in row for row in rows for key in ("exact", "step_seconds", "hidden"))
    assert has_values != IS_STAND_IN


def trainer_in(folder, **settings):
    import transformers

    rows = [{"input_ids": [1] * 128, "labels": [1] * 128}] * 64
    defaults = {"max_steps": 2, "per_device_train_batch_size": 1, "save_strategy": "no"}
    arguments = transformers.TrainingArguments(folder, disable_tqdm=True, **defaults | settings)
    model = decoder("cpu", vocabulary=8000).model
    return transformers.Trainer(to_device(model, "cuda"), arguments, None, rows, rows)


def resumes(folder):
    trainer_in(folder, max_steps=1, save_strategy="steps").train()
    gc.collect()
    planned = plan_trainer(trainer := trainer_in(folder), "min", offload_states=True, time_limit=1)
    torch.cuda.reset_peak_memory_stats()
    trainer.train(resume_from_checkpoint=True)
    weights = sum(parameter.nbytes for parameter in trainer.model.parameters())
    peak = torch.cuda.max_memory_allocated()
    state = 2 * weights + device_at("cuda").card()["workspace_bytes"]
    assert peak <= planned.plan.budget_bytes < state, f"{peak} of\n{planned.plan}"


@needs_states
def test_resumed_optimizer_state_does_not_pass_through_the_card(tmp_path):
    in_a_fresh_process(resumes, tmp_path)


def evaluates(folder):
    settings = {"per_device_eval_batch_size": 64, "prediction_loss_only": True}
    trainer = trainer_in(folder, eval_strategy="steps", eval_steps=1, **settings)
    planned = plan_trainer(trainer, "min", time_limit=1)
    trainer.train()
    peak, budget = torch.cuda.max_memory_allocated(), planned.plan.budget_bytes
    assert peak <= budget == planned.plan.predicted_peak_bytes, (peak, budget)
    assert counter("pinned") >= 2 * sum(p.nbytes for p in trainer.model.parameters() if p.dim() > 1)


@stand_in_only
def test_optimizer_state_waits_on_the_host_during_evaluation(tmp_path):
    in_a_fresh_process(evaluates, tmp_path)


def on_a_rank(has_its_own_offload):
    from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    job = decoder(rows=2, length=512, vocabulary=2000)
    for part in (*job.model.model.layers, job.model):
        fully_shard(part, **{"offload_policy": CPUOffloadPolicy()} if has_its_own_offload else {})
    optimizer = torch.optim.AdamW(job.model.parameters())
    plan = job.plan(
        "min", optimizer=optimizer, offload_states=not has_its_own_offload, time_limit=1
    )
    plan.apply(job.model)
    peak = peak_of(job, optimizer=optimizer)
    assert 0.7 * plan.budget_bytes <= peak <= plan.budget_bytes, f"{peak} of\n{plan}"


@pytest.mark.parametrize("has_its_own_offload", [pytest.param(False, marks=needs_states), True])
def test_shards_on_the_host(has_its_own_offload):
    in_a_fresh_process(on_a_rank, has_its_own_offload)


def evaluates_with_room_to_spare(folder):
    trainer = trainer_in(folder, eval_strategy="steps", eval_steps=1, prediction_loss_only=True)
    plan_trainer(trainer, "100%")
    trainer.train()
    sent = counter("out_beside")
    trainer.evaluate()
    assert counter("out_beside") == sent > 0


@stand_in_only
def test_a_small_evaluation_moves_nothing_once_it_is_known(tmp_path):
    in_a_fresh_process(evaluates_with_room_to_spare, tmp_path)
