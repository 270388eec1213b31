# A small mixture of experts that learns Python from the standard library's source, byte by byte.
model:
  family: mixtral
  layers: 2
  hidden: 192
  heads: 4
  kv_heads: 2
  experts: 24
  top_k: 2
  ffn_hidden: 512
data:
  paths: ["${python_stdlib:}/*.py"]
  tokenizer: bytes
  seq_len: 64
train:
  global_batch: 12
  steps: 120
optimizer:
  lr: 3e-3
  warmup_steps: 10
# The usual first guess, which the tuner has to beat: plain data parallelism, with the optimizer's state sharded.
layout: {tp: 1, pp: 1, cp: 1, ep: 1, zero: 1}
tune:
  max_seconds: 600
  max_trials: 8
  trial_steps: 4
run:
  dir: runs/demo
  save_every: 60
  eval_every: 60
  eval_batches: 4
