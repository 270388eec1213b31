"""Which Megatron a job is for. Its source, where that is at hand, is read as text and never run."""

from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

BUNDLED = ("third_party/Megatron-LM", "megatron")  # where FlagScale has kept its copy
# The files of a `megatron` package that show which features it has.
_SOURCE_FILES = (
    "arguments.py",
    "training/arguments.py",
    "training/argument_utils.py",
    "training/config/training_config.py",
    "../gpt_builders.py",
    "../pretrain_gpt.py",
    "core/model_parallel_config.py",
    "core/transformer/multi_latent_attention.py",
    "core/transformer/transformer_config.py",
    "tokenizer/tokenizer.py",
    "training/tokenizer/tokenizer.py",
    "core/tokenizers/text/libraries/null_tokenizer.py",
)


class Edition(NamedTuple):
    """The features in which releases and forks of Megatron differ. The defaults describe today's Megatron-LM."""

    is_deepspeed: bool = False  # Megatron-DeepSpeed, with or without `--deepspeed`
    null_tokens: int = 0  # how many tokens NullTokenizer adds to `--vocab-size`, to end documents with
    copies_kv_heads: bool = True  # where tp is above their number
    has_context_parallel: bool = True
    has_short_ends: bool = True  # `--decoder-first-pipeline-num-layers`
    counts_ends: bool = True  # `--account-for-embedding-in-pipeline-split`
    has_stage_plans: bool = True  # `--pipeline-model-parallel-layout`
    has_expert_tp: bool = True  # `--expert-tensor-parallel-size`
    has_recompute_modules: bool = True
    has_offload: bool = True  # `--optimizer-cpu-offload`
    has_narrow_moments: bool = True  # `--exp-avg-dtype`
    has_fp8_recipes: bool = True
    has_distributed_checkpoints: bool = True  # `--ckpt-format torch_dist` is the default
    has_one_logger: bool = True  # which uploads, unless it is given `--no-one-logger`
    has_blockwise_muon: bool = False  # as the default of `--muon-tp-mode`, which it was until August 2026
    has_batch_schedule: bool = True  # `--step-batch-size-schedule`, since which `--rampup-batch-size` is ignored
    has_document_masks: bool = True  # `--dataloader-inter-document-masking`
    has_null_eod: bool = True  # `--null-tokenizer-eod-id`
    has_sequence_balancing: bool = True  # `seq_aux_loss`
    heeds_rope_factor: bool = True  # some releases parse `--rope-scaling-factor`, and scale by 8 regardless
    norms_plain_queries: bool = True  # in latent attention without `--q-lora-rank`, `--qk-layernorm` adds a norm
    has_layer_patterns: bool = True  # `--hybrid-layer-pattern`, with `|` between stages
    has_delta_net_cp: bool = True  # context parallelism in the gated delta net
    has_kill_switch: bool = False  # `--kill-switch-file`, which only forks have


# For each feature, a text that is in the source of a Megatron that has it. The source's hyphens are turned into
# underscores first, so that a flag is found in either spelling.
_MARKS = {
    "copies_kv_heads": "multiple or divisor of",
    "has_context_parallel": "context_parallel_size",
    "has_short_ends": "decoder_first_pipeline_num_layers",
    "counts_ends": "account_for_embedding_in_pipeline_split",
    "has_stage_plans": "pipeline_model_parallel_layout",
    "has_expert_tp": "expert_tensor_parallel_size",
    "has_recompute_modules": "recompute_modules",
    "has_offload": "optimizer_cpu_offload",
    "has_narrow_moments": "exp_avg_sq_dtype",
    "has_fp8_recipes": "fp8_recipe",
    "has_distributed_checkpoints": "args.ckpt_format",
    "has_one_logger": "no_one_logger",
    "has_blockwise_muon": "muon_tp_mode', type=str, default='blockwise'",
    "has_batch_schedule": "step_batch_size_schedule",
    "has_document_masks": "inter_document_masking",
    "has_null_eod": "null_tokenizer_eod_id",
    "has_sequence_balancing": "seq_aux_loss",
    "heeds_rope_factor": "args.rope_scaling_factor",
    "norms_plain_queries": "_resolve_qk_norm_config",
    "has_layer_patterns": "hybrid_layer_pattern",
    "has_delta_net_cp": "linear_num_key_heads % tp_cp_size",
    "has_kill_switch": "kill_switch_file",
}
MEGATRON_LM = Edition()
_NO_FEATURES: dict[str, Any] = dict.fromkeys(_MARKS, False)
MEGATRON_DEEPSPEED = Edition(is_deepspeed=True, null_tokens=1, **_NO_FEATURES)._replace(has_context_parallel=True)
FLAGSCALE_MEGATRON = Edition(
    null_tokens=1,
    copies_kv_heads=False,
    has_batch_schedule=False,
    has_document_masks=False,
    has_null_eod=False,
    norms_plain_queries=False,
    has_layer_patterns=False,
    has_delta_net_cp=False,
)


@cache
def _edition_in(root: Path) -> Edition | None:
    """Work out the edition of the Megatron whose source is under a folder. Return None if there is none."""
    packages = [root / folder / "megatron" for folder in ("", *BUNDLED)]
    candidates = [package / name for package in packages for name in _SOURCE_FILES]
    files = [path for path in candidates if path.is_file()]
    if not any(path.name == "arguments.py" for path in files):
        return None
    source = "".join(path.read_text(errors="replace") for path in files).replace("-", "_")
    if "deepspeed.add_config_arguments" in source:
        return MEGATRON_DEEPSPEED._replace(has_kill_switch=_MARKS["has_kill_switch"] in source)
    adds_end_token = "vocab_size_without_eod" in source or "vocab_size+1" in source
    features = {feature: mark in source for feature, mark in _MARKS.items()}
    return Edition(is_deepspeed=False, null_tokens=int(adds_end_token), **features)


def edition_of(uses_deepspeed: bool, is_flagscale: bool, workdir: object, entrypoint: object) -> Edition:
    """Return a job's edition: that of the source beside its script or in its folder, or else the likeliest.

    `uses_deepspeed` says that the job has `--deepspeed`, and `is_flagscale` that it is in FlagScale's files. `workdir`
    and `entrypoint` are the `backend` settings of those names. They may not be validated yet, and may be None.
    """
    if uses_deepspeed:
        return MEGATRON_DEEPSPEED
    root = Path(str(workdir or ".")).absolute()
    script = root / Path(str(entrypoint or "-")).expanduser()
    edition = _edition_in(script.parent) or _edition_in(root)
    if edition is None:
        is_flagscale_script = "flagscale" in script.parts[-3:]  # as in flagscale/train/train_gpt.py
        edition = FLAGSCALE_MEGATRON if is_flagscale or is_flagscale_script else MEGATRON_LM
    if is_flagscale:  # FlagScale's runner hands its flags to a shell, for which the `|` between stages is a pipe
        return edition._replace(has_stage_plans=False, has_layer_patterns=False)
    return edition
