format: 5
budget_bytes: 21532184  # 21.53 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 21518704  # 21.52 MB
  baseline_peak_bytes: 22198128  # 22.20 MB
  host_bytes: 98304  # 98.30 kB
  overhead: 4.44119
  solver_gap: 0.0
  peak_breakdown:
    temporaries: 20554608  # 20.55 MB
    activations: 476672  # 476.7 kB
    optimizer state: 270336  # 270.3 kB
    parameters: 135168  # 135.2 kB
    inputs: 49152  # 49.15 kB
    gradients: 32256  # 32.26 kB
    held output: 512
  checkpointing_peak_bytes: 21325680  # 21.33 MB
  checkpointing_overhead: 1.07191
  priced_for: sha256-a43c25285281a6d4
assumptions:
  inputs:
  - input float32[8x48x32]
  optimizer: adamw
  grad_accumulation: false
  precision: float32 weights
  autocast: bfloat16
  hardware: l4
  device: cuda
  host_budget_bytes: 16000000000
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  .:
    :output: {action: offload, size_bytes: 49152, recompute_flops: 0, only: [keep, offload], reason: copying is its cheapest way off the device}  # 49.15 kB
  layers.{0-2}:
    self_attn:attention.1: {action: keep, size_bytes: 6144, recompute_flops: 2359296, reason: fits the budget}  # 6.14 kB
    self_attn:attention.2: {action: keep, size_bytes: 512, recompute_flops: 2359296, reason: fits the budget}  # 512 B
    self_attn:attention.3: {action: keep, size_bytes: 512, recompute_flops: 2359296, reason: fits the budget}  # 512 B
    self_attn:to_copy#5: {action: keep, size_bytes: 2048, recompute_flops: 1024, reason: fits the budget}  # 2.05 kB
    dropout1:dropout.1: {action: keep, size_bytes: 12288, recompute_flops: 12288, reason: fits the budget}  # 12.29 kB
    norm1:layer_norm.1: {action: keep, size_bytes: 1536, recompute_flops: 12288, reason: fits the budget}  # 1.54 kB
    norm1:layer_norm.2: {action: keep, size_bytes: 1536, recompute_flops: 12288, reason: fits the budget}  # 1.54 kB
    linear1:to_copy#2: {action: keep, size_bytes: 6144, recompute_flops: 3072, reason: fits the budget}  # 6.14 kB
    linear2:to_copy#2: {action: keep, size_bytes: 6144, recompute_flops: 3072, reason: fits the budget}  # 6.14 kB
    dropout2:dropout.1: {action: keep, size_bytes: 12288, recompute_flops: 12288, reason: fits the budget}  # 12.29 kB
    :add#2: {action: keep, size_bytes: 49152, recompute_flops: 12288, reason: fits the budget}  # 49.15 kB
    norm2:layer_norm.1: {action: keep, size_bytes: 1536, recompute_flops: 12288, reason: fits the budget}  # 1.54 kB
    norm2:layer_norm.2: {action: keep, size_bytes: 1536, recompute_flops: 12288, reason: fits the budget}  # 1.54 kB
  layers.{0-1}:
    self_attn:to_copy: {action: keep, size_bytes: 512, recompute_flops: 96, reason: recomputing starts from it}  # 512 B
    self_attn:mm: {action: checkpoint, size_bytes: 73728, recompute_flops: 2359296, reason: on the way to a rebuilt tensor}  # 73.73 kB
    self_attn:add: {action: checkpoint, size_bytes: 73728, recompute_flops: 36864, reason: on the way to a rebuilt tensor}  # 73.73 kB
    self_attn:clone#2: {action: checkpoint, size_bytes: 73728, recompute_flops: 36864, reason: cheap for its size}  # 73.73 kB
    norm1:layer_norm: {action: checkpoint, size_bytes: 49152, recompute_flops: 12288, reason: on the way to a rebuilt tensor}  # 49.15 kB
    linear1:to_copy: {action: keep, size_bytes: 512, recompute_flops: 96, reason: recomputing starts from it}  # 512 B
    linear1:to_copy#3: {action: checkpoint, size_bytes: 24576, recompute_flops: 12288, reason: cheap for its size}  # 24.58 kB
    linear1:addmm: {action: checkpoint, size_bytes: 73728, recompute_flops: 2359296, reason: on the way to a rebuilt tensor}  # 73.73 kB
    :relu: {action: checkpoint, size_bytes: 73728, recompute_flops: 36864, reason: cheap for its size}  # 73.73 kB
    dropout:dropout: {action: checkpoint, size_bytes: 73728, recompute_flops: 36864, reason: cheap for its size}  # 73.73 kB
    dropout:dropout.1: {action: checkpoint, size_bytes: 36864, recompute_flops: 36864, reason: cheap for its size}  # 36.86 kB
  layers.{0,2}:
    self_attn:clone: {action: keep, size_bytes: 24576, recompute_flops: 12288, reason: fits the budget}  # 24.58 kB
    self_attn:attention: {action: keep, size_bytes: 24576, recompute_flops: 2359296, reason: fits the budget}  # 24.58 kB
  layers.0:
    self_attn:to_copy#2: {action: keep, size_bytes: 6144, recompute_flops: 3072, reason: recomputing starts from it}  # 6.14 kB
    self_attn:to_copy#4: {action: keep, size_bytes: 512, recompute_flops: 32, reason: recomputing starts from it}  # 512 B
    self_attn:addmm: {action: checkpoint, size_bytes: 24576, recompute_flops: 786432, reason: on the way to a rebuilt tensor}  # 24.58 kB
    dropout1:dropout: {action: checkpoint, size_bytes: 24576, recompute_flops: 12288, reason: on the way to a rebuilt tensor}  # 24.58 kB
    :add: {action: checkpoint, size_bytes: 49152, recompute_flops: 12288, reason: cheap for its size}  # 49.15 kB
    norm2:layer_norm: {action: checkpoint, size_bytes: 49152, recompute_flops: 12288, reason: on the way to a rebuilt tensor}  # 49.15 kB
  layers.{1-2}:
    self_attn:to_copy#2: {action: keep, size_bytes: 6144, recompute_flops: 3072, reason: fits the budget}  # 6.14 kB
    :add: {action: keep, size_bytes: 49152, recompute_flops: 12288, reason: fits the budget}  # 49.15 kB
  layers.1:
    self_attn:to_copy#3: {action: checkpoint, size_bytes: 24576, recompute_flops: 12288, reason: on the way to a rebuilt tensor}  # 24.58 kB
    self_attn:clone: {action: checkpoint, size_bytes: 24576, recompute_flops: 12288, reason: cheap for its size}  # 24.58 kB
    self_attn:attention: {action: checkpoint, size_bytes: 24576, recompute_flops: 2359296, reason: cheap for its size}  # 24.58 kB
  layers.2:
    self_attn:clone#2: {action: keep, size_bytes: 73728, recompute_flops: 36864, reason: fits the budget}  # 73.73 kB
    linear1:to_copy#3: {action: keep, size_bytes: 24576, recompute_flops: 12288, reason: fits the budget}  # 24.58 kB
    :relu: {action: keep, size_bytes: 73728, recompute_flops: 36864, reason: fits the budget}  # 73.73 kB
    dropout:dropout: {action: keep, size_bytes: 73728, recompute_flops: 36864, reason: fits the budget}  # 73.73 kB
    dropout:dropout.1: {action: keep, size_bytes: 36864, recompute_flops: 36864, reason: fits the budget}  # 36.86 kB

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    .: {.: TransformerEncoder, layers: ModuleList}
    layers.{0-2}: {.: TransformerEncoderLayer, self_attn: MultiheadAttention 96x32 96, self_attn.out_proj: NonDynamicallyQuantizableLinear 32x32 32, linear1: Linear 96x32 96, dropout: Dropout, linear2: Linear 32x96 32, norm1: LayerNorm 32 32, norm2: LayerNorm 32 32, dropout1: Dropout, dropout2: Dropout}
  unneeded:
    layers.{0-2}: ['linear2:addmm', 'linear2:to_copy']
    layers.{0,2}: ['self_attn:to_copy#3']
    layers.{1-2}: ['self_attn:addmm', 'self_attn:to_copy#4']
    layers.2: ['linear1:addmm', 'linear1:to_copy', 'self_attn:add', 'self_attn:mm', 'self_attn:to_copy']
  drop_on_return:
    layers.{0-1}: [linear2]
    layers.2: [.]
  sections:
    offload: {window_bytes: 442368}
  graph_size: [47, 2334720, 73728, 0]
  transient_bytes: [0, 955392]
end: of plan
