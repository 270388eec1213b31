# Goes after stable.yaml: from its last checkpoint, decay to zero on mostly code.
data: {weights: [9, 1]}
optimizer: {anneal_steps: 50}
run: {dir: runs/recipe/code, init_from: runs/recipe/stable}
