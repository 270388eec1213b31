"""Megatron's flags for telling documents apart, both ways: the attention mask, and the token that ends one."""

from collections.abc import Mapping
from typing import Any

from shardsmith.config.settings import Config
from shardsmith.trainers.common.keys import Keys, natural
from shardsmith.trainers.common.reading import Groups, Reading, untold
from shardsmith.trainers.megatron.editions import Edition

PACKED, NULL_EOD = "dataloader_inter_document_masking", "null_tokenizer_eod_id"
_RESETS = ("reset_attention_mask", "reset_position_ids")
_NAME_ITS_FOLDER = "If yours has it, name its folder in backend.workdir."


def read_documents(keys: Keys, reading: Reading, edition: Edition) -> None:
    """Read whether attention stops at a document's start, and the id that ends a document."""
    end_id = keys.get(natural, NULL_EOD)
    if keys.values.get("tokenizer_type") == "NullTokenizer":
        reading.put("data.eod_id", end_id, keys, NULL_EOD)

    resets_attention, resets_positions = map(keys.is_on, _RESETS)
    if keys.is_on(PACKED):
        reading.put("data.mask_documents", True, keys, PACKED)
        return
    reading.put("data.mask_documents", resets_attention, keys, "reset_attention_mask")
    if resets_attention and not edition.is_deepspeeds and keys.values.get("transformer_impl") != "local":
        reading.remark(
            f"{keys.where('reset_attention_mask')} is read as data.mask_documents. In Megatron itself, Transformer "
            "Engine ignores that mask; the flag that works there is --dataloader-inter-document-masking."
        )
    is_rotary = reading.values["model.positions"] == "rotary"  # which upstream does not restart either
    if resets_attention != resets_positions and not is_rotary:
        name = "reset_attention_mask" if resets_attention else "reset_position_ids"
        reading.lack(keys, name, "our trainer restarts attention and positions together", "data.mask_documents")


def has_null_tokenizer(config: Config, given: Mapping[str, Any]) -> bool:
    """Tell whether Megatron will be given no tokenizer, and only the size of the vocabulary."""
    return config.data.tokenizer == "bytes" and given.get("tokenizer_type", "NullTokenizer") == "NullTokenizer"


def _mask_flags(config: Config, given: Mapping[str, Any], edition: Edition) -> dict[str, Any]:
    cleared = dict.fromkeys([*_RESETS, PACKED])
    if not config.data.mask_documents:
        return cleared
    if PACKED in given or "reset_attention_mask" in given:
        return {}
    if given.get("transformer_impl") == "local":  # it takes no packed sequences, and its fused softmax takes no mask
        return dict.fromkeys([*_RESETS, "no_masked_softmax_fusion"], True)
    if edition.has_document_masks:
        return cleared | {PACKED: True}
    problem = (
        "cannot be told to this Megatron: its attention kernels ignore --reset-attention-mask, and it lacks "
        f"--dataloader-inter-document-masking. {_NAME_ITS_FOLDER}"
    )
    return untold("data.mask_documents", True, problem)


def _end_flags(config: Config, given: Mapping[str, Any], edition: Edition) -> dict[str, Any]:
    data = config.data
    if data.eod_id is None or not has_null_tokenizer(config, given):
        return {NULL_EOD: None}
    if edition.has_null_eod or NULL_EOD in given:
        return {NULL_EOD: data.eod_id}
    is_used = data.mask_documents or data.mask_eod_loss
    if is_used and data.eod_id + 1 != config.model.vocab:
        problem = f"cannot be told to this Megatron, which lacks --null-tokenizer-eod-id. {_NAME_ITS_FOLDER}"
        return untold("data.eod_id", data.eod_id, problem)
    return {}


def document_groups(config: Config, given: Mapping[str, Any], edition: Edition) -> Groups:
    """Return the flags for `data.mask_documents` and `data.eod_id`."""
    return {"masks": _mask_flags(config, given, edition), "document's end": _end_flags(config, given, edition)}
