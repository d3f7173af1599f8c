"""How long planning takes at real sizes.

python -m benchmarks.planning
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import transformers as hf
from torch import nn

from planner import optimize


def llama(layers, width, mlp_width):
    config = hf.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=width,
        intermediate_size=mlp_width,
        num_attention_heads=width // 128,
        num_key_value_heads=8,
        vocab_size=128256,
    )
    with torch.device("meta"):
        model = hf.LlamaForCausalLM(config).bfloat16()
    ids = torch.randint(config.vocab_size, (4, 4096))
    return model, {"input_ids": ids, "labels": ids, "use_cache": False}


def in_full(*sizes):
    """All weights, with AdamW, on one 24 GB card."""
    model, batch = llama(*sizes)
    ids = batch["input_ids"][:1, :2048]
    options = {"budget": "auto", "hardware": "rtx4090", "host_budget": "66GB"}
    options |= {"optimizer": torch.optim.AdamW(model.parameters()), "offload_states": True}
    return model, batch | {"input_ids": ids, "labels": ids}, options | {"grad_accumulation": True}


def with_lora(*sizes):
    """On one 80 GB card, which may offload."""
    import peft

    model, batch = llama(*sizes)
    with torch.device("meta"):
        model = peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear"))
    ids = batch["input_ids"][:2].reshape(1, -1)
    return model, batch | {"input_ids": ids, "labels": ids}, {"budget": "40GB", "hardware": "h100"}


def sharded(*sizes):
    """One of 64 ranks."""
    model, batch = llama(*sizes)
    ids = batch["input_ids"].reshape(2, -1)
    options = {"budget": "80GB", "hardware": "h100", "fsdp": 64, "fsdp_dtype": torch.bfloat16}
    return model.float(), batch | {"input_ids": ids, "labels": ids}, options


def unequal(layers):
    with torch.device("meta"):
        blocks = (
            nn.TransformerEncoderLayer(512, 8, 1024 + 8 * n, batch_first=True, norm_first=True)
            for n in range(layers)
        )
        return nn.Sequential(*blocks), torch.empty(32, 512, 512)


CASES = {
    "Llama-3-8B, 32 layers": (llama, 32, 4096, 14336),
    "Llama-3-8B in full, states offloaded": (in_full, 32, 4096, 14336),
    "Llama-3-8B with LoRA and offload": (with_lora, 32, 4096, 14336),
    "Llama-3-70B under FSDP": (sharded, 80, 8192, 28672),
    "Llama-3-70B, 80 layers": (llama, 80, 8192, 28672),
    "Llama-3-8B at 320 layers": (llama, 320, 4096, 14336),
    "24 blocks that all differ": (unequal, 24),
    "240 blocks that all differ": (unequal, 240),
}


def plan_once(name):
    build, *sizes = CASES[name]
    model, batch, *options = build(*sizes)
    start = time.perf_counter()
    plan = optimize(
        model, batch, **options[0] if options else {"budget": "60%", "optimizer": "none"}
    )
    seconds = time.perf_counter() - start
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    figures = f"{plan.solver_gap:.1%} | {plan.predicted_overhead:+.1%}"
    return f"| {name} | {seconds:.0f} s | {gigabytes:.2f} GB | {figures} |"


if __name__ == "__main__":
    print("| Model | Planning | RAM | Gap | Extra time, predicted |\n" + "| --- " * 5 + "|")
    for name in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(plan_once, name).result(), flush=True)
