format: 5
budget_bytes: 17905977  # 17.91 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 17334112  # 17.33 MB
  baseline_peak_bytes: 29843296  # 29.84 MB
  host_bytes: 0
  overhead: 0.15257
  solver_gap: 0.0
  peak_breakdown:
    activations: 10420224  # 10.42 MB
    temporaries: 2605572  # 2.61 MB
    optimizer state: 1308240  # 1.31 MB
    parameters: 1177344  # 1.18 MB
    communication: 523264  # 523.3 kB
    held output: 520196  # 520.2 kB
    inputs: 520192  # 520.2 kB
    gradients: 259080  # 259.1 kB
  checkpointing_peak_bytes: 13298272  # 13.30 MB
  checkpointing_overhead: 0.38237
  priced_for: sha256-c71649d2cc1af88b
assumptions:
  inputs:
  - input float32[1024x127]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
  fsdp: 4
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  '{0-3}':
    1:gelu: {action: checkpoint, size_bytes: 2084864, recompute_flops: 521216, reason: cheap for its size}  # 2.08 MB
    3:tanh: {action: keep, size_bytes: 520192, recompute_flops: 130048, only: [keep, offload], reason: 'not recomputed, since it is used outside its FSDP unit, whose parameters are then not gathered'}  # 520.2 kB
  '{0-1}':
    0:addmm: {action: checkpoint, size_bytes: 2084864, recompute_flops: 132388864, reason: cheap for its size}  # 2.08 MB
  '{2-4}':
    0:addmm: {action: keep, size_bytes: 2084864, recompute_flops: 132388864, reason: fits the budget}  # 2.08 MB
  '4':
    1:gelu: {action: keep, size_bytes: 2084864, recompute_flops: 521216, reason: fits the budget}  # 2.08 MB
    3:tanh: {action: keep, size_bytes: 520192, recompute_flops: 130048, only: [keep], reason: 'not recomputed, since the output, the loss or a Python object holds it anyway'}  # 520.2 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    '{0-4}': {.: Sequential, '0': Linear 509x127 509, '1': GELU, '2': Linear 127x509 127, '3': Tanh}
    .: {.: Sequential}
  units:
    '{0-4}': {.: '4 ranks, reshards'}
    .: {.: '4 ranks, stays gathered'}
  unneeded:
    '{0-4}': ['2:addmm']
  graph_size: [24, 28131328, 2084864, 0]
  transient_bytes: [0, 3128324]
end: of plan
