# NVIDIA T4. Rates are the maker's dense peaks, and one direction of its PCIe link.
format: 1
name: t4
device: cuda
memory_bytes: 15569256448  # 14.5 GiB, about what CUDA reports
flops: {float32: 8.1e+12, float16: 6.5e+13}
memory_bandwidth: 3.2e+11
offload_bandwidth: 1.6e+10
fetch_bandwidth: 1.6e+10
workspace_bytes: 17825792  # cuBLAS, for the forward's thread and for the backward's
# The rest is assumed, not measured.
efficiency: 0.7
launch_seconds: 5.0e-06
headroom_bytes: 1000000000
host_memory_bytes: 16000000000
