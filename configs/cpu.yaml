format: 1
name: cpu
device: cpu
headroom_bytes: 1000000000
flops: {float32: 6.0e+10}
op_flops: {bernoulli: 1.2e+8, tanh: 3.0e+8, attention: 3.0e+10}
memory_bandwidth: 2.0e+10
offload_bandwidth: 1.5e+9
fetch_bandwidth: 5.0e+9
launch_seconds: 1.0e-5
