model: {layers: 1, hidden: 4, heads: 1, ffn_hidden: 4}
data: {seq_len: 8, split: [9, 1], cache_dir: cache}
train: {global_batch: 4, precision: fp32}
optimizer: {lr: 0.01, schedule: constant}
cluster: {device: cpu, devices_per_node: 1}
layout: {micro_batch: 4}
run: {eval_every: 2, eval_batches: 2, tensorboard: false}
