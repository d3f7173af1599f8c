format: 5
budget_bytes: 2653548  # 2.65 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 2554584  # 2.55 MB
  baseline_peak_bytes: 5307096  # 5.31 MB
  host_bytes: 0
  overhead: 0.8185
  solver_gap: 0.0
  peak_breakdown:
    activations: 1572864  # 1.57 MB
    temporaries: 492036  # 492.0 kB
    optimizer state: 189200  # 189.2 kB
    held output: 98308  # 98.31 kB
    inputs: 98304  # 98.30 kB
    parameters: 94560  # 94.56 kB
    gradients: 9312  # 9.31 kB
  checkpointing_peak_bytes: 2031096  # 2.03 MB
  checkpointing_overhead: 0.67599
  priced_for: sha256-72891bf10f13e570
assumptions:
  inputs:
  - input float32[1024x24]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
notes:
- Traced on real tensors, because _local_scalar_dense depends on the data.
- The forward reads the values of tensors in module 0 and 4 more, so another batch may take another branch. Training stays exact, and you get a warning if that branch needs more memory.

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  '{0-4}':
    inner.2:addmm: {action: keep, size_bytes: 98304, recompute_flops: 4718592, reason: fits the budget}  # 98.30 kB
  '{0-3}':
    :add: {action: keep, size_bytes: 98304, recompute_flops: 24576, reason: fits the budget}  # 98.30 kB
  '0':
    inner.0:addmm: {action: checkpoint, size_bytes: 393216, recompute_flops: 4718592, reason: cheap for its size}  # 393.2 kB
    inner.1:gelu: {action: checkpoint, size_bytes: 393216, recompute_flops: 98304, reason: cheap for its size}  # 393.2 kB
  '{1-3}':
    inner.0:addmm: {action: checkpoint, size_bytes: 393216, recompute_flops: 4718592, grad_fn: AddmmBackward0 1/2, reason: cheap for its size}  # 393.2 kB
  '{1-2}':
    inner.1:gelu: {action: checkpoint, size_bytes: 393216, recompute_flops: 98304, grad_fn: GeluBackward0 1/1, reason: cheap for its size}  # 393.2 kB
  '{3-4}':
    inner.1:gelu: {action: keep, size_bytes: 393216, recompute_flops: 98304, reason: fits the budget}  # 393.2 kB
  '4':
    inner.0:addmm: {action: keep, size_bytes: 393216, recompute_flops: 4718592, reason: fits the budget}  # 393.2 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    '{0-4}': {.: Router, inner: Sequential, inner.0: Linear 96x24 96, inner.1: GELU, inner.2: Linear 24x96 24}
    .: {.: Sequential}
  unneeded:
    '{0-4}': [':abs', ':all', ':eq', ':mul', ':ne']
    '4': [':add']
  writers:
    '{0-4}': [.]
  drop_on_return:
    '{1-4}': [inner]
  graph_size: [20, 4915200, 393216, 0]
  transient_bytes: [73728, 491524]
end: of plan
