# Goes after stable.yaml: from its last checkpoint, decay to zero on mostly prose.
data: {weights: [1, 4]}
optimizer: {anneal_steps: 50}
run: {dir: runs/recipe/prose, init_from: runs/recipe/stable}
