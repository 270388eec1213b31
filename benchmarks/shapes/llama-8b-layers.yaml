# Eight of Llama 3 8B's layers on one device. The vocabulary is small, since FP8 leaves the output layer alone.
model: {family: llama, layers: 8, hidden: 4096, ffn_hidden: 14336, heads: 32, kv_heads: 8, vocab: 8192}
data: {synthetic: true, seq_len: 4096}
train: {global_batch: 8, precision: bf16}
layout: {micro_batch: 2}
cluster: {device: auto, devices_per_node: 1}
