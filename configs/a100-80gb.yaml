# NVIDIA A100 80 GB SXM. Rates are the maker's dense peaks, and one direction of its PCIe link.
format: 1
name: a100-80gb
device: cuda
memory_bytes: 84825604096  # 79 GiB, about what CUDA reports
flops: {float32: 1.95e+13, bfloat16: 3.12e+14, float16: 3.12e+14}
memory_bandwidth: 2.039e+12
offload_bandwidth: 3.2e+10
fetch_bandwidth: 3.2e+10
workspace_bytes: 17825792  # cuBLAS, for the forward's thread and for the backward's
# The rest is assumed, not measured.
efficiency: 0.7
launch_seconds: 5.0e-06
headroom_bytes: 4000000000
host_memory_bytes: 128000000000
