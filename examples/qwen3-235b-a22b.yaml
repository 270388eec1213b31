# Qwen3-235B-A22B, with 128 experts, on 4,096 H100s.
model: {family: qwen3_moe, layers: 94, hidden: 4096, heads: 64, kv_heads: 4, head_dim: 128, ffn_hidden: 1536, vocab: 151936}
data:
  synthetic: true  # random tokens. For real text: paths: [...], tokenizer: ...
  seq_len: 4096
train: {global_batch: 16384, steps: 100000}
optimizer: {lr: 3e-4, min_lr: 3e-5, warmup_steps: 2000}
cluster: {hardware: h100-80gb, nodes: 512, devices_per_node: 8}
run: {dir: runs/qwen3-235b-a22b}
