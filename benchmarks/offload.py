"""Overlapped offloading beside a synchronous copy of the same tensors.

python -m benchmarks.offload [DIRECTORY]
"""

import statistics
import sys
import tempfile
import time

import torch

from planner import optimize

from .models import MODELS
from .report import percent

ROUNDS = 15


def compare(name, folder):
    plain, overlapped, synchronous = (MODELS[name]()[0] for _ in range(3))
    plan = optimize(plain.model, plain.kwargs, "60%", recompute=False, offload_dir=folder)
    plan.apply(overlapped.model)
    layout = plan.layout.model_copy(update={"window_bytes": 0, "fetch_order": ()})
    plan.model_copy(update={"layout": layout}).apply(synchronous.model)

    def seconds(workload):
        start = time.perf_counter()  # Not process time: the copies run on a thread of their own.
        workload.loss(workload.forward()).backward()
        workload.model.zero_grad()
        return time.perf_counter() - start

    rounds = [list(map(seconds, (plain, overlapped, synchronous))) for _ in range(ROUNDS + 1)][1:]
    times = (statistics.quantiles(r[side] / r[0] for r in rounds) for side in (1, 2))
    moved = sum(d.size_bytes for d in plan.decisions if d.action == "offload")
    return f"| {name} | {moved / 1e6:.0f} MB | {' | '.join(map(percent, times))} |"


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Model | Offloaded | Overlapped | Synchronous |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as scratch:
        for model in ("llama", "vit", "resnet"):
            print(compare(model, scratch), flush=True)
