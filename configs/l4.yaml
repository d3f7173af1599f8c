# NVIDIA L4. Rates are the maker's dense peaks, and one direction of its PCIe link.
format: 1
name: l4
device: cuda
memory_bytes: 23622320128  # 22 GiB, about what CUDA reports
flops: {float32: 3.03e+13, bfloat16: 1.21e+14, float16: 1.21e+14}
memory_bandwidth: 3.0e+11
offload_bandwidth: 3.2e+10
fetch_bandwidth: 3.2e+10
workspace_bytes: 17825792  # cuBLAS, for the forward's thread and for the backward's
# The rest is assumed, not measured.
efficiency: 0.7
launch_seconds: 5.0e-06
headroom_bytes: 1500000000
host_memory_bytes: 32000000000
