# Goes after stable.yaml: the prose branch goes on at four times the context, and a quarter of the batch.
model: {rotary_base: 100000}
data: {weights: [1, 4], seq_len: 256}
train: {global_batch: 6, steps: 280}
optimizer: {lr: 3e-4}
run: {dir: runs/recipe/long, init_from: runs/recipe/prose}
