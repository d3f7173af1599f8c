"""Overlapped offloading beside a synchronous copy of the same tensors.

python -m benchmarks.offload [DIRECTORY]
"""

import sys
import tempfile
import time
from functools import partial

import torch

from planner import optimize

from .models import MODELS
from .timing import interleaved, percent, ratio

ROUNDS = 31


def compare(name, folder):
    plain, overlapped, synchronous = (MODELS[name]()[0] for _ in range(3))
    plan = optimize(plain.model, plain.kwargs, "60%", recompute=False, offload_dir=folder)
    plan.apply(overlapped.model)
    # Without its schedule, each copy is waited for at once.
    layout = plan.layout.model_copy(update={"sections": {}})
    plan.model_copy(update={"layout": layout}).apply(synchronous.model)

    def step(workload):
        workload.loss(workload.forward()).backward()
        workload.model.zero_grad()

    steps = [partial(step, each) for each in (plain, overlapped, synchronous)]
    # Not process time: the copies run on a thread of their own.
    base, *others = interleaved(steps, ROUNDS, time.perf_counter)
    times = [ratio(each, base) for each in others]
    moved = sum(d.size_bytes for d in plan.decisions if d.action == "offload")
    return f"| {name} | {moved / 1e6:.0f} MB | {' | '.join(map(percent, times))} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Model | Offloaded | Overlapped | Synchronous |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        for model in ("llama", "vit", "resnet"):
            print(compare(model, scratch), flush=True)
