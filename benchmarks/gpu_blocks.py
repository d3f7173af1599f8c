"""A Llama's step on a GPU, against stock checkpointing of its leading blocks at the same peak.

python -m benchmarks.gpu_blocks
"""

import gc
import statistics
import time
from functools import partial

import torch
import transformers as hf

from planner import optimize

from .peers import whole_blocks
from .timing import interleaved, percent, ratio

LAYERS, WIDTH, CLASSES, ROWS, LENGTH = 16, 2048, 32000, 4, 2048
ROUNDS = 11


def llama():
    config = hf.LlamaConfig(
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=WIDTH * 11 // 4,
        num_attention_heads=WIDTH // 128,
        vocab_size=CLASSES,
        use_cache=False,
    )
    with torch.device("cuda"):
        return hf.LlamaForCausalLM(config).bfloat16()


def step(model, batch):
    model(**batch).loss.backward()
    model.zero_grad()
    torch.cuda.synchronize()


def peak_of(model, batch):
    """Without the weights of the other models on the card."""
    torch.cuda.reset_peak_memory_stats()
    step(model, batch)
    others = 2 * sum(parameter.nbytes for parameter in model.parameters())
    return torch.cuda.max_memory_allocated() - others


def compare(count):
    gc.collect()  # A checkpointed block of the row before refers to itself.
    plain, theirs, ours = models = [llama() for _ in range(3)]
    ids = torch.randint(CLASSES, (ROWS, LENGTH), device="cuda")
    batch = {"input_ids": ids, "labels": ids}
    whole_blocks(theirs.model.layers[:count])
    unplanned, budget = peak_of(plain, batch), peak_of(theirs, batch)
    start = time.perf_counter()
    plan = optimize(ours, batch, budget, optimizer="none")
    planning = time.perf_counter() - start
    plan.apply(ours)
    steps = [partial(step, model, batch) for model in models]
    base, *others = interleaved(steps, ROUNDS, time.perf_counter, warm_up=3)
    cells = (
        f"{count} of {LAYERS}",
        f"{1e3 * statistics.median(base):.0f} ms, {unplanned / 1e9:.1f} GB",
        f"{budget / 1e9:.2f} GB",
        f"{peak_of(ours, batch) / 1e9:.2f} GB",
        *(percent(ratio(each, base)) for each in others),
        f"{plan.predicted_overhead:+.0%}",
        f"{planning:.0f} s",
    )
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| Blocks | Unplanned | Their peak | Our peak | Stock | A plan | Predicted | Planning |")
    print("| --- " * 8 + "|")
    for count in (5, 10, LAYERS):
        print(compare(count), flush=True)
