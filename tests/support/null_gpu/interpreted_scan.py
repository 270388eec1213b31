"""Real numbers through fla-core's kernels, as the product calls them, by way of Triton's interpreter.

It needs TRITON_INTERPRET=1 before Triton is imported. The interpreter's 16-bit matmul is wrong, so all is in fp32.
"""

import os
import sys

import torch
from triton.runtime.autotuner import Autotuner

from support.recurrence import errors_of, random_offsets, random_operands


class _LoopIndex(int):
    """A kernel's loop variable is a tensor to Triton's compiler, and a plain int to its interpreter."""

    def to(self, dtype):
        return int(self)


def compare_with_the_recurrence(uses_delta_rule):
    """Return the relative errors, for sequences with documents whose length is no multiple of a chunk."""
    os.environ["FLA_TRIL_PRECISION"] = "ieee"  # the interpreter lacks the default, which is three bf16 products
    from shardsmith.model.kernels import fused_scan  # which looks at the card, so it cannot precede the fork

    for name in ("chunk_h", "chunk_delta_h"):
        sys.modules[f"fla.ops.common.{name}"].range = lambda *bounds: map(_LoopIndex, range(*bounds))
    Autotuner._bench = lambda *_, **__: [1.0]
    torch.manual_seed(0)
    operands = random_operands(batch=2, seq_len=150, key_heads=2, heads=4, key_dim=32, value_dim=16)
    return errors_of(fused_scan, operands, random_offsets(2, 150), uses_delta_rule)
