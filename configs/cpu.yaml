# One core of an AMD EPYC (Zen 3), from `python -m planner calibrate`. Plans depend on the ratios
# between these rates more than on their size. Half-precision rates vary too much between CPUs to
# give a default: calibrate your own machine if you train in them.
format: 1
name: cpu
device: cpu
headroom_bytes: 1000000000
flops: {float32: 7.2e+10, float64: 3.1e+10}
memory_bandwidth: 1.5e+10  # with its inputs out of the cache, as they are in a replay
offload_bandwidth: 3.4e+09
fetch_bandwidth: 1.1e+10
launch_seconds: 3.5e-06
op_flops:
  attention: 4.8e+10
  attention_backward: 5.1e+10
  batch_norm: 4.1e+08
  batch_norm_backward: 1.4e+09
  bernoulli: 1.3e+08
  cat: 1.7e+09
  clone: 1.5e+09
  convolution: 6.9e+10
  convolution_backward: 5.2e+10
  cos: 5.5e+08
  div: 3.1e+09
  exp: 8.6e+08
  gelu: 9.6e+08
  gelu_backward: 6.0e+08
  group_norm: 2.3e+09
  group_norm_backward: 1.4e+09
  layer_norm: 1.3e+09
  layer_norm_backward: 2.5e+09
  log_softmax: 7.3e+08
  log_softmax_backward_data: 9.4e+08
  max_pool2d_with_indices: 1.5e+08
  max_pool2d_with_indices_backward: 7.0e+08
  mean: 5.2e+09
  neg: 2.4e+09
  pack_mask: 2.8e+09
  pow: 2.7e+09
  relu: 2.5e+09
  safe_softmax: 2.6e+08
  sigmoid: 9.1e+08
  sigmoid_backward: 2.5e+09
  silu: 8.8e+08
  silu_backward: 7.8e+08
  sin: 5.9e+08
  softmax: 8.4e+08
  softmax_backward_data: 2.4e+09
  sum: 6.1e+09
  tanh: 2.8e+08
  tanh_backward: 2.4e+09
  threshold_backward: 2.5e+09
  unpack_mask: 3.5e+09
  upsample_nearest2d: 2.9e+08
  upsample_nearest2d_backward: 7.9e+08
