"""With this folder on PYTHONPATH, an unchanged torchtitan 0.4.0 trains on CPU ranks of torch 2.14.

It expects an accelerator, and torch 2.15.
"""

import runpy
import sys
from pathlib import Path


def with_names_of_the_next_torch():
    """Take what torch 2.15 adds for Dist-MoE and for weights of several precisions. No test uses either."""
    from torch.distributed import fsdp, pipelining

    pipelining.analyze_pipeline_activation_liveness = pipelining.PipelineStageInfo = None
    set_up_policy = fsdp.MixedPrecisionPolicy.__init__

    def with_one_precision(policy, *args, param_dtype_override_fn=None, **options):
        set_up_policy(policy, *args, **options)

    fsdp.MixedPrecisionPolicy.__init__ = with_one_precision


def with_plain_attention():
    """Attention over packed documents has no kernel for the CPU, so a mask keeps them apart."""
    import torch
    from torch.nn.attention import varlen

    def attend(query, key, value, starts, *lengths, scale=None, enable_gqa=False, **options):
        documents = torch.bucketize(torch.arange(len(query)), starts, right=True)
        mask = (documents[:, None] == documents).tril()
        by_head = [part.transpose(0, 1).float() for part in (query, key, value)]
        mixed = torch.nn.functional.scaled_dot_product_attention(*by_head, mask, scale=scale, enable_gqa=enable_gqa)
        return mixed.transpose(0, 1).contiguous().to(query.dtype)

    varlen.varlen_attn = attend


if any("torchtitan" in word for word in sys.orig_argv) and "torch.distributed.run" not in sys.orig_argv:
    runpy.run_path(str(Path(__file__).parents[1] / "titan_on_cpu/accelerator.py"))["as_an_accelerator"]()
    with_names_of_the_next_torch()
    with_plain_attention()
