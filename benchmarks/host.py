"""The host's time for a step, which is what leaves a GPU waiting.

    python -m benchmarks.host

Plans are made for a real batch, and then run on one so small that its arithmetic takes no time.
"""

from functools import partial

import torch

from planner import optimize

from .models import llama_with, tokens
from .peers import whole_blocks
from .timing import interleaved, percent, ratio

LAYERS, ROUNDS = 12, 101


def step(model, batch):
    model(**batch).loss.backward()
    model.zero_grad()


def compare(count):
    """At the peak of `count` checkpointed blocks, as the planner predicts it."""
    built = (llama_with(vocabulary=400, layers=LAYERS, width=64, rows=128) for _ in range(3))
    (plain, large, _), (ours, *_), (theirs, _, blocks) = built
    whole_blocks(blocks[:count])
    budget = optimize(theirs, large, "100%", recompute=False).baseline_peak_bytes
    plan = optimize(ours, large, budget)
    plan.apply(ours)
    steps = [partial(step, model, tokens(1, 4)) for model in (plain, theirs, ours)]
    base, *others = interleaved(steps, ROUNDS)
    times = " | ".join(percent(ratio(each, base)) for each in others)
    return f"| {count} of {LAYERS} | {budget / plan.baseline_peak_bytes:.2f} | {times} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Blocks | Peak | Stock checkpointing | A plan |\n" + "| --- " * 4 + "|")
    for count in (4, 8, 12):
        print(compare(count), flush=True)
