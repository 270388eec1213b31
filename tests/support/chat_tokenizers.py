"""The published chat templates that TRL ships, and small tokenizers that have their control tokens."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import tokenizers
import transformers

TEMPLATES = Path(find_spec("trl").origin).parent / "chat_templates"
_SPECIAL = re.compile(r"<[|\uff5c][^<>\s'\"]+>|<\w+\|>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]")
_NOT_SPECIAL = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
_MERGES = [("\u010a", "\u010a"), ("t", "h"), ("th", "e"), ("\u0120", "the"), ("\u0120", "a"), ("i", "s")]


def template(name):
    return (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")


def chat_tokenizer(source, folder=None, adds_start=False):
    """A byte-level BPE with a few merges. As in Qwen's, the tags of thinking and of tools are added but not special."""
    letters = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), *map("".join, _MERGES)]
    definition = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, _MERGES))
    definition.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    definition.decoder = tokenizers.decoders.ByteLevel()
    definition.add_special_tokens(["<s>", "</s>", *sorted(set(_SPECIAL.findall(source)))])
    definition.add_tokens(_NOT_SPECIAL)
    if adds_start:
        start = [("<s>", definition.token_to_id("<s>"))]
        definition.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=start)
    wrapper = transformers.PreTrainedTokenizerFast(
        tokenizer_object=definition, bos_token="<s>", eos_token="</s>", chat_template=source
    )
    if folder:
        wrapper.save_pretrained(folder)
    return wrapper


def turns(*texts):
    """Messages that alternate between a user and the assistant."""
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def write_records(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))
    return str(path)
