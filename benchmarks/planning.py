"""How long planning takes at real sizes, and what recording costs in each step.

python -m benchmarks.planning
"""

import multiprocessing
import resource
import statistics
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


def recording_cost(budget):
    """On tensors so small that only the host's work shows."""
    torch.set_num_threads(1)

    def build(length):
        config = hf.LlamaConfig(
            num_hidden_layers=8, hidden_size=64, intermediate_size=176, num_attention_heads=2,
            vocab_size=16, use_cache=False,
        )  # fmt: skip
        return hf.LlamaModel(config).train(), torch.zeros(2, length, dtype=torch.long)

    (plain, ids), (planned, _) = build(4), build(4)
    plan = optimize(*build(512), budget)
    plan.apply(planned)
    ops = _count_ops(lambda: plain(ids))

    def forward_seconds(model):
        start = time.process_time()
        output = model(ids)
        seconds = time.process_time() - start
        del output
        return seconds

    extra = statistics.median(forward_seconds(planned) - forward_seconds(plain) for _ in range(200))
    taped = sum(decision.action == "checkpoint" for decision in plan.decisions)
    return (
        f"At {budget}, recording adds {1e6 * extra / ops:.0f} µs per dispatched op: "
        f"{1e3 * extra:.1f} ms for a forward of {ops} ops, {taped} of them taped."
    )


def _count_ops(work):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counting(TorchDispatchMode):
        ops = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.ops += op is not torch.ops.aten.detach.default
            return op(*args, **(kwargs or {}))

    with Counting() as counting:
        work()
    return counting.ops


if __name__ == "__main__":
    for budget in ("100%", "80%", "60%", "min"):
        print(recording_cost(budget))
    print("| Model | Planning | RAM | Gap |\n| --- | --- | --- | --- |")
    for name in CASES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            print(process.submit(plan_once, name).result(), flush=True)
