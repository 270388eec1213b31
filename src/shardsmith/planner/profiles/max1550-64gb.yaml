reported_as: 'Max 1550'
device: xpu
memory_gib: 63.9
tflops: {bf16: 419, fp16: 419, fp32: 26}
memory_gb_per_second: 1638
devices_per_node: 12
link_gb_per_second: 100
network_gbps: 1600
matmul_efficiency: 0.55
attention_efficiency: 0.2
sources:
  - "Intel Data Center GPU Max 1550 specifications, halved: a device is one of its two stacks"
  - "Links and the network are those of an Aurora node. Efficiencies and the rate of a collective are assumed"
