# GPT-2 345M on one GPU, with the settings of Megatron's example.
model: {family: gpt2, layers: 24, hidden: 1024, heads: 16, vocab: 50304, dropout: 0.1}
data:
  synthetic: true  # random tokens. For real text: paths: [...], tokenizer: ...
  seq_len: 1024
  split: [949, 50, 1]
train: {global_batch: 8, steps: 500000, precision: fp16}
optimizer: {lr: 1.5e-4, min_lr: 1e-5, warmup_steps: 3200, decay_steps: 320000, betas: [0.9, 0.999], weight_decay: 0.01}
layout: {micro_batch: 4}
cluster: {hardware: a100-40gb, devices_per_node: 1}
run: {dir: runs/gpt2-345m}
