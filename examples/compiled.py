"""Plan, apply, and then compile. With `exact=False` the plan tells the compiler what to recompute.

The compiler schedules its own memory, so measure the result.
"""

import torch
from model import model, sample_input

from planner import measure, optimize

plan = optimize(model, sample_input, "60%", loss_fn=torch.mean, offload=False, exact=False)
plan.apply(model)
for block in model:
    block.compile()

peak = measure(model, sample_input, loss_fn=torch.mean).peak_bytes
print(f"Budget {plan.budget_bytes / 1e6:.1f} MB, measured {peak / 1e6:.1f} MB once compiled")
