# A FlagScale config for a model of Aquila's shape, small enough to tune and train on two CPU cores:
#   python run.py --config-path ./examples/aquila/conf --config-name config action=auto_tune
defaults:
  - train: small
  - _self_

experiment:
  exp_name: aquila-small
  exp_dir: runs/${experiment.exp_name}
  task:
    type: train
    backend: shardsmith  # `megatron` would drive the script that `entrypoint` names
  runner:
    nnodes: 1
    nproc_per_node: 2
  auto_tuner:
    space:
      tensor_model_parallel_size: [1, 2]
      pipeline_model_parallel_size: auto
      num_layers_per_virtual_pipeline_stage: [0]
      context_parallel_size: [1]
      micro_batch_size: auto
      use_recompute: auto
    control:
      max_time_per_task: 60
      max_time: 60
      train_iters: 5
      run_best: true

action: run
