format: 5
budget_bytes: 3340460  # 3.34 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 3273048  # 3.27 MB
  baseline_peak_bytes: 6680920  # 6.68 MB
  host_bytes: 3670016  # 3.67 MB
  overhead: 0.71219
  solver_gap: 0.0
  peak_breakdown:
    activations: 1835008  # 1.84 MB
    temporaries: 1049092  # 1.05 MB
    inputs: 262144  # 262.1 kB
    optimizer state: 84560  # 84.56 kB
    parameters: 42240  # 42.24 kB
    held output: 4
  priced_for: sha256-530815d9067aa4be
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
    :sigmoid: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :add: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :sigmoid#2: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :add#2: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :sigmoid#3: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :add#3: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :sigmoid#4: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :add#4: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :sigmoid#5: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :add#5: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :sigmoid#6: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :add#6: {action: offload, size_bytes: 262144, recompute_flops: 65536, reason: copying is its cheapest way off the device}  # 262.1 kB
    :sigmoid#7: {action: keep, size_bytes: 262144, recompute_flops: 65536, reason: fits the budget}  # 262.1 kB
    :add#7: {action: keep, size_bytes: 262144, recompute_flops: 65536, reason: fits the budget}  # 262.1 kB
    :sigmoid#8: {action: keep, size_bytes: 262144, recompute_flops: 65536, reason: fits the budget}  # 262.1 kB
    :add#8: {action: keep, size_bytes: 262144, recompute_flops: 65536, reason: fits the budget}  # 262.1 kB
    :sigmoid#9: {action: keep, size_bytes: 262144, recompute_flops: 65536, reason: fits the budget}  # 262.1 kB
    :add#9: {action: keep, size_bytes: 262144, recompute_flops: 65536, reason: fits the budget}  # 262.1 kB
    :sigmoid#10: {action: keep, size_bytes: 262144, recompute_flops: 65536, reason: fits the budget}  # 262.1 kB
    :output: {action: offload, size_bytes: 262144, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 262.1 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    .: {.: Gated, gates: ModuleList}
    gates.{0-9}: {.: Linear 32x32 32}
  unneeded:
    .: [':add#10', ':mul', ':mul#2', ':mul#3', ':mul#4', ':mul#5', ':mul#6', ':mul#7', ':mul#8', ':mul#9', ':mul#10']
    gates.{0-9}: [':addmm']
  sections:
    offload: {window_bytes: 267236, drain_at: gates.7, fetch_order: [':add#6', ':sigmoid#6', ':add#5', ':sigmoid#5', ':add#4', ':sigmoid#4', ':add#3', ':sigmoid#3', ':add#2', ':sigmoid#2', ':add', ':sigmoid']}
  graph_size: [40, 10485760, 262144, 0]
  transient_bytes: [0, 1048580]
end: of plan
