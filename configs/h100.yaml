# NVIDIA H100 SXM. Rates are the maker's dense peaks, and one direction of its PCIe link.
format: 1
name: h100
device: cuda
memory_bytes: 84825604096  # 79 GiB, about what CUDA reports
flops: {float32: 6.7e+13, bfloat16: 9.89e+14, float16: 9.89e+14}
memory_bandwidth: 3.35e+12
offload_bandwidth: 6.4e+10
fetch_bandwidth: 6.4e+10
workspace_bytes: 67108864  # cuBLAS, for the forward's thread and for the backward's
# The rest is assumed, not measured.
efficiency: 0.7
launch_seconds: 5.0e-06
headroom_bytes: 4000000000
host_memory_bytes: 256000000000
