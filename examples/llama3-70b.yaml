# Llama 3 70B on 1,024 H100s, for 15 trillion tokens.
model: {family: llama, layers: 80, hidden: 8192, heads: 64, kv_heads: 8, ffn_hidden: 28672, vocab: 128256, rotary_base: 5e5}
data:
  synthetic: true  # random tokens. For real text: paths: [...], tokenizer: ...
  seq_len: 8192
train: {global_batch: 2048, steps: 900000}
optimizer: {lr: 1.5e-4, min_lr: 1.5e-5, warmup_steps: 2000}
cluster: {hardware: h100-80gb, nodes: 128, devices_per_node: 8}
run: {dir: runs/llama3-70b}
