# GPT-2 8.3B on 16 AMD GPUs, after ROCm's example.
model: {family: gpt2, layers: 72, hidden: 3072, heads: 24, vocab: 51200, dropout: 0.1}
data:
  synthetic: true  # random tokens. For real text: paths: [...], tokenizer: ...
  seq_len: 1024
  split: [949, 50, 1]
train: {global_batch: 16, steps: 320000, precision: fp16}
optimizer: {lr: 1.5e-4, warmup_steps: 3200, betas: [0.9, 0.999], weight_decay: 0.01}
layout: {dp: 2, tp: 8, micro_batch: 8, zero: 2, recompute: full}
cluster: {hardware: mi250x-64gb, nodes: 2, devices_per_node: 8}
run: {dir: runs/gpt2-8.3b-amd}
