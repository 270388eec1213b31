based_on: h100-80gb
reported_as: 'GH200 144G'
memory_gib: 142.5
memory_gb_per_second: 4900
devices_per_node: 2
link_gb_per_second: 450
host_memory_gib: 110
host_link_gb_per_second: 350
host_memory_gb_per_second: 350
network_gbps: 400
sources:
  - "NVIDIA GH200 datasheet, with HBM3e. Efficiencies are the H100's, whose chip it has"
  - "nvidia-smi gives 143.4 GiB, of which the driver is assumed to keep 0.9"
  - "Two to a node, as in the GH200 NVL2, with 200 Gbit/s each, is assumed"
