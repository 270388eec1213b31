# Llama 3 8B on one node of H100s, for 100 billion tokens.
model: {family: llama, layers: 32, hidden: 4096, heads: 32, kv_heads: 8, ffn_hidden: 14336, vocab: 128256, rotary_base: 5e5}
data:
  synthetic: true  # random tokens. For real text: paths: [...], tokenizer: ...
  seq_len: 8192
train: {global_batch: 512, steps: 24000}
optimizer: {lr: 3e-4, min_lr: 3e-5, warmup_steps: 2000}
cluster: {hardware: h100-80gb, devices_per_node: 8}
run: {dir: runs/llama3-8b}
