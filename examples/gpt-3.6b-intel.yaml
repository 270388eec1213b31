# GPT 3.6B on the 12 stacks of six Intel Max 1550 cards, with the settings of Intel's example.
model: {family: gpt2, layers: 30, hidden: 3072, heads: 32, vocab: 50304, dropout: 0.1}
data:
  synthetic: true  # random tokens. For real text: paths: [...], tokenizer: ...
  seq_len: 2048
  split: [100, 0, 0]
train: {global_batch: 96, steps: 320000, precision: bf16}
optimizer: {lr: 1.5e-4, warmup_steps: 3200, betas: [0.9, 0.999], weight_decay: 0.01}
layout: {tp: 1, pp: 1, cp: 1, micro_batch: 8, zero: 2, recompute: full}
cluster: {hardware: max1550-64gb, devices_per_node: 12}
run: {dir: runs/gpt-3.6b-intel}
