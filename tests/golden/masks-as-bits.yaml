format: 5
budget_bytes: 2969236  # 2.97 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 2819368  # 2.82 MB
  baseline_peak_bytes: 5938472  # 5.94 MB
  host_bytes: 0
  overhead: 0.56145
  solver_gap: 0.0
  peak_breakdown:
    activations: 1894400  # 1.89 MB
    temporaries: 492036  # 492.0 kB
    optimizer state: 151360  # 151.4 kB
    held output: 98308  # 98.31 kB
    inputs: 98304  # 98.30 kB
    parameters: 75648  # 75.65 kB
    gradients: 9312  # 9.31 kB
  checkpointing_peak_bytes: 2596136  # 2.60 MB
  checkpointing_overhead: 0.81218
  priced_for: sha256-09740ea8cdbc42e7
assumptions:
  inputs:
  - input float32[1024x24]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  '{0-2}':
    3:addmm: {action: keep, size_bytes: 98304, recompute_flops: 4718592, reason: fits the budget}  # 98.30 kB
  '{0-1,3}':
    0:addmm: {action: checkpoint, size_bytes: 393216, recompute_flops: 4718592, reason: cheap for its size}  # 393.2 kB
  '{0-1}':
    1:gelu: {action: checkpoint, size_bytes: 393216, recompute_flops: 98304, reason: on the way to a rebuilt tensor}  # 393.2 kB
    2:empty_like: {action: checkpoint, size_bytes: 393216, recompute_flops: 196608, as_bits: true, reason: 'a mask, so bits hold it without loss'}  # 393.2 kB
    2:mul: {action: checkpoint, size_bytes: 393216, recompute_flops: 98304, reason: cheap for its size}  # 393.2 kB
  '{2-3}':
    2:empty_like: {action: keep, size_bytes: 393216, recompute_flops: 196608, reason: fits the budget}  # 393.2 kB
    2:mul: {action: keep, size_bytes: 393216, recompute_flops: 98304, reason: fits the budget}  # 393.2 kB
  '2':
    0:addmm: {action: checkpoint, size_bytes: 393216, recompute_flops: 4718592, grad_fn: AddmmBackward0 1/2, reason: cheap for its size}  # 393.2 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    '{0-3}': {.: Sequential, '0': Linear 96x24 96, '1': GELU, '2': Dropout, '3': Linear 24x96 24}
    .: {.: Sequential}
  unneeded:
    '{2-3}': ['1:gelu']
    '3': ['3:addmm']
  drop_on_return:
    '2': [.]
    '3': ['2']
  graph_size: [16, 5111808, 393216, 0]
  transient_bytes: [294912, 491524]
end: of plan
