"""FlagScale's Hydra trees.

FlagScale starts Megatron from YAML files, which the Hydra library merges into one nested config, called the tree here.
Each leaf under `train.system`, `train.model` or `train.data` is a flag of Megatron's, named by the last part of its
path: `train.model.num_layers: 32` is `--num-layers 32`. So the `megatron` package reads and writes the leaves. This one
handles the tree around them, the `experiment` section, and FlagScale's own tuner.
"""
