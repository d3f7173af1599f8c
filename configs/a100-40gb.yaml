# NVIDIA A100 40 GB. Rates are the maker's dense peaks, and one direction of its PCIe link.
format: 1
name: a100-40gb
device: cuda
memory_bytes: 41875931136  # 39 GiB, about what CUDA reports
flops: {float32: 1.95e+13, bfloat16: 3.12e+14, float16: 3.12e+14}
memory_bandwidth: 1.555e+12
offload_bandwidth: 3.2e+10
fetch_bandwidth: 3.2e+10
workspace_bytes: 17825792  # cuBLAS, for the forward's thread and for the backward's
# The rest is assumed, not measured.
efficiency: 0.7
launch_seconds: 5.0e-06
headroom_bytes: 2500000000
host_memory_bytes: 128000000000
