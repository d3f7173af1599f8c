format: 5
budget_bytes: 1483059311  # 1.48 GB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 1483059311  # 1.48 GB
  baseline_peak_bytes: 4730195571  # 4.73 GB
  host_bytes: 301989888  # 302.0 MB
  overhead: 1.65619
  solver_gap: 0.0
  peak_breakdown:
    temporaries: 878794351  # 878.8 MB
    activations: 503319040  # 503.3 MB
    inputs: 100663296  # 100.7 MB
    optimizer state: 155648  # 155.6 kB
    parameters: 77824  # 77.82 kB
    gradients: 48640  # 48.64 kB
    held output: 512
  checkpointing_peak_bytes: 2187660911  # 2.19 GB
  checkpointing_overhead: 0.43761
  priced_for: sha256-e09da2b5960d0ca1
assumptions:
  inputs:
  - input float32[1048576x24]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: h100
  device: cuda
  host_budget_bytes: 600000000
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  '0':
    0:addmm: {action: checkpoint, size_bytes: 402653184, recompute_flops: 4831838208, stage: 3, reason: rebuilt 3 times to lower the peak}  # 402.7 MB
    1:gelu: {action: checkpoint, size_bytes: 402653184, recompute_flops: 100663296, stage: 1, reason: rebuilt 2 times to lower the peak}  # 402.7 MB
    2:dropout: {action: checkpoint, size_bytes: 402653184, recompute_flops: 100663296, stage: 1, reason: rebuilt 2 times to lower the peak}  # 402.7 MB
    2:dropout.1: {action: checkpoint, size_bytes: 100663296, recompute_flops: 100663296, stage: 1, reason: rebuilt 2 times to lower the peak}  # 100.7 MB
    3:addmm: {action: checkpoint, size_bytes: 100663296, recompute_flops: 4831838208, reason: cheap for its size}  # 100.7 MB
  '1':
    0:addmm: {action: checkpoint, size_bytes: 402653184, recompute_flops: 4831838208, stage: 8, reason: rebuilt 2 times to lower the peak}  # 402.7 MB
    1:gelu: {action: checkpoint, size_bytes: 402653184, recompute_flops: 100663296, stage: 2, reason: on the way to a rebuilt tensor}  # 402.7 MB
    2:dropout: {action: checkpoint, size_bytes: 402653184, recompute_flops: 100663296, stage: 2, reason: cheap for its size}  # 402.7 MB
    2:dropout.1: {action: checkpoint, size_bytes: 100663296, recompute_flops: 100663296, stage: 2, reason: cheap for its size}  # 100.7 MB
    3:addmm: {action: offload, size_bytes: 100663296, recompute_flops: 4831838208, reason: copying is its cheapest way off the device}  # 100.7 MB
  '2':
    0:addmm: {action: checkpoint, size_bytes: 402653184, recompute_flops: 4831838208, stage: 3, reason: rebuilt 2 times to lower the peak}  # 402.7 MB
    1:gelu: {action: checkpoint, size_bytes: 402653184, recompute_flops: 100663296, reason: on the way to a rebuilt tensor}  # 402.7 MB
    2:dropout: {action: checkpoint, size_bytes: 402653184, recompute_flops: 100663296, reason: cheap for its size}  # 402.7 MB
    2:dropout.1: {action: checkpoint, size_bytes: 100663296, recompute_flops: 100663296, reason: cheap for its size}  # 100.7 MB
    3:addmm: {action: keep, size_bytes: 100663296, recompute_flops: 4831838208, reason: fits the budget}  # 100.7 MB
  '3':
    0:addmm: {action: checkpoint, size_bytes: 402653184, recompute_flops: 4831838208, reason: cheap for its size}  # 402.7 MB
    2:dropout: {action: keep, size_bytes: 402653184, recompute_flops: 100663296, reason: fits the budget}  # 402.7 MB
    2:dropout.1: {action: keep, size_bytes: 100663296, recompute_flops: 100663296, reason: fits the budget}  # 100.7 MB
  .:
    :output: {action: offload, size_bytes: 100663296, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 100.7 MB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    '{0-3}': {.: Sequential, '0': Linear 96x24 96, '1': GELU, '2': Dropout, '3': Linear 24x96 24}
    .: {.: Sequential}
  unneeded:
    '3': ['1:gelu', '3:addmm']
  graph_size: [16, 5234491392, 402653184, 0]
  transient_bytes: [301989888, 704643072]
end: of plan
