format: 1
name: h100
device: cuda
memory_bytes: 85000000000
headroom_bytes: 4000000000
flops: {float32: 6.7e+13, bfloat16: 9.89e+14, float16: 9.89e+14}
memory_bandwidth: 3.35e+12
offload_bandwidth: 5.0e+10
fetch_bandwidth: 5.0e+10
launch_seconds: 5.0e-6
