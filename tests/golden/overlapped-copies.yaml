format: 5
budget_bytes: 2809963077  # 2.81 GB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 2770672755  # 2.77 GB
  baseline_peak_bytes: 4683271795  # 4.68 GB
  host_bytes: 1912602624  # 1.91 GB
  overhead: 3.35359
  solver_gap: 0.0
  peak_breakdown:
    activations: 2013269504  # 2.01 GB
    temporaries: 555832947  # 555.8 MB
    held output: 100663808  # 100.7 MB
    inputs: 100663296  # 100.7 MB
    optimizer state: 155648  # 155.6 kB
    parameters: 77824  # 77.82 kB
    gradients: 9728  # 9.73 kB
  checkpointing_peak_bytes: 2137591407  # 2.14 GB
  checkpointing_overhead: 0.38537
  priced_for: sha256-db269b30368885dc
assumptions:
  inputs:
  - input float32[1048576x24]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: rtx4090
  device: cuda
  host_budget_bytes: 16000000000
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  '{0-2}':
    0:addmm: {action: offload, size_bytes: 402653184, recompute_flops: 4831838208, reason: copying is its cheapest way off the device}  # 402.7 MB
  '{0,2}':
    3:addmm: {action: offload, size_bytes: 100663296, recompute_flops: 4831838208, reason: copying is its cheapest way off the device}  # 100.7 MB
  '0':
    2:dropout: {action: offload, size_bytes: 402653184, recompute_flops: 100663296, reason: copying is its cheapest way off the device}  # 402.7 MB
    2:dropout.1: {action: offload, size_bytes: 100663296, recompute_flops: 100663296, reason: copying is its cheapest way off the device}  # 100.7 MB
  '{1-3}':
    2:dropout: {action: keep, size_bytes: 402653184, recompute_flops: 100663296, reason: fits the budget}  # 402.7 MB
    2:dropout.1: {action: keep, size_bytes: 100663296, recompute_flops: 100663296, reason: fits the budget}  # 100.7 MB
  '1':
    3:addmm: {action: keep, size_bytes: 100663296, recompute_flops: 4831838208, reason: fits the budget}  # 100.7 MB
  '3':
    0:addmm: {action: keep, size_bytes: 402653184, recompute_flops: 4831838208, reason: fits the budget}  # 402.7 MB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    '{0-3}': {.: Sequential, '0': Linear 96x24 96, '1': GELU, '2': Dropout, '3': Linear 24x96 24}
    .: {.: Sequential}
  unneeded:
    '{0-3}': ['1:gelu']
    '3': ['3:addmm']
  sections:
    offload: {window_bytes: 402653184, fetch_order: ['2.3:addmm', '2.0:addmm', '1.0:addmm', '0.3:addmm', '0.2:dropout', '0.2:dropout.1', '0.0:addmm']}
  graph_size: [16, 5234491392, 402653184, 0]
  transient_bytes: [301989888, 532414980]
end: of plan
