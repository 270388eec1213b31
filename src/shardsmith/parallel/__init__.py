"""Applies a layout to a plain model: one file per dimension.

`model.py` is the place to start: `ParallelModel` applies the other files in order. These terms recur.

A region is a box within one of the model's named tensors (`model/weights.py`). A shard is the rows of one parameter
that this rank stores (`shards.py`). A term is one rank's contribution to a sum over ranks. Rows are scattered when each
tensor parallel rank holds only its own tokens, which is sequence parallelism. The stream is the residual stream, of
(tokens, hidden). The host is the CPU that queues work for a device.
"""
