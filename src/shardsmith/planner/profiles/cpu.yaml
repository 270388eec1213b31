# One core of a server, until `shardsmith calibrate` has measured the real ones.
device: cpu
memory_gib: 16
runtime_gib: 0.4
fragmentation: 0.25
tflops: {bf16: 0.07, fp16: 0.07, fp32: 0.07}
memory_gb_per_second: 10
link_gb_per_second: 0.8
network_gbps: 10
matmul_efficiency: 1
idle_outputs: 0
operand_passes: 0.5
attention_efficiency: 0.7
attention_ramp: 64
memory_efficiency: 1
link_efficiency: 1
link_latency_us: 250
network_latency_us: 300
widens_16_bit: true
layer_host_ms: 3
sharding_host_ms: 3
collective_host_ms: 0.1
basis: rough
