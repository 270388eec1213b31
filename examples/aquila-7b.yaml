# Aquila 7B, with the settings of FlagScale's example.
model: {family: llama, layers: 32, hidden: 4096, heads: 32, ffn_hidden: 11008, vocab: 100096}
data:
  synthetic: true  # random tokens. For real text: paths: [...], tokenizer: ...
  seq_len: 2048
  split: [1]
train: {global_batch: 1728, steps: 580000, precision: fp16}
optimizer: {lr: 2e-5, min_lr: 2e-6, warmup_steps: 1780}
layout: {tp: 1, pp: 1, cp: 1, micro_batch: 2, zero: 1}
cluster: {hardware: a100-80gb, nodes: 2, devices_per_node: 8}
run: {dir: runs/aquila-7b}
