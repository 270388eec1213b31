# GPT-2 124M with its whole vocabulary, on 2 processes of one thread each.
model: {family: gpt2, layers: 12, hidden: 768, heads: 12, vocab: 50257}
data: {synthetic: true, seq_len: 1024}
train: {global_batch: 2, precision: bf16}
cluster: {device: cpu, devices_per_node: 2}
