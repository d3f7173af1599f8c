"""The peak of a planned model once Inductor has compiled it.

python -m benchmarks.compiled
"""

import itertools
import os
import warnings

os.environ.setdefault("KINETO_LOG_LEVEL", "6")

import torch

from .meter import Job, train
from .models import MODELS

SHARES = (0.7, 0.5)


def peak(name, form=None, budget=None):
    torch.compiler.reset()
    workload, blocks = MODELS[name]()
    job = Job(workload.model, workload.kwargs, lambda output: output.loss)
    if budget:
        job.plan(budget, exact=False).apply(job.model)
    for module in {"blocks": blocks, "whole": [job.model], None: []}[form]:
        module.compile()
    train(job, steps=1)  # Compiling allocates too.
    return train(job).peak


def main():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    print("| Model | Compiled | No plan |", *(f"Plan for {share:.2f} |" for share in SHARES))
    print("| --- " * (3 + len(SHARES)) + "|")
    for name, form in itertools.product(["gpt2", "llama", "vit", "resnet"], ["blocks", "whole"]):
        eager = peak(name)
        budgets = None, *(int(share * eager) for share in SHARES)
        shares = (f"{peak(name, form, budget) / eager:.2f} |" for budget in budgets)
        print(f"| {name} | {form} |", *shares, flush=True)


if __name__ == "__main__":
    main()
