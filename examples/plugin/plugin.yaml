# A small hybrid whose mixer, optimizer and further loss term come from my_parts.py. Run it from this folder:
#   shardsmith tune plugin.yaml --train
#   shardsmith plan plugin.yaml --trust-remote-code
model:
  layers: 4
  hidden: 64
  heads: 4
  layer_types: [decay, attention]  # the pattern repeats
  parts:
    decay: {longest_memory: 16}
data:
  paths: ["${python_stdlib:}/a*.py"]
  tokenizer: bytes
  seq_len: 64
  mask_documents: true
train:
  global_batch: 8
  steps: 60
  loss_terms:
    magnitude: {weight: 0.01}
optimizer:
  name: lion
  lr: 1e-3
  warmup_steps: 5
tune:
  max_seconds: 300
  max_trials: 4
  trial_steps: 3
run:
  plugins: [my_parts.py]
  dir: runs/plugin
  save_every: 20
  eval_every: 20
  eval_batches: 2
