# GPT-2 124M on one node of A100s, for 10 billion tokens.
model: {family: gpt2, layers: 12, hidden: 768, heads: 12, vocab: 50257}
data:
  synthetic: true  # random tokens. For real text: paths: [...]
  tokenizer: openai-community/gpt2
  seq_len: 1024
train: {global_batch: 512, steps: 19000}
optimizer: {lr: 6e-4, min_lr: 6e-5, warmup_steps: 700}
cluster: {hardware: a100-40gb, devices_per_node: 8}
run: {dir: runs/gpt2-124m}
