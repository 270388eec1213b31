# The accelerator benchmark: a Llama of 1.2B parameters at sequence 4096, on one device.
model: {family: llama, layers: 16, hidden: 2048, ffn_hidden: 8192, heads: 16, kv_heads: 8, vocab: 65536}
data: {synthetic: true, seq_len: 4096}
train: {global_batch: 8, precision: bf16}
layout: {micro_batch: 2}
cluster: {device: auto, devices_per_node: 1}
