# Mixtral 8x7B on 64 H100s, for 100 billion tokens.
model: {family: mixtral, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn_hidden: 14336, vocab: 32000}
data:
  synthetic: true  # random tokens. For real text: paths: [...], tokenizer: ...
  seq_len: 4096
train: {global_batch: 1024, steps: 24000}
optimizer: {lr: 3e-4, min_lr: 3e-5, warmup_steps: 2000}
cluster: {hardware: h100-80gb, nodes: 8, devices_per_node: 8}
run: {dir: runs/mixtral-8x7b}
