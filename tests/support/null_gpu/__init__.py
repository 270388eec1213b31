"""The null GPU: a test double of CUDA's libraries, under PyTorch's real CUDA build. Its kernels do nothing.

PyTorch's checks, its allocator, its choice of kernels, Inductor, Triton and ptxas are all real on it. Values and times
are not, so it gives counts and never a speed. `python -m support.null_gpu COMMAND...` runs a command on it.

| Variable | Meaning |
|---|---|
| NULL_GPU_CARD | h100 (the default), b200, a100 or v100 |
| NULL_GPU_COUNT | The cards of the node |
| NULL_GPU_MIB | A card's memory, in place of its own |
| NULL_GPU_NVLINK | With 0, the cards reach each other only over PCIe |
| NULL_GPU_COPIES | With 1, copies really move their bytes |
"""

LIBRARY_VARIABLE = "NULL_GPU_LIBRARY"  # set in every process that runs on it
