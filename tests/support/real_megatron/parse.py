"""For each JSON line of `flags`, `env` and `devices`: what Megatron's own parser and checks make of it."""

import argparse
import contextlib
import io
import json
import logging
import os
import sys
from types import SimpleNamespace
from unittest.mock import patch

from without_gpu import import_megatron

import_megatron()

from megatron.core import utils  # noqa: E402
from megatron.core.models.common.embeddings import rope_utils  # noqa: E402
from megatron.training import argument_utils, arguments  # noqa: E402
from packaging.version import Version  # noqa: E402

# What some flags need of Transformer Engine.
utils._te_version, rope_utils.fused_apply_rotary_pos_emb = Version("2.19.0"), object()
sys.modules["transformer_engine.pytorch.optimizers"] = SimpleNamespace(
    FusedAdam=lambda master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad: None
)
logging.disable()
# Building it takes far longer than parsing.
_parser = arguments.add_megatron_arguments(argparse.ArgumentParser(allow_abbrev=False))
arguments.add_megatron_arguments = lambda _: _parser


def layers_of(config, args):
    """What its modules work out from the flags."""
    from megatron.core.models.common.embeddings import yarn_rotary_pos_embedding as yarn
    from megatron.core.transformer.utils import is_layer_window_attention

    head_dim, sharpening, magnitude = config.kv_channels, 1, yarn._yarn_get_concentration_factor_from_config(config)
    if config.multi_latent_attention:
        head_dim = config.qk_head_dim + config.qk_pos_emb_head_dim
        sharpening = yarn._yarn_get_mscale(config.rotary_scaling_factor, config.mscale_all_dim)
        magnitude = yarn._yarn_get_concentration_factor(
            config.rotary_scaling_factor, config.mscale, config.mscale_all_dim
        )
    window, every = config.window_size, config.window_attn_skip_freq
    return {
        "head_dim": head_dim,
        "scale": round(sharpening**2 * (config.softmax_scale or head_dim**-0.5), 9),
        "magnitude": round(magnitude, 9),
        "windows": [
            window[0] + 1 if is_layer_window_attention(window, every, index + 1) else None
            for index in range(args.num_layers)
        ],
        "unrotated": [index for index, skips in enumerate(config.no_rope_freq or []) if skips],
    }


def recomputed(config):
    """Under our names."""
    if config.recompute_granularity != "selective":
        return config.recompute_granularity or "none"
    modules = set(config.recompute_modules)
    return "mlp" if modules & {"mlp", "moe"} else "selective" if modules == {"core_attn"} else "pointwise"


def stack_of(args):
    """The symbols that a hybrid stack's stages select."""
    from megatron.core.models.hybrid import hybrid_layer_allocation as allocation

    model = argument_utils.hybrid_config_from_args(args).transformer
    pattern = allocation.parse_hybrid_pattern(args.hybrid_layer_pattern).main_pattern
    ends = {"first_stage_layers": args.decoder_first_pipeline_num_layers}
    ends["last_stage_layers"] = args.decoder_last_pipeline_num_layers
    stages = []
    for stage in range(args.virtual_pipeline_model_parallel_size or 0) or [None]:
        for rank in range(args.pipeline_model_parallel_size):
            with (
                patch("torch.distributed.get_rank", return_value=rank),
                patch("torch.distributed.get_world_size", return_value=args.pipeline_model_parallel_size),
                patch.object(allocation, "log_on_each_pipeline_stage"),
            ):
                layers, _ = allocation.select_pipeline_segment(pattern, model, object(), stage, **ends)
            stages.append("".join(allocation.get_layer_type_list_from_layer_config_list(layers)))
    return {"symbols": "".join(stages), "stages": list(map(len, stages)), "recompute": recomputed(model)}


def delta_layers_of(config):
    from megatron.core.models.gpt.experimental_attention_variant_module_specs import get_linear_attention_pattern

    return get_linear_attention_pattern(config)


def parsed():
    from megatron.core.transformer.transformer_block import get_num_layers_to_build

    args = arguments.validate_args(arguments.parse_args(), {"tokenizer_type": "GPT2BPETokenizer"})
    if args.hybrid_layer_pattern:
        return vars(args) | stack_of(args)
    job = argument_utils.pretrain_cfg_container_from_args(args, argument_utils.gpt_config_from_args(args))
    with patch("torch.distributed.get_world_size", lambda: args.world_size):
        if hasattr(job, "validate"):
            job.validate()
    virtual = range(args.virtual_pipeline_model_parallel_size or 0) or [None]
    ranks = range(args.pipeline_model_parallel_size)
    if plan := job.model.transformer.pipeline_model_parallel_layout:
        stages = [sum(one.name == "decoder" for one in plan.layout[r][v or 0]) for v in virtual for r in ranks]
    else:
        stages = [get_num_layers_to_build(job.model.transformer, stage, rank) for stage in virtual for rank in ranks]
    model = job.model.transformer
    derived = {"stages": stages, "layers": layers_of(model, args), "recompute": recomputed(model)}
    return vars(args) | derived | ({"delta_layers": delta_layers_of(model)} if model.linear_attention_freq else {})


for line in sys.stdin:
    job, said = json.loads(line), io.StringIO()
    sys.argv[1:] = job["flags"]
    with (
        patch.dict(os.environ, job["env"], WORLD_SIZE=str(job["devices"])),
        contextlib.redirect_stdout(said),
        contextlib.redirect_stderr(said),
    ):
        try:
            answer = parsed()
        except (Exception, SystemExit) as refusal:
            answer = {"refused": f"{refusal!r} {said.getvalue()[-200:] * isinstance(refusal, SystemExit)}"}
    print(json.dumps(answer, default=str), flush=True)
