# The stable phase of a small recipe, on Python's standard library as bytes. See docs/recipe.md.
model: {family: llama, layers: 2, hidden: 128, heads: 4, kv_heads: 2}
data:
  paths: ["${python_stdlib:}/[a-m]*.py", "${python_stdlib:}/pydoc_data/topics.py"]
  names: [code, prose]
  weights: [4, 1]
  validation_paths: {email: "${python_stdlib:}/email/*.py"}
  seq_len: 64
  stages:
    - {step: 21, global_batch: 24}
train: {global_batch: 12, steps: 200}
optimizer: {lr: 3e-3, schedule: constant, warmup_steps: 20}
run: {dir: runs/recipe/stable, save_every: 50, eval_every: 50, eval_batches: 8}
