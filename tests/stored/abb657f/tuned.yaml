data: {paths: [docs.jsonl]}
train: {z_loss: 0.1}
tune: {max_trials: 1, trial_steps: 2}
run: {dir: runs/tuned}
