"""The time of a whole run under `Trainer`, planning included, on texts of every length.

    python -m benchmarks.whole_run [--device cuda] [--steps N]

Each peer's measured peak is then given to `plan_trainer` as its budget. It needs trl.
"""

import argparse
import gc
import random
import tempfile
import time
from functools import partial

import torch
import transformers as hf
from trl.trainer.utils import add_fused_lm_head

from planner import plan_trainer

from .meter import allocator_peak

# Layers, width, the MLP's width, classes, rows and the longest text. The second is Llama 3.2 1B.
SIZES = {"cpu": (8, 192, 512, 4096, 2, 256), "cuda": (16, 2048, 8192, 128256, 4, 2048)}


class Clock(hf.TrainerCallback):
    def __init__(self, device):
        self._device, self.times = device, []

    def on_train_begin(self, *args, **kwargs):
        torch.get_device_module(self._device).synchronize()
        self.times.append(time.perf_counter())

    on_step_end = on_train_begin


def padded(has_fused_head, rows):
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
    return {"input_ids": ids, "labels": ids} | ({"fused_lm_head": True} if has_fused_head else {})


def trainer_for(device, folder, lengths, is_checkpointed, has_fused_head):
    layers, width, mlp_width, classes, rows, _ = SIZES[device]
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=width // 64,
        num_key_value_heads=max(1, width // 256),
        vocab_size=classes,
        tie_word_embeddings=True,
        use_cache=False,
    )
    torch.manual_seed(0)
    with torch.device(device):
        model = hf.LlamaForCausalLM(config).to(torch.float32 if device == "cpu" else torch.bfloat16)
    if has_fused_head:
        add_fused_lm_head(model, outputs=("log_probs", "entropy", "is_top1"))
    settings = hf.TrainingArguments(
        folder,
        num_train_epochs=1,
        per_device_train_batch_size=rows,
        gradient_checkpointing=is_checkpointed,
        use_cpu=device == "cpu",
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    draw = random.Random(1)
    texts = [{"input_ids": draw.choices(range(classes), k=length)} for length in lengths]
    trainer = hf.Trainer(model, settings, partial(padded, has_fused_head), texts)
    trainer.remove_callback(hf.PrinterCallback)
    return trainer


def peak_of(device, work):
    if device == "cpu":
        return allocator_peak(work)
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated()


def compare(device, steps, folder):
    *_, rows, longest = SIZES[device]
    # Multiples of 64, since cuDNN's attention takes long to prepare for each new length.
    lengths = random.Random(0).choices(
        range(64, longest + 1, 64 if device == "cuda" else 1), k=rows * steps
    )
    build = partial(trainer_for, device, folder)

    def train(*way):
        build(*way).train()

    def row(name, budget, *way):
        gc.collect()
        trainer = build(lengths, *way)
        trainer.add_callback(clock := Clock(device))
        planned = budget and plan_trainer(trainer, budget)
        trainer.train()
        seconds = torch.tensor(clock.times, dtype=torch.float64).diff()
        times = seconds[0], seconds[1:].sum(), seconds[1:].max(), seconds.sum()
        cells = " | ".join(f"{each:.1f} s" for each in times)
        print(f"| {name} | {cells} | {len(planned.plans) if planned else ''} |", flush=True)

    if device == "cuda":  # Or the first row would pay for that alone.
        warm_up = build([longest], False, False).model
        for length in set(lengths):
            ids = torch.ones(rows, length, dtype=torch.long, device=device)
            warm_up(input_ids=ids, labels=ids).loss.backward()
        del warm_up, ids
    print("| Run | First step | The rest | Their slowest | In all | Plans |")
    print("| --- " * 6 + "|")
    unplanned, flag, trl = (
        peak_of(device, partial(train, [longest] * 2 * rows, *way))
        for way in ((False, False), (True, False), (True, True))
    )
    row(f"No checkpointing, {unplanned / 1e9:.3g} GB", None, False, False)
    row(f"The flag, {flag / 1e9:.3g} GB", None, True, False)
    row("Ours, at the flag's peak", flag, False, False)
    row("Ours, halfway between those peaks", (flag + unplanned) // 2, False, False)
    row(f"TRL's defaults, {trl / 1e9:.3g} GB", None, True, True)
    row("Ours with TRL's head, at that peak", trl, False, True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(SIZES), default="cpu")
    parser.add_argument("--steps", type=int, default=100)
    arguments = parser.parse_args()
    if arguments.device == "cpu":
        torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        compare(arguments.device, arguments.steps, scratch)
