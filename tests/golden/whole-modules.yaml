format: 5
budget_bytes: 3563083  # 3.56 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 2424808  # 2.42 MB
  baseline_peak_bytes: 5938472  # 5.94 MB
  host_bytes: 0
  overhead: 0.57899
  solver_gap: 0.0
  peak_breakdown:
    activations: 1474560  # 1.47 MB
    temporaries: 492036  # 492.0 kB
    optimizer state: 151360  # 151.4 kB
    held output: 98308  # 98.31 kB
    inputs: 98304  # 98.30 kB
    parameters: 75648  # 75.65 kB
    buffers: 25280  # 25.28 kB
    gradients: 9312  # 9.31 kB
  checkpointing_peak_bytes: 2596136  # 2.60 MB
  checkpointing_overhead: 0.81218
  priced_for: sha256-b53676ccd9c2e11f
assumptions:
  inputs:
  - input float32[1024x24]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
  regions: modules
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  '{0-2}':
    :module_call: {action: checkpoint, size_bytes: 1179648, recompute_flops: 9830400, reason: checkpointed whole}  # 1.18 MB
  '3':
    :module_call: {action: keep, size_bytes: 1179648, recompute_flops: 9830400, reason: fits the budget}  # 1.18 MB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    '{0-3}': {.: Sequential, '0': Linear 96x24 96, '1': GELU, '2': Dropout, '3': Linear 24x96 24}
    .: {.: Sequential}
  unneeded: {}
  sections:
    module_checkpoint: {drawing: ['0', '1', '2']}
  graph_size: [16, 5111808, 393216, 0]
  transient_bytes: [294912, 491524]
end: of plan
