"""A model's files, from a folder or from the hub, where a name is `org/name` or `org/name@revision`."""

import json
from functools import cache
from pathlib import Path

from shardsmith.config.families.common import Json
from shardsmith.errors import InputError, first_line
from shardsmith.files import write_atomically

# The files of a published model that a run keeps a copy of, for its exports: see `keep_settings`.
SETTINGS_FILES = ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja"]
_TOKENIZER_FILES = [
    "config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.*",
    "merges.txt",
]
_CONVERTED = ("fp8", "mxfp4")  # the values of `quant_method` that `checkpoint/quantized.py` turns into fp32


def download(name: str, patterns: list[str]) -> Path:
    """Fetch the files that match the patterns into the hub's cache, and return their folder.

    A revision after an `@` is a branch, a tag or a commit.
    """
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    repository, at, revision = name.partition("@")
    if at and not revision:
        raise InputError(f"{name!r} names no revision after its @. Add a branch, a tag or a commit, or remove the @.")
    if patterns == ["config.json"]:
        disable_progress_bars()
    else:
        enable_progress_bars()
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except Exception as error:  # the hub's client and its HTTP library have many
        reason = _why_not(error, repository, revision)
        raise InputError(f"{name!r} is not a folder here, and cannot be fetched: {reason}") from None


def _why_not(error: Exception, repository: str, revision: str) -> str:
    """Say why the hub gave no files, and what to do about it."""
    from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError

    log_in = "log in with `hf auth login`, or set HF_TOKEN"
    for cause in (error, error.__cause__):  # the client wraps it when it has looked in its cache too
        if isinstance(cause, GatedRepoError):
            return f"it is gated. Ask for access at https://huggingface.co/{repository}, and then {log_in}."
        if isinstance(cause, RevisionNotFoundError):
            return f"{repository} has no branch, tag or commit {revision!r}."
        if isinstance(cause, RepositoryNotFoundError):
            return f"the hub has no such model. Check the name. If it is private, {log_in}."
    return first_line(error)


@cache
def tokenizer_for_others(name: str) -> str:
    """Return a tokenizer's name for another trainer. None of them reads a revision, so that is fetched to a folder."""
    repository, at, _ = name.partition("@")
    is_hub_name = repository.count("/") <= 1 and not repository.startswith(("/", "."))
    if not at or not is_hub_name or Path(name).exists():
        return name
    return str(download(name, _TOKENIZER_FILES))


def fetch_weights(name: str) -> Path:
    """Return a local folder with the model's config and weights, downloading them if need be."""
    folder = Path(name) if Path(name).is_dir() else download(name, ["config.json"])
    quantization = read_json(folder / "config.json").get("quantization_config")
    if quantization and (method := quantization.get("quant_method")) not in _CONVERTED:
        remedy = "Name its unquantized weights, or set model.load_weights=false."
        raise InputError(
            f"{name} is quantized by {method}, and only {' and '.join(_CONVERTED)} are converted. {remedy}"
        )
    if Path(name).is_dir():
        return Path(name).absolute()
    folder = download(name, [*SETTINGS_FILES, "model*.safetensors", "model.safetensors.index.json"])
    return folder if any(folder.glob("*.safetensors")) else download(name, ["pytorch_model*.bin*"])


def read_json(path: Path) -> Json:
    """Read a file that must hold a JSON object."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content


def keep_settings(source: Path, folder: Path) -> None:
    """Copy into `folder` what an export needs of the model that a run started from, which may be gone by then."""
    for name in SETTINGS_FILES:
        (folder / name).unlink(missing_ok=True)
        if (source / name).is_file():
            write_atomically(folder / name, (source / name).read_text(encoding="utf-8"))
