"""`export`: a checkpoint as a Hugging Face folder."""

import json
import logging
import os
import shutil
from pathlib import Path
from typing import Any

from shardsmith.api.tokenizer_export import check_ids, start_token_of, write_tokenizer
from shardsmith.config.families.common import Json
from shardsmith.config.settings import Config
from shardsmith.config.values import Precision
from shardsmith.data.tokenizers import ByteTokenizer, Tokenizer, TokenizerChoice, load_tokenizer
from shardsmith.errors import InputError
from shardsmith.huggingface.generation import also_ending_at, carry_over, token_ids
from shardsmith.huggingface.hub import SETTINGS_FILES, download
from shardsmith.huggingface.writing import config_json
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.resolve.saved import Saved, stored_at
from shardsmith.run_folder import RunFolder

log = logging.getLogger(__name__)

_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


def tokenizer_of(config: Config, choice: TokenizerChoice | None, is_quiet: bool = False) -> Tokenizer | None:
    if choice is None and config.data.tokenizer == "bytes":  # which beside indexed data is only the default
        if config.model.vocab == ByteTokenizer.vocab or config.data.eod_id == ByteTokenizer.eod_id:
            return ByteTokenizer()
        if not is_quiet:
            log.warning("The run names no tokenizer, so the folder has none. Pass --tokenizer to add the data's.")
        return None
    try:
        own = TokenizerChoice.of(config.data)
        tokenizer = load_tokenizer(choice._replace(rebuild_tokenizer=own.rebuild_tokenizer) if choice else own)
    except InputError as error:
        raise InputError(f"{error}\nPass --tokenizer if it has moved.") from None
    if tokenizer.vocab > (config.model.vocab or 0):
        log.warning("The tokenizer has %d ids, and the model only %d.", tokenizer.vocab, config.model.vocab)
    return tokenizer


def _source_of(config: Config, folder: RunFolder) -> Path | None:
    """The folder with the settings of the model whose weights the run started from."""
    if not (name := config.model.pretrained):
        return None
    try:
        local = next((one for one in (folder.from_hf, Path(name)) if one.is_dir()), None)
        return local or download(name, SETTINGS_FILES)
    except InputError:
        log.warning("%s is gone, so its generation config, chat template and token ids are not carried over.", name)
        return None


def _token_ids(config: Config, tokenizer: Tokenizer | None, source: Path | None) -> Json:
    end = tokenizer.eod_id if config.data.eod_id is None and tokenizer else config.data.eod_id
    start = end if tokenizer is None or tokenizer.bos_id is None else tokenizer.bos_id
    theirs = token_ids(source) if source else {}
    return also_ending_at({"eos_token_id": end, "bos_token_id": start} | theirs, config.data.eod_id)


def export(
    run_dir: Path,
    output: Path,
    step: int | None = None,
    precision: Precision = "fp32",
    tokenizer: TokenizerChoice | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Writes a checkpoint as a Hugging Face folder, which appears only when it is whole."""
    with Launcher() as launcher:
        return export_with(launcher, run_dir, output, step, precision, tokenizer, trust_remote_code)


def export_with(
    launcher: Launcher,
    run_dir: Path,
    output: Path,
    step: int | None = None,
    precision: Precision = "fp32",
    choice: TokenizerChoice | None = None,
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    folder = RunFolder(run_dir)
    output = output.resolve()
    saved, config = stored_at(folder, step, trust_remote_code)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"{output} is there already. Remove it, or choose another folder.")
    source = _source_of(config, folder)
    tokenizer = tokenizer_of(config, choice)
    special_ids = _token_ids(config, tokenizer, source)

    partial = output.with_name(f".{output.name}.{os.getpid()}.partial")
    partial.mkdir(parents=True)
    try:
        architecture = write_model(launcher, saved, config, partial, precision, special_ids)
        if tokenizer:
            write_tokenizer(tokenizer, start_token_of(config, tokenizer, saved.sources), partial)
        if source:
            carry_over(source, partial, config.data.eod_id)
        trusts_code = (choice or config.data).trust_remote_code
        instead = check_ids(tokenizer, partial, trusts_code) if tokenizer else None
        partial.rename(output)
    finally:
        shutil.rmtree(partial, ignore_errors=True)
    if instead:
        log.warning("AutoTokenizer gives other ids for %s than the run trained on. Load %s instead.", output, instead)
    return {"folder": str(output), "step": saved.step, "architecture": architecture}


def write_model(
    launcher: Launcher, saved: Saved, config: Config, output: Path, precision: Precision, special_ids: Json
) -> str:
    """Write a checkpoint's weights and config.json into a folder, and return the name of their architecture."""
    theirs = config_json(config) | {"torch_dtype": _DTYPE_NAMES[precision]} | special_ids
    request = {
        "checkpoints": str(saved.folder.parent),
        "step": saved.step,
        "folder": str(output),
        "precision": precision,
        "config": config.model_dump(),
        "model_type": theirs["model_type"],
    }
    launcher.run(f"{WORKER}:export", request)
    (output / "config.json").write_text(json.dumps(theirs, indent=2, sort_keys=True))
    return str(theirs["architectures"][0])
