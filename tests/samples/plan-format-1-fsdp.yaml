format: 1
budget_bytes: 36462767  # 36.46 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 36361028  # 36.36 MB
  baseline_peak_bytes: 52089668  # 52.09 MB
  overhead: 0.09873
  solver_gap: 0.0
  peak_breakdown:
    activations: 30015488  # 30.02 MB
    temporaries: 3414274  # 3.41 MB
    inputs: 1081344  # 1.08 MB
    optimizer state: 1065712  # 1.07 MB
    parameters: 599188  # 599.2 kB
    held output: 81922  # 81.92 kB
    communication: 69032  # 69.03 kB
    gradients: 34068  # 34.07 kB
  priced_for: sha256-89ccda8c18c132a6
assumptions:
  inputs:
  - input float32[4096x64]
  - target int64[4096]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
  fsdp: 2
  fsdp_dtype: bfloat16
notes: []

# Each action is keep, offload or checkpoint. To change one layer of a group such
# as {0-7}, copy the group and split its numbers.
decisions:
  '{0-1}':
    norm:layer_norm: {action: checkpoint, size_bytes: 524288, recompute_flops: 262144, reason: cheap for its size}  # 524.3 kB
    norm:layer_norm.1: {action: keep, size_bytes: 8192, recompute_flops: 262144, reason: fits the budget}  # 8.19 kB
    norm:layer_norm.2: {action: keep, size_bytes: 8192, recompute_flops: 262144, reason: fits the budget}  # 8.19 kB
    up:addmm: {action: keep, size_bytes: 2097152, recompute_flops: 134217728, reason: fits the budget}  # 2.10 MB
    :gelu: {action: checkpoint, size_bytes: 2097152, recompute_flops: 1048576, reason: cheap for its size}  # 2.10 MB
    drop:empty_like: {action: keep, size_bytes: 524288, recompute_flops: 524288, reason: fits the budget}  # 524.3 kB
    :add: {action: keep, size_bytes: 524288, recompute_flops: 262144, only: [keep, offload], reason: 'not recomputed, since it is used outside its FSDP unit, whose parameters are then not gathered'}  # 524.3 kB
  '{2-6}':
    norm:layer_norm: {action: keep, size_bytes: 524288, recompute_flops: 262144, reason: fits the budget}  # 524.3 kB
    norm:layer_norm.1: {action: keep, size_bytes: 8192, recompute_flops: 262144, reason: fits the budget}  # 8.19 kB
    norm:layer_norm.2: {action: keep, size_bytes: 8192, recompute_flops: 262144, reason: fits the budget}  # 8.19 kB
    up:addmm: {action: keep, size_bytes: 2097152, recompute_flops: 134217728, reason: fits the budget}  # 2.10 MB
    :gelu: {action: checkpoint, size_bytes: 2097152, recompute_flops: 1048576, reason: cheap for its size}  # 2.10 MB
    drop:empty_like: {action: keep, size_bytes: 524288, recompute_flops: 524288, reason: fits the budget}  # 524.3 kB
    :add: {action: keep, size_bytes: 524288, recompute_flops: 262144, only: [keep, offload], reason: 'not recomputed, since it is used outside its FSDP unit, whose parameters are then not gathered'}  # 524.3 kB
  '7':
    norm:layer_norm: {action: keep, size_bytes: 524288, recompute_flops: 262144, reason: fits the budget}  # 524.3 kB
    norm:layer_norm.1: {action: keep, size_bytes: 8192, recompute_flops: 262144, reason: fits the budget}  # 8.19 kB
    norm:layer_norm.2: {action: keep, size_bytes: 8192, recompute_flops: 262144, reason: fits the budget}  # 8.19 kB
    up:addmm: {action: keep, size_bytes: 2097152, recompute_flops: 134217728, reason: fits the budget}  # 2.10 MB
    :gelu: {action: keep, size_bytes: 2097152, recompute_flops: 1048576, reason: fits the budget}  # 2.10 MB
    drop:empty_like: {action: keep, size_bytes: 524288, recompute_flops: 524288, reason: fits the budget}  # 524.3 kB
    :add: {action: keep, size_bytes: 524288, recompute_flops: 262144, only: [keep, offload], reason: 'not recomputed, since it is used outside its FSDP unit, whose parameters are then not gathered'}  # 524.3 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    '{0-7}':
      .: Block
      norm: LayerNorm 64 64
      drop: Dropout
      up: Linear 256x64 256
      down: Linear 64x256 64
    '8':
      .: Linear 10x64 10
    .:
      .: Sequential
  units:
    '{0-8}':
      .: 2 ranks, reshards, gathers bfloat16, reduces float32
    .:
      .: 2 ranks, stays gathered, gathers bfloat16, reduces float32
  passing:
    '{0-7}': ['down:addmm', 'drop:mul']
    '8': [':addmm']
  writers: {}
  bystanders:
    '{0-1}': [., drop, norm]
    '{2-6}': [., drop, norm, up]
    '7': [., down, drop, norm, up]
    '8': [.]
  unhooked: {}
  intercepted: {}
  losses: {}
  window_bytes: 0
  drain_at: null
  fetch_order: []
  held_bytes: 33275904
  input_elements: 262144
end: of plan
