format: 1
name: sample
device: cpu
memory_bytes: 16000000000
headroom_bytes: 1000000000
flops: {float32: 1.0e+11, bfloat16: 2e11}
op_flops: {tanh: 3.0e+8}
memory_bandwidth: 2.0e+10
offload_bandwidth: 1.0e+9
fetch_bandwidth: 2.0e+9
launch_seconds: 1.0e-5
record_seconds: 2.5e-5
region_seconds: 2.5e-4
