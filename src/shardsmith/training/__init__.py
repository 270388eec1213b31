"""What a rank does with a resolved config.

A launcher calls `worker.train` with a `Job`, and that runs `loop.py`. The loop takes each step through `steps.py`,
which feeds batches to the `RankTrainer` of `trainer.py`. `progress.py` loads, saves and rolls back.

A step uses up one global batch. An update is a step that changed the weights, which a skipped step does not. A start is
one launch of a run's ranks, so a run that was resumed has had several. A recipe is a digest of the settings and the
data that a run learns from (`Job.recipe`). The leading rank is the one that writes the run's files.
"""
