format: 5
budget_bytes: 12120446  # 12.12 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 11757944  # 11.76 MB
  baseline_peak_bytes: 34629848  # 34.63 MB
  host_bytes: 24543232  # 24.54 MB
  overhead: 0.12251
  solver_gap: 0.0
  peak_breakdown:
    activations: 5730304  # 5.73 MB
    temporaries: 4170244  # 4.17 MB
    gradients: 778768  # 778.8 kB
    held output: 520196  # 520.2 kB
    inputs: 520192  # 520.2 kB
    optimizer state: 25520  # 25.52 kB
    parameters: 12720  # 12.72 kB
  checkpointing_peak_bytes: 18211544  # 18.21 MB
  checkpointing_overhead: 0.38237
  priced_for: sha256-f6b193493b0dde9b
assumptions:
  inputs:
  - input float32[1024x127]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
  offload_states: true
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  '{0-4}':
    :weights: {action: offload, size_bytes: 517144, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 517.1 kB
    :gradients: {action: keep, size_bytes: 517144, recompute_flops: 0, only: [keep, offload], reason: fits the budget}  # 517.1 kB
    :optimizer_state: {action: offload, size_bytes: 1034288, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 1.03 MB
  '{0-3}':
    0:addmm: {action: offload, size_bytes: 2084864, recompute_flops: 132388864, reason: copying is its cheapest way off the device}  # 2.08 MB
    1:gelu: {action: offload, size_bytes: 2084864, recompute_flops: 521216, reason: copying is its cheapest way off the device}  # 2.08 MB
    3:tanh: {action: keep, size_bytes: 520192, recompute_flops: 130048, reason: fits the budget}  # 520.2 kB
  '4':
    0:addmm: {action: keep, size_bytes: 2084864, recompute_flops: 132388864, reason: fits the budget}  # 2.08 MB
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
    '4': [.]
  sections:
    states: {steps_in_buckets: true}
    offload: {window_bytes: 2084864, drain_at: '3.3', fetch_order: ['3.1:gelu', '3.0:addmm', '2.1:gelu', '2.0:addmm', '1.1:gelu', '1.0:addmm', '0.1:gelu', '0.0:addmm']}
  graph_size: [20, 26050560, 2084864, 0]
  transient_bytes: [0, 3649540]
end: of plan
