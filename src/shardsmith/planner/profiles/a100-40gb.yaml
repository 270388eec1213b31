based_on: a100-80gb
reported_as: A100-SXM4-40GB
memory_gib: 39.4
memory_gb_per_second: 1555
basis: checked
