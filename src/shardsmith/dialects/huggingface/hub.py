"""A model's files, from the hub or a folder."""

import json
from pathlib import Path

from shardsmith.dialects.huggingface.kinds import Json
from shardsmith.errors import InputError, first_line


def download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars, enable_progress_bars

    (disable_progress_bars if patterns == ["config.json"] else enable_progress_bars)()
    try:
        return Path(snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # the hub's client and its HTTP library have many
        reason = first_line(error)
        raise InputError(f"model.from_hf = {name!r} is not a folder here, and cannot be fetched: {reason}") from None


def fetch_weights(name: str) -> Path:
    """A local folder with the model's config and weights."""
    if Path(name).is_dir():
        return Path(name).absolute()
    folder = download(name, ["config.json", "model*.safetensors", "model.safetensors.index.json"])
    return folder if any(folder.glob("*.safetensors")) else download(name, ["pytorch_model*.bin*"])


def read_json(path: Path) -> Json:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(content, dict):
        raise InputError(f"{path} should hold a JSON object.")
    return content
