# Llama 2 7B on one device of 80 GB, with the optimizer on the host.
model: {family: llama, layers: 32, hidden: 4096, ffn_hidden: 11008, heads: 32, vocab: 32000}
data: {synthetic: true, seq_len: 4096}
train: {global_batch: 16, precision: bf16}
layout: {micro_batch: 2, zero: 3, recompute: full, offload: optimizer}
cluster: {device: auto, devices_per_node: 1}
