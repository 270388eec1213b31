"""transformers' `Trainer`, and what is built on it, such as TRL's `SFTTrainer`.

The user's script is not changed. It is started through `shardsmith_probe/`, which runs in the user's Python and sets
the `TrainingArguments` from inside. *Arguments*, in this package, are those `TrainingArguments`.

A launch line says little that can be relied on, since a script may build its arguments in code. So before the first
trial comes a *survey*: the job is started once, and ended where it calls `Trainer.train`. `job.py` holds what is known
of a job, `reading.py` fills that from the line, and `survey.py` fills it from the survey.
"""
