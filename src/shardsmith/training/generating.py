"""Sampling from an exported model, with transformers."""

from typing import Any

import torch

from shardsmith.devices.accelerator import claim, find_devices


def generate(request: dict[str, Any]) -> list[int]:
    """Return the ids that follow a prompt's. Rows beyond the tokenizer's vocabulary are never drawn.

    In the request, `folder` holds the exported model, `ids` is the prompt, `end_ids` end the text, and
    `vocab` is the tokenizer's size, which the model's may exceed. A `temperature` of 0 always takes the likeliest id.
    """
    from transformers import AutoModelForCausalLM, GenerationConfig, logging

    logging.disable_progress_bar()
    device = claim(find_devices("auto")[0]).device
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = AutoModelForCausalLM.from_pretrained(request["folder"], dtype=dtype).to(device)
    sampling = {"do_sample": True, "temperature": request["temperature"], "top_p": request["top_p"], "top_k": 0}
    padding = [token for token in range(request["vocab"], model.config.vocab_size) if token not in request["end_ids"]]
    model.generation_config = GenerationConfig(  # in place of a published model's own
        max_new_tokens=request["max_tokens"],
        eos_token_id=request["end_ids"] or None,
        pad_token_id=next(iter(request["end_ids"]), None),
        suppress_tokens=padding or None,
        **(sampling if request["temperature"] else {"do_sample": False}),
    )
    torch.manual_seed(request["seed"])
    ids = torch.tensor([request["ids"]], device=device)
    return list(model.generate(ids, attention_mask=torch.ones_like(ids))[0, ids.shape[1] :].tolist())
