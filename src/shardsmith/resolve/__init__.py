"""Turns what the user gave into a job with nothing left open: its model, data, devices and starting checkpoint.

`resolving.resolve` settles the model and the data (`data`), and the devices (`devices`). That is enough for a plan or a
search. For a run, `training.training_job` also opens the checkpoint to start from (`saved`, `parents`), checks the
config against it and continues its data order (`resuming`), and looks ahead through the stages (`staging`). Before
that, `branching.as_branch` turns the config of a run with `run.init_from` into one that goes on from its parent.
"""
