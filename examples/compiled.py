"""Compile, and then plan. The plan replays Inductor's own kernels, so the bits stay the same."""

import torch
from model import model, sample_input

from planner import measure, optimize

for block in model:
    block.compile()
plan = optimize(model, sample_input, "70%", loss_fn=torch.mean)
plan.apply(model)

peak = measure(model, sample_input, loss_fn=torch.mean).peak_bytes
print(f"Budget {plan.budget_bytes / 1e6:.1f} MB, measured {peak / 1e6:.1f} MB once compiled")
