# A small Llama that learns Python from the standard library's source, byte by byte.
model: {family: llama, layers: 4, hidden: 128, heads: 4, kv_heads: 2}
data: {paths: ["${python_stdlib:}/*.py"], tokenizer: bytes, seq_len: 128}
train: {global_batch: 24, steps: 120}
optimizer: {lr: 3e-3, warmup_steps: 10}
tune: {trial_steps: 4}
run: {eval_batches: 4}
