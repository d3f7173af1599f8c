"""The longest sequence on which Llama 8B trains with LoRA, on the stand-in driver. It needs trl.

tests/cuda/python -m benchmarks.long_sequences [rtx4090 | h100]
"""

import json
import mmap
import os
import subprocess
import sys
import tempfile
from argparse import Namespace
from functools import partial
from pathlib import Path

import torch
import transformers as hf

from passes.devices import device_at
from planner import Plan
from planner.batch_size import largest_size
from planner.cli.named_model import NamedModel
from planner.hardware import load_hardware
from tests.cuda.rig import counter

STEP, MAP_NORESERVE = 256, 0x4000
# The preset, the host's budget, and the lengths to start the four searches from.
CARDS = {
    "24 GB": ("rtx4090", "32GB", (3328, 9728, 25600, 71168)),
    "80 GB": ("h100", "64GB", (30720, 98304, 124672, 484096)),
}
CONFIG = hf.LlamaConfig(
    num_hidden_layers=32,
    hidden_size=4096,
    intermediate_size=14336,
    num_attention_heads=32,
    num_key_value_heads=8,
    vocab_size=128256,
    max_position_embeddings=1 << 20,
)


def train(folder, way, length):
    """Two AdamW steps. Returns the allocator's peak, and what the driver has pinned."""
    # The stand-in never touches what is pinned, so that may be more than this machine has.
    mmap.mmap = partial(mmap.mmap, flags=mmap.MAP_SHARED | MAP_NORESERVE)
    options = {"batch": 1, "length": length, "quantize": None, "lora": 16, "dtype": "bfloat16"}
    named = NamedModel(Namespace(model=folder, **options))
    model = named.model.to_empty(device="cuda")
    batch = {name: tensor.cuda() for name, tensor in named.batch(length).items()}
    if way in ("flag", "trl"):
        model.activation_checkpointing_enable()
    else:
        Plan.load(way).apply(model)
    if way == "trl":
        from trl.kernels import chunked_logprob
        from trl.trainer.utils import add_fused_lm_head

        chunked_logprob._TRITON_AVAILABLE = False  # The stand-in runs no Triton.
        outputs = "log_probs", "entropy", "is_top1"
        add_fused_lm_head(model.get_base_model(), outputs=outputs)
        batch["fused_lm_head"] = True
    optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
    for _ in range(2):
        with torch.autocast("cuda", torch.bfloat16):
            output = model(**batch)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated(), counter("pinned")


def measured(hardware, folder, way, length, memory_bytes=None):
    card = {
        "DRY_GPU_NAME": hardware.cards[0],
        "PYTORCH_ALLOC_CONF": "expandable_segments:True",
        "DRY_GPU_BYTES": str(memory_bytes or hardware.memory_bytes),
        "DRY_GPU_SM": "".join(map(str, hardware.capability)),
    }
    command = [sys.executable, "-m", __spec__.name, folder, way, str(length)]
    return json.loads(subprocess.check_output(command, env=os.environ | card))


def longest_by_hand(hardware, folder, way, start):
    """The card is made larger meanwhile, so that each run gives a peak."""
    run = partial(measured, hardware, folder, way, memory_bytes=10**12)
    budget = hardware.memory_bytes - hardware.headroom_bytes
    return STEP * largest_size(lambda n: run(STEP * n)[0], budget, start // STEP, 1 << 12), way


def longest_planned(hardware, folder, host_budget, start, *flags):
    path = str(Path(folder, "plan.yaml"))
    command = f"""--longest --budget auto --hardware {hardware.name} --host-budget {host_budget}
        --lora 16 --dtype bfloat16 --autocast bfloat16 --length {start} --time-limit 10 --json"""
    words = [sys.executable, "-m", "planner", folder, *command.split(), *flags, "-o", path]
    return json.loads(subprocess.check_output(words))["longest"], path


def main(presets):
    print("| Card | Way | Tokens | Peak | Pinned |", "| --- " * 5 + "|", sep="\n")
    with tempfile.TemporaryDirectory() as folder:
        CONFIG.save_pretrained(folder)
        for card, (preset, host, starts) in CARDS.items():
            if presets and preset not in presets:
                continue
            step = load_hardware(preset, device_at("cpu")), folder
            for name, search in {
                "the flag": partial(longest_by_hand, *step, "flag", starts[0]),
                "TRL's defaults": partial(longest_by_hand, *step, "trl", starts[1]),
                "ours, exact": partial(longest_planned, *step, host, starts[2]),
                "ours, tiled": partial(longest_planned, *step, host, starts[3], "--inexact"),
            }.items():
                length, way = search()
                sizes = " | ".join(f"{n / 1e9:.1f} GB" for n in measured(*step, way, length))
                print(f"| {card} | {name} | {length:,} | {sizes} |", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 4:
        print(json.dumps(train(*sys.argv[1:3], int(sys.argv[3]))))
    else:
        main(sys.argv[1:])
