"""Pretrained distilgpt2 under transformers' Trainer, with and without a plan. It downloads 350 MB.

python -m benchmarks.pretrained
"""

import gc
import os
import tempfile
import time

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch
from transformers import TrainerCallback

from examples.trainer import build_trainer
from planner import plan_trainer

from .meter import allocator_peak


def run(lora, budget, offload_states=False):
    with tempfile.TemporaryDirectory() as folder:
        trainer = build_trainer("distilbert/distilgpt2", folder, lora)
        if budget:
            options = {"offload_states": True, "offload_dir": folder} if offload_states else {}
            plan_trainer(trainer, budget, **options)
        ends = []
        trainer.add_callback(Clock(ends))
        originals = [(t, t.data) for t in (*trainer.model.parameters(), *trainer.model.buffers())]
        gc.collect()
        peak = allocator_peak(lambda: train(trainer, originals))
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return peak, ends[-1] - ends[0], losses, list(trainer.model.parameters())


def train(trainer, originals):
    for tensor, original in originals:
        tensor.data = original.clone()  # So that the meter sees them come, and go.
    trainer.train()


class Clock(TrainerCallback):
    def __init__(self, ends):
        self.ends = ends

    def on_step_end(self, *args, **kwargs):
        self.ends.append(time.perf_counter())


def main():
    rows, plain_runs = [], {lora: run(lora, None) for lora in (False, True)}
    for name, lora, budget, offload_states in (
        ("All weights", False, 2_000_000_000, False),
        ("All weights, states offloaded", False, plain_runs[False][0] // 4, True),
        ("LoRA", True, 1_200_000_000, False),
    ):
        plain, plain_seconds, losses, weights = plain_runs[lora]
        peak, seconds, ours, trained = run(lora, budget, offload_states)
        equal = losses == ours and all(map(torch.equal, weights, trained))
        sizes = " | ".join(f"{nbytes / 1e9:.3f} GB" for nbytes in (plain, budget, peak))
        verdict = "equal" if equal else "**different**"
        rows.append(f"| {name} | {sizes} | {seconds / plain_seconds - 1:+.0%} | {verdict} |")
    print("| Trained | Unplanned | Budget | Measured | Time | Losses and weights |")
    print("| --- " * 6 + "|", *rows, sep="\n")


if __name__ == "__main__":
    main()
