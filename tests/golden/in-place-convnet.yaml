format: 5
budget_bytes: 3382200  # 3.38 MB

# Predictions for the plan as it was written. Any edit voids them; to price it
# again, run `python -m planner check model.py plan.yaml`.
predicted:
  peak_bytes: 3367432  # 3.37 MB
  baseline_peak_bytes: 5637000  # 5.64 MB
  host_bytes: 0
  overhead: 0.86779
  solver_gap: 0.0
  peak_breakdown:
    temporaries: 2363972  # 2.36 MB
    activations: 888064  # 888.1 kB
    inputs: 55296  # 55.30 kB
    parameters: 45888  # 45.89 kB
    gradients: 12608  # 12.61 kB
    buffers: 1088  # 1.09 kB
    held output: 516
  checkpointing_peak_bytes: 5194120  # 5.19 MB
  checkpointing_overhead: 0.1291
  priced_for: sha256-f0210aedaf7a2eb5
assumptions:
  inputs:
  - input float32[8x3x24x24]
  optimizer: sgd
  grad_accumulation: false
  precision: float32 weights
  hardware: cpu
  device: cpu
notes: []

# Each action is one of: keep, offload, checkpoint. A layer may be in several groups
# such as {0-7}. To change it alone, copy the group and split its numbers.
decisions:
  .:
    stem:convolution: {action: checkpoint, size_bytes: 294912, recompute_flops: 3981312, reason: cheap for its size}  # 294.9 kB
    :max_pool2d_with_indices: {action: checkpoint, size_bytes: 73728, recompute_flops: 73728, reason: cheap for its size}  # 73.73 kB
    :max_pool2d_with_indices.1: {action: checkpoint, size_bytes: 147456, recompute_flops: 73728, reason: cheap for its size}  # 147.5 kB
    :upsample_nearest2d: {action: keep, size_bytes: 294912, recompute_flops: 73728, reason: recomputing starts from it}  # 294.9 kB
    :cat: {action: checkpoint, size_bytes: 589824, recompute_flops: 147456, reason: cheap for its size}  # 589.8 kB
    merge:convolution: {action: keep, size_bytes: 294912, recompute_flops: 4718592, reason: fits the budget}  # 294.9 kB
  after.body.0:
    :convolution: {action: checkpoint, size_bytes: 294912, recompute_flops: 21233664, grad_fn: ConvolutionBackward0 1/2, reason: cheap for its size}  # 294.9 kB
  after.body.{1,4}:
    :batch_norm.1: {action: keep, size_bytes: 64, recompute_flops: 73728, reason: fits the budget}  # 64 B
    :batch_norm.2: {action: keep, size_bytes: 64, recompute_flops: 73728, reason: fits the budget}  # 64 B
  after.body.1:
    :batch_norm: {action: keep, size_bytes: 294912, recompute_flops: 147456, reason: fits the budget}  # 294.9 kB
  after.body.3:
    :convolution: {action: keep, size_bytes: 294912, recompute_flops: 2359296, reason: fits the budget}  # 294.9 kB
  after.body.4:
    :batch_norm: {action: keep, size_bytes: 294912, recompute_flops: 221184, reason: fits the budget}  # 294.9 kB
  before.body.0:
    :convolution: {action: checkpoint, size_bytes: 294912, recompute_flops: 21233664, reason: cheap for its size}  # 294.9 kB
  before.body.{1,4}:
    :batch_norm.1: {action: keep, size_bytes: 64, recompute_flops: 73728, reason: fits the budget}  # 64 B
    :batch_norm.2: {action: keep, size_bytes: 64, recompute_flops: 73728, reason: fits the budget}  # 64 B
  before.body.1:
    :batch_norm: {action: checkpoint, size_bytes: 294912, recompute_flops: 147456, reason: cheap for its size}  # 294.9 kB
  before.body.3:
    :convolution: {action: checkpoint, size_bytes: 294912, recompute_flops: 2359296, reason: cheap for its size}  # 294.9 kB
  before.body.4:
    :batch_norm: {action: keep, size_bytes: 294912, recompute_flops: 221184, reason: fits the budget}  # 294.9 kB
  middle.{0-1}:
    body.0:convolution: {action: checkpoint, size_bytes: 73728, recompute_flops: 5308416, reason: cheap for its size}  # 73.73 kB
    body.1:batch_norm: {action: checkpoint, size_bytes: 73728, recompute_flops: 36864, reason: cheap for its size}  # 73.73 kB
    body.1:batch_norm.1: {action: keep, size_bytes: 64, recompute_flops: 18432, reason: fits the budget}  # 64 B
    body.1:batch_norm.2: {action: keep, size_bytes: 64, recompute_flops: 18432, reason: fits the budget}  # 64 B
    body.3:convolution: {action: checkpoint, size_bytes: 73728, recompute_flops: 589824, reason: cheap for its size}  # 73.73 kB
    body.4:batch_norm: {action: checkpoint, size_bytes: 73728, recompute_flops: 55296, reason: cheap for its size}  # 73.73 kB
    body.4:batch_norm.1: {action: keep, size_bytes: 64, recompute_flops: 18432, reason: fits the budget}  # 64 B
    body.4:batch_norm.2: {action: keep, size_bytes: 64, recompute_flops: 18432, reason: fits the budget}  # 64 B

# How the plan finds its way in the model. Not for editing.
layout:
  modules:
    .: {.: Hourglass, stem: Conv2d 16x3x3x3 16, before: Residual, before.body: Sequential, after: Residual, after.body: Sequential, middle: Sequential, merge: Conv2d 16x32x1x1 16}
    after.body.0: {.: Conv2d 16x16x3x3}
    after.body.{1,4}: {.: BatchNorm2d 16 16}
    after.body.2: {.: ReLU}
    after.body.3: {.: Conv2d 16x16x1x1}
    before.body.0: {.: Conv2d 16x16x3x3}
    before.body.{1,4}: {.: BatchNorm2d 16 16}
    before.body.2: {.: ReLU}
    before.body.3: {.: Conv2d 16x16x1x1}
    middle.{0-1}: {.: Residual, body: Sequential, body.0: Conv2d 16x16x3x3, body.1: BatchNorm2d 16 16, body.2: ReLU, body.3: Conv2d 16x16x1x1, body.4: BatchNorm2d 16 16}
  unneeded:
    .: [':mean']
    after.body.{1,4}: [':empty']
    before.body.{1,4}: [':empty']
    middle.{0-1}: ['body.1:empty', 'body.4:empty']
  writers:
    .: [after, before]
    after.body.2: [.]
    before.body.2: [.]
    middle.{0-1}: [., body.2]
  drop_on_return:
    .: [after]
    before.body.4: [.]
  graph_size: [34, 6709760, 589824, 589824]
  transient_bytes: [295296, 1478468]
end: of plan
