"""torchtitan: 0.2, whose configs are TOML, and 0.3 and 0.4, whose configs are Python functions.

A job is what torchtitan is told: the settings of its file or function, and the flags over them (`TitanJob`, in
`job.py`). `job.is_function` is how the package tells the later releases from 0.2. Keys go by 0.2's names throughout,
and `TitanJob` translates those that have been renamed.

0.4 calls its function a recipe (`job.is_recipe`), and has no flags for settings. Changes to such a job are still held
as flags, until `recipe.py` turns them into a recipe that calls the user's.

torchtitan's configs do not describe a model. They name one, such as `llama3` `8B`, and that is called a flavour.
`flavours.py` lists the stock ones of 0.2. For any other, `asking.py` runs `probe.py` in the user's installation.
"""
