"""Megatron's flags for telling documents apart, both ways: the attention mask, and the token that ends one."""

from typing import Any

from shardsmith.config.settings import Config
from shardsmith.trainers.common.keys import Keys, natural
from shardsmith.trainers.common.reading import Groups, Reading, untold
from shardsmith.trainers.megatron.arguments import Flags
from shardsmith.trainers.megatron.editions import Edition

# The flag with which Megatron-LM treats a sample as documents packed together, and attends only within each.
PACKED = "dataloader_inter_document_masking"
# The flag for the id of the token that ends a document, with NullTokenizer, which stands for having no tokenizer.
NULL_EOD = "null_tokenizer_eod_id"
_RESETS = ("reset_attention_mask", "reset_position_ids")
_NAME_ITS_FOLDER = "If yours has it, name its folder in backend.workdir."


def read_documents(keys: Keys, reading: Reading, edition: Edition) -> None:
    """Read whether attention stops at a document's start, and the id that ends a document."""
    end_id = keys.get(natural, NULL_EOD)
    if keys.values.get("tokenizer_type") == "NullTokenizer":
        reading.put("data.eod_id", end_id, keys, NULL_EOD)

    resets_attention = keys.is_on("reset_attention_mask")
    resets_positions = keys.is_on("reset_position_ids")
    if keys.is_on(PACKED):
        reading.put("data.mask_documents", True, keys, PACKED)
        return
    reading.put("data.mask_documents", resets_attention, keys, "reset_attention_mask")
    if resets_attention and not edition.is_deepspeed and keys.values.get("transformer_impl") != "local":
        reading.remark(
            f"{keys.where('reset_attention_mask')} is read as data.mask_documents. In Megatron itself, Transformer "
            "Engine ignores that mask; the flag that works there is --dataloader-inter-document-masking."
        )
    is_rotary = reading.values["model.positions"] == "rotary"  # which upstream does not restart either
    if resets_attention != resets_positions and not is_rotary:
        name = "reset_attention_mask" if resets_attention else "reset_position_ids"
        reading.lack(keys, name, "our trainer restarts attention and positions together", "data.mask_documents")


def has_null_tokenizer(config: Config, job_flags: Flags) -> bool:
    """Tell whether Megatron will be given no tokenizer, and only the size of the vocabulary."""
    return config.data.tokenizer == "bytes" and job_flags.get("tokenizer_type", "NullTokenizer") == "NullTokenizer"


def _mask_flags(config: Config, job_flags: Flags, edition: Edition) -> dict[str, Any]:
    """Return the flags that stop attention at a document's start, in the way that this Megatron heeds."""
    cleared = dict.fromkeys([*_RESETS, PACKED])
    if not config.data.mask_documents:
        return cleared
    if PACKED in job_flags or "reset_attention_mask" in job_flags:
        return {}
    if job_flags.get("transformer_impl") == "local":
        # The local implementation takes no packed sequences, and its fused softmax takes no mask.
        return dict.fromkeys([*_RESETS, "no_masked_softmax_fusion"], True)
    if edition.has_document_masks:
        return cleared | {PACKED: True}
    problem = (
        "cannot be told to this Megatron: its attention kernels ignore --reset-attention-mask, and it lacks "
        f"--dataloader-inter-document-masking. {_NAME_ITS_FOLDER}"
    )
    return untold("data.mask_documents", True, problem)


def _end_flags(config: Config, job_flags: Flags, edition: Edition) -> dict[str, Any]:
    """Return the flag that tells NullTokenizer which id ends a document. Its default is the last id."""
    data = config.data
    if data.eod_id is None or not has_null_tokenizer(config, job_flags):
        return {NULL_EOD: None}
    if edition.has_null_eod or NULL_EOD in job_flags:
        return {NULL_EOD: data.eod_id}
    is_used = data.mask_documents or data.mask_eod_loss
    if is_used and data.eod_id + 1 != config.model.vocab:
        problem = f"cannot be told to this Megatron, which lacks --null-tokenizer-eod-id. {_NAME_ITS_FOLDER}"
        return untold("data.eod_id", data.eod_id, problem)
    return {}


def document_groups(config: Config, job_flags: Flags, edition: Edition) -> Groups:
    """Return the flags for `data.mask_documents` and `data.eod_id`."""
    return {"masks": _mask_flags(config, job_flags, edition), "document's end": _end_flags(config, job_flags, edition)}
