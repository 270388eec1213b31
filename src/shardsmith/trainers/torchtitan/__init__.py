"""torchtitan: 0.2, whose configs are TOML, and 0.3, whose configs are Python functions.

A job is what torchtitan is told: the settings of its file or function, and the flags over them (`TitanJob`, in
`job.py`). `job.is_function` is how the package tells 0.3 from 0.2. Keys go by 0.2's names throughout, and `TitanJob`
translates those that 0.3 has renamed.

torchtitan's configs do not describe a model. They name one, such as `llama3` `8B`, and that is called a flavour.
`flavours.py` lists the stock ones of 0.2. For any other, `asking.py` runs `probe.py` in the user's installation.
"""
