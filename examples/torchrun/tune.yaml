# From the folder that holds examples/: shardsmith tune examples/torchrun/tune.yaml
backend:
  kind: command
  entrypoint: torchrun
  workdir: examples/torchrun
  args: >-
    --nproc-per-node {devices} --master-addr 127.0.0.1 --master-port {port}
    train.py --batch-size {micro_batch} --accumulate {accumulation} --steps {steps}
  step_pattern: 'took ([\d.]+) s'
train: {global_batch: 128, steps: 20}
layout: {micro_batch: 1}
cluster: {device: cpu, devices_per_node: 2}
run: {dir: runs/torchrun}
