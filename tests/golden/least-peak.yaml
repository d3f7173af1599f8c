format: 5
budget_bytes: 2241368  # 2.24 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 2241368  # 2.24 MB
  baseline_peak_bytes: 6680920  # 6.68 MB
  host_bytes: 0
  overhead: 2.52697
  solver_gap: 0.0
  peak_breakdown:
    temporaries: 786948  # 786.9 kB
    activations: 786432  # 786.4 kB
    held output: 262148  # 262.1 kB
    inputs: 262144  # 262.1 kB
    optimizer state: 84560  # 84.56 kB
    parameters: 42240  # 42.24 kB
    gradients: 16896  # 16.90 kB
  priced_for: sha256-276999a3a23d2069
assumptions:
  inputs:
  - input float32[2048x32]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  .:
    :sigmoid: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 1, reason: rebuilt 8 times to lower the peak}  # 262.1 kB
    :mul: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 1, reason: rebuilt 7 times to lower the peak}  # 262.1 kB
    :add: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 10, reason: rebuilt 7 times to lower the peak}  # 262.1 kB
    :sigmoid#2: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 2, reason: rebuilt 6 times to lower the peak}  # 262.1 kB
    :mul#2: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 2, reason: rebuilt 5 times to lower the peak}  # 262.1 kB
    :add#2: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 14, reason: rebuilt 5 times to lower the peak}  # 262.1 kB
    :sigmoid#3: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 3, reason: rebuilt 4 times to lower the peak}  # 262.1 kB
    :mul#3: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 3, reason: rebuilt 3 times to lower the peak}  # 262.1 kB
    :add#3: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 18, reason: rebuilt 3 times to lower the peak}  # 262.1 kB
    :sigmoid#4: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 4, reason: rebuilt 2 times to lower the peak}  # 262.1 kB
    :mul#4: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 4, reason: on the way to a rebuilt tensor}  # 262.1 kB
    :add#4: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, reason: cheap for its size}  # 262.1 kB
    :sigmoid#5: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 5, reason: rebuilt 2 times to lower the peak}  # 262.1 kB
    :mul#5: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 5, reason: on the way to a rebuilt tensor}  # 262.1 kB
    :add#5: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, reason: cheap for its size}  # 262.1 kB
    :sigmoid#6: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 6, reason: cheap for its size}  # 262.1 kB
    :add#6: {action: keep, size_bytes: 262144, recompute_flops: 65536, reason: fits the budget}  # 262.1 kB
    :sigmoid#7: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 1, reason: rebuilt 4 times to lower the peak}  # 262.1 kB
    :mul#7: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 1, reason: rebuilt 3 times to lower the peak}  # 262.1 kB
    :add#7: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 8, reason: rebuilt 3 times to lower the peak}  # 262.1 kB
    :sigmoid#8: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 2, reason: rebuilt 2 times to lower the peak}  # 262.1 kB
    :mul#8: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 2, reason: on the way to a rebuilt tensor}  # 262.1 kB
    :add#8: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, reason: cheap for its size}  # 262.1 kB
    :sigmoid#9: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, stage: 3, reason: cheap for its size}  # 262.1 kB
    :add#9: {action: keep, size_bytes: 262144, recompute_flops: 65536, reason: fits the budget}  # 262.1 kB
    :sigmoid#10: {action: checkpoint, size_bytes: 262144, recompute_flops: 65536, reason: cheap for its size}  # 262.1 kB
  gates.0:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, stage: 1, reason: rebuilt 8 times to lower the peak}  # 262.1 kB
  gates.1:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, stage: 2, reason: rebuilt 6 times to lower the peak}  # 262.1 kB
  gates.2:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, stage: 3, reason: rebuilt 4 times to lower the peak}  # 262.1 kB
  gates.3:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, stage: 4, reason: rebuilt 2 times to lower the peak}  # 262.1 kB
  gates.4:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, stage: 5, reason: rebuilt 2 times to lower the peak}  # 262.1 kB
  gates.5:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, stage: 6, reason: on the way to a rebuilt tensor}  # 262.1 kB
  gates.6:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, stage: 1, reason: rebuilt 4 times to lower the peak}  # 262.1 kB
  gates.7:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, stage: 2, reason: rebuilt 2 times to lower the peak}  # 262.1 kB
  gates.8:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, stage: 3, reason: on the way to a rebuilt tensor}  # 262.1 kB
  gates.9:
    :addmm: {action: checkpoint, size_bytes: 262144, recompute_flops: 4194304, reason: on the way to a rebuilt tensor}  # 262.1 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    .: {.: Gated, gates: ModuleList}
    gates.{0-9}: {.: Linear 32x32 32}
  unneeded:
    .: [':add#10', ':mul#6', ':mul#9', ':mul#10']
  graph_size: [40, 10485760, 262144, 0]
  transient_bytes: [0, 1048580]
end: of plan
