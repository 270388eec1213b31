"""The data, the vocabulary and the checkpoints, which Megatron and its offspring all describe in much the same way.

"Upstream" is the trainer whose files are being read. `keys` holds those files' keys, and `reading` gathers the native
settings that they mean.
"""

import json
import re
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.settings import Config
from shardsmith.trainers.common.keys import Keys, count, natural, number, text
from shardsmith.trainers.common.reading import Reading


class _Vocabulary(NamedTuple):
    size: int
    eod_id: int  # of the token that ends a document


_GPT2 = _Vocabulary(size=50257, eod_id=50256)
# By a pattern in the tokenizer's type or path. The first that matches counts.
_KNOWN_VOCABULARIES = {
    "aquila": _Vocabulary(size=100008, eod_id=100007),
    "qwen.*fs": _Vocabulary(size=151851, eod_id=151643),
    "qwen": _Vocabulary(size=151936, eod_id=151643),
    "llama.?3": _Vocabulary(size=128256, eod_id=128001),
    "llama|mi[sx]tral|sentencepiece": _Vocabulary(size=32000, eod_id=2),
    "20b|neox|pythia": _Vocabulary(size=50277, eod_id=0),
    "gpt2|tiktoken": _GPT2,
    "charlevel": _Vocabulary(size=512, eod_id=0),
}
_SIZE_KEYS = ("vocab_size", "padded_vocab_size")
_DEFAULT_EVAL_INTERVAL = 1000  # upstream's
_DEFAULT_EVAL_ITERS = 100  # likewise


def _count_tokens(keys: Keys, name: str, file: Path) -> int:
    """Count the tokens in GPT-2's vocab.json, or in a tokenizer.json. The key `name` gave that file."""
    try:
        content = json.loads(file.read_text(encoding="utf-8-sig"))
        if not isinstance(content.get("model"), dict):
            return len(content)
        added_ends = [token["id"] + 1 for token in content.get("added_tokens", [])]
        return max([len(content["model"]["vocab"]), *added_ends])
    except (OSError, ValueError, AttributeError, KeyError, TypeError):
        raise keys.blame(name, "is not a vocabulary that can be read. Mend it, or set model.vocab.") from None


def _recognise_vocabulary(tokenizer_type: str, path: str) -> _Vocabulary | None:
    """Recognise a published tokenizer by its path, or else by its type. Qwen's and Aquila's types come first."""
    is_type_specific = re.match("qwen|aquila", tokenizer_type, re.IGNORECASE)
    clues = [tokenizer_type, path] if is_type_specific else [path, tokenizer_type]
    for clue in clues:
        for pattern, vocabulary in _KNOWN_VOCABULARIES.items():
            if re.search(pattern, clue, re.IGNORECASE):
                return vocabulary
    return None


def _read_tokenizer(keys: Keys, reading: Reading, name: str | None, path: str) -> bool:
    """Take the tokenizer's files, if they are here. Return whether `path` is a folder with a tokenizer.json."""
    # The "-" keeps an empty path from meaning the current folder.
    is_folder = (Path(path or "-") / "tokenizer.json").is_file()
    if is_folder:
        reading.put("data.tokenizer", path, keys, str(name))
    merge_file = keys.get(text, "merge_file", default="")
    is_pair_wanted = name == "vocab_file" and "data.tokenizer" not in reading.later
    if is_pair_wanted and Path(path).is_file() and Path(merge_file).is_file():
        reading.put("data.tokenizer", path, keys, "vocab_file")
        reading.put("data.merge_file", merge_file, keys, "merge_file")
    return is_folder


def _assume_eod_id(reading: Reading, vocabulary: _Vocabulary) -> None:
    """Take a known vocabulary's end of document, if a mask needs one and the model's vocabulary holds it."""
    has_mask = reading.values.get("data.mask_documents") or reading.values.get("data.mask_eod_loss")
    if has_mask and "data.tokenizer" not in reading.later and vocabulary.eod_id < (reading.final("model.vocab") or 0):
        reading.assume("data.eod_id", vocabulary.eod_id)


def read_vocabulary(keys: Keys, reading: Reading, default_type: str = "") -> None:
    """Read the tokenizer and the vocabulary's real size, which upstream pads by an amount that depends on tp.

    The size is the one that the files state, or else it is left to a tokenizer that is at hand. Failing both, it is
    counted in a vocabulary's JSON file, or guessed from the tokenizer's name, with GPT-2's as the last resort.
    """
    tokenizer_type = keys.get(text, "tokenizer_type", default=default_type)
    name = keys.find("tokenizer_model", "tokenizer_path", "tokenizer_name_or_path", "vocab_file")
    path = keys.get(text, name) if name else ""
    known = _recognise_vocabulary(tokenizer_type, path)
    stated_size = keys.get(count, *_SIZE_KEYS)
    has_tokenizer = _read_tokenizer(keys, reading, name, path) or "data.tokenizer" in reading.later
    needs_size = "model.vocab" not in reading.later
    if stated_size or has_tokenizer:
        reading.put("model.vocab", stated_size, keys, *_SIZE_KEYS)
    elif name and needs_size and path.endswith(".json") and Path(path).is_file():
        reading.put("model.vocab", _count_tokens(keys, name, Path(path)), keys, name)
    else:
        size = (known or _GPT2).size
        reading.assume("model.vocab", size)
        if needs_size and tokenizer_type.lower() != "gpt2bpetokenizer":
            reading.warn(f"The files do not give the vocabulary's size, so {size:,} is assumed. Set model.vocab.")
    if known:
        _assume_eod_id(reading, known)


def is_weight(word: str) -> bool:
    """Return whether a word in a list of weights and paths is a weight."""
    try:
        return number(word) >= 0
    except ValueError:
        return False


def put_paths(keys: Keys, name: str, paths: list[str], weights: list[float] | None, reading: Reading) -> None:
    """Record the data that the key `name` lists, unless the user overrides it or a path holds a shell's variable."""
    if "data.paths" in reading.later or "data.file_list" in reading.later:
        return
    if any(re.search(r"\$[\w({]|`", path) for path in paths):
        reading.imported.hints["data.paths"] = f"{keys.where(name)} holds a variable that the file does not set."
        return
    reading.put("data.paths", paths, keys, name)
    reading.put("data.weights", weights if len(paths) > 1 else None, keys, name)


def read_validation(keys: Keys, reading: Reading) -> None:
    """Read how often to validate, and on how many batches. Zero batches switch validation off."""
    interval = keys.get(natural, "eval_interval", default=_DEFAULT_EVAL_INTERVAL)
    num_batches = keys.get(natural, "eval_iters", default=_DEFAULT_EVAL_ITERS)
    reading.put("run.eval_every", interval if num_batches else 0, keys, "eval_interval", "eval_iters")
    reading.put("run.eval_batches", num_batches or None, keys, "eval_iters")


def validation_keys(config: Config) -> dict[str, int]:
    """Return the foreign keys from which `read_validation` would read the config's validation."""
    return {
        "eval_interval": config.run.eval_every or config.train.steps,
        "eval_iters": config.run.eval_batches if config.run.eval_every else 0,
    }


def has_checkpoint(folder: Path) -> bool:
    """Return whether a folder has the file in which Megatron or DeepSpeed names its latest checkpoint."""
    return any((folder / name).is_file() for name in ("latest_checkpointed_iteration.txt", "latest"))


def read_starting_point(keys: Keys, reading: Reading) -> None:
    """Note a `load` that our trainer cannot honour. Upstream starts afresh from a folder that holds no checkpoint."""
    is_finetuning = keys.is_on("finetune")
    folder = keys.values["load"] if keys.find("load") else None
    if isinstance(folder, str) and (is_finetuning or has_checkpoint(Path(folder))):
        reason = "our trainer takes that trainer's checkpoints only by way of model.from_hf"
        reading.lack(keys, "load", reason, instead="model.from_hf")
