format: 5
budget_bytes: 31865171  # 31.87 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 31492008  # 31.49 MB
  baseline_peak_bytes: 39831464  # 39.83 MB
  host_bytes: 0
  overhead: 0.08287
  solver_gap: 0.0
  peak_breakdown:
    activations: 14589952  # 14.59 MB
    optimizer state: 5196960  # 5.20 MB
    temporaries: 2864652  # 2.86 MB
    communication: 2603176  # 2.60 MB
    parameters: 2598440  # 2.60 MB
    gradients: 2598440  # 2.60 MB
    held output: 520196  # 520.2 kB
    inputs: 520192  # 520.2 kB
  checkpointing_peak_bytes: 23154080  # 23.15 MB
  checkpointing_overhead: 0.38237
  priced_for: sha256-5b33331c28130f8a
assumptions:
  inputs:
  - input float32[1024x127]
  optimizer: adamw
  grad_accumulation: true
  precision: float32 weights
  hardware: cpu
  device: cpu
  ddp:
  - buckets
  - gradients
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  '{0-4}':
    0:addmm: {action: keep, size_bytes: 2084864, recompute_flops: 132388864, reason: fits the budget}  # 2.08 MB
  '{0-3}':
    1:gelu: {action: checkpoint, size_bytes: 2084864, recompute_flops: 521216, grad_fn: GeluBackward0 1/1, reason: cheap for its size}  # 2.08 MB
    3:tanh: {action: keep, size_bytes: 520192, recompute_flops: 130048, reason: fits the budget}  # 520.2 kB
  '4':
    1:gelu: {action: keep, size_bytes: 2084864, recompute_flops: 521216, reason: fits the budget}  # 2.08 MB
    3:tanh: {action: keep, size_bytes: 520192, recompute_flops: 130048, only: [keep], reason: 'not recomputed, since the output, the loss or a Python object holds it anyway'}  # 520.2 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    '{0-4}': {.: Sequential, '0': Linear 509x127 509, '1': GELU, '2': Linear 127x509 127, '3': Tanh}
    .: {.: Sequential}
  unneeded:
    '{0-4}': ['2:addmm']
  drop_on_return:
    '{0-4}': [.]
  drop_together: [['1', '2']]
  graph_size: [20, 26050560, 2084864, 0]
  transient_bytes: [0, 2864140]
end: of plan
