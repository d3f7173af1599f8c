format: 5
budget_bytes: 4285491  # 4.29 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 4062440  # 4.06 MB
  baseline_peak_bytes: 6593064  # 6.59 MB
  host_bytes: 0
  overhead: 0.34862
  solver_gap: 0.0
  peak_breakdown:
    activations: 2424832  # 2.42 MB
    temporaries: 1245700  # 1.25 MB
    optimizer state: 152928  # 152.9 kB
    parameters: 76416  # 76.42 kB
    held output: 65540  # 65.54 kB
    inputs: 65536  # 65.54 kB
    buffers: 25280  # 25.28 kB
    gradients: 6208  # 6.21 kB
  checkpointing_peak_bytes: 2333224  # 2.33 MB
  checkpointing_overhead: 0.73591
  priced_for: sha256-3ac61fbbdcc7d437
assumptions:
  inputs:
  - input float32[1024x16]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
notes:
- Traced on real tensors, because the step calls numpy(), and may write through it.

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  '{0-2}':
    :module_call: {action: checkpoint, size_bytes: 851968, recompute_flops: 6455296, reason: checkpointed whole}  # 852.0 kB
  '{3-5}':
    :mul: {action: keep, size_bytes: 393216, recompute_flops: 98304, only: [keep], reason: 'not recomputed, since code outside the dispatcher may write to it, through a raw pointer or NumPy'}  # 393.2 kB
    :empty_like: {action: keep, size_bytes: 393216, recompute_flops: 0, only: [keep, offload], reason: 'not recomputed, since no single op fills it after `empty`'}  # 393.2 kB
    drop:empty_like: {action: keep, size_bytes: 65536, recompute_flops: 32768, reason: fits the budget}  # 65.54 kB
  '{3-4}':
    :add: {action: keep, size_bytes: 65536, recompute_flops: 16384, reason: fits the budget}  # 65.54 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    '{0-5}': {.: Block, up: Linear 96x16 96, down: Linear 16x96 16, drop: Dropout}
    .: {.: Sequential}
  unneeded:
    '{3-5}': ['down:addmm', 'drop:mul', 'up:addmm']
    '5': [':add']
  drop_on_return:
    '{0-2}': [drop]
    '{3-5}': [.]
  sections:
    module_checkpoint: {drawing: ['0', '1', '2']}
  graph_size: [36, 8257536, 393216, 0]
  transient_bytes: [0, 786436]
end: of plan
