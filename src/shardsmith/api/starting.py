"""`init` and `examples`: files to start from."""

import math
import re
import shlex
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shardsmith.api.configs import load_config
from shardsmith.architecture.shape import Shape
from shardsmith.config import hostfile, native
from shardsmith.config.commented import to_commented_yaml
from shardsmith.config.documents import nest
from shardsmith.config.secrets import without_secrets
from shardsmith.config.validation import with_shape
from shardsmith.config.values import flatten, nearest
from shardsmith.errors import InputError
from shardsmith.files import write_atomically
from shardsmith.planner.hardware import load_hardware
from shardsmith.resolve.data import warn_of_unused_vocabulary

_PACKAGE = Path(__file__).parents[1]
# A wheel has them inside the package, and a checkout at its root.
EXAMPLES = _PACKAGE / "examples" if (_PACKAGE / "examples").is_dir() else _PACKAGE.parents[1] / "examples"
PRESETS = Path(__file__).with_name("presets")

_OFFERED = (
    *("data.paths", "data.tokenizer", "data.split", "train.steps", "train.precision", "optimizer.lr"),
    *("optimizer.schedule", "optimizer.warmup_steps", "guard.enabled", "layout.tp", "layout.micro_batch"),
    *("layout.zero", "cluster.devices_per_node", "tune.max_seconds", "run.save_every", "run.eval_every"),
)
_OFFERED_FOR_SLURM = ("cluster.setup", "cluster.slurm.partition", "cluster.slurm.account", "cluster.slurm.time")
_USUAL_SEQ_LEN = 4096  # of the first stage of most presets
# Tokens per step grow about as the root of the parameters: GPT-3's smallest had 2**19, and Llama 3's largest 2**24.
_TOKENS_PER_ROOT, _MAX_STEP_TOKENS = 2**19 / math.sqrt(125e6), 2**24


def _named_models() -> dict[str, Path]:
    return {path.stem: path for folder in (EXAMPLES, PRESETS) for path in folder.glob("*.yaml")}


def model_names() -> list[str]:
    return sorted(_named_models())


def _from_hugging_face(model: str) -> dict[str, Any]:
    """With the sequences and the batch of its preset, or else with usual ones for its size."""
    settings = {"data.synthetic": True, "model.load_weights": False}
    settings |= native.escaped({"model.from_hf": model, "data.tokenizer": model})
    sized = settings | {"data.seq_len": 1, "train.global_batch": 1}
    shape = Shape.of(with_shape(load_config(nest(sized))))
    for path in sorted(PRESETS.glob("*.yaml")):
        if Shape.of(preset := with_shape(load_config(path))).num_parameters == shape.num_parameters:
            seq_len, tokens = preset.data.seq_len, preset.data.seq_len * preset.train.global_batch
            break
    else:
        seq_len, tokens = _USUAL_SEQ_LEN, min(int(_TOKENS_PER_ROOT * math.sqrt(shape.num_parameters)), _MAX_STEP_TOKENS)
    seq_len = min(seq_len, shape.max_positions)
    batch = 2 ** max(0, round(math.log2(tokens / seq_len)))  # a power of two suits most clusters
    return settings | {"data.seq_len": seq_len, "train.global_batch": batch}


def _model_settings(model: str, has_cluster: bool) -> dict[str, Any]:
    """Flat. A large example's layout and cluster go together, so neither is taken. A preset proposes its cluster."""
    if path := _named_models().get(model.lower()):
        values = native.read_file(path)
        is_whole = (path.parent == PRESETS or "cluster" not in values) and not has_cluster
        left_out = () if is_whole else ("layout.", "cluster.")
        return {key: value for key, value in flatten(values).items() if not key.startswith(left_out)}
    if Path(model).is_file():
        raise InputError(f"{model} is a file. A config needs no `init`: copy and edit it, or pass it overrides.")
    if "/" in model or Path(model).is_dir():
        return _from_hugging_face(model)
    raise InputError(
        f"{model!r} is not a model that Shardsmith knows. Did you mean {nearest(model.lower(), model_names())}?\n"
        f"Name one of {', '.join(model_names())}, or a Hugging Face model as OWNER/NAME or a folder."
    )


def _cluster_settings(cluster: str) -> dict[str, Any]:
    if Path(cluster).is_file() and Path(cluster).suffix not in (".yaml", ".yml"):
        return hostfile.read(cluster).settings()
    if Path(cluster).suffix and not Path(cluster).exists():
        raise InputError(f"--cluster {cluster} is neither a file here, nor devices such as 32xh100-80gb.")
    found = re.fullmatch(r"(\d{1,6}) ?[xX] ?(.+)", cluster)
    hardware = load_hardware(profile := found[2] if found else cluster)
    count = int(found[1]) if found else hardware.devices_per_node
    per_node = min(count, hardware.devices_per_node)
    if not count or count % per_node:
        raise InputError(f"--cluster {cluster} is not whole nodes of {hardware.devices_per_node}, or a part of one.")
    settings = {"device": hardware.device, "hardware": profile if Path(profile).is_file() else hardware.name}
    several = {"nodes": count // per_node, "launcher": "slurm"} if count > per_node else {}
    return settings | {"devices_per_node": per_node} | several


def init(model: str, cluster: str | None, overrides: Sequence[str], output: Path | None, force: bool = False) -> Path:
    """Writes a config that loads, and not over another file."""
    if native.as_override(model):
        model, overrides = "demo", [model, *overrides]
    settings = _model_settings(model, has_cluster=bool(cluster))
    output = output or Path(f"{Path(model).absolute().name.lower()}.yaml")
    if output.exists() and not force:
        raise InputError(f"{output} is there already. Choose another file with --output, or pass --force.")
    settings |= native.escaped({"run.dir": f"runs/{output.stem}"})
    if cluster:
        settings |= native.escaped(flatten({"cluster": _cluster_settings(cluster)}))
    for argument in overrides:
        if not (override := native.as_override(argument)):
            raise InputError(f"{argument!r} should be like data.paths=corpus/, a key with its value.")
        settings |= flatten({override.key: override.value})
    if settings.get("data.paths") or settings.get("data.file_list"):
        settings.pop("data.synthetic", None)
    config, name = load_config(values := nest(settings)), shlex.quote(str(output))
    heading = [
        f"A start for {model}. A key that is commented out shows its default. Leave `layout` out, and it is chosen.",
        f"  shardsmith plan {name}          predicts each layout's time and memory",
        f"  shardsmith tune {name} --train  measures the layouts in doubt, and trains with the fastest",
        f"  shardsmith config show {name}   lists every key",
    ]
    if config.value("data.synthetic"):
        heading.append("To learn from text, remove data.synthetic, and set data.paths and the model's data.tokenizer.")
    else:
        warn_of_unused_vocabulary(with_shape(config))
    offered = _OFFERED + _OFFERED_FOR_SLURM * (config.cluster.launcher == "slurm")
    write_atomically(output, to_commented_yaml(heading, without_secrets(values, {}), offered))
    return output


def copy_examples(folder: Path) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is there already. Remove it, or name another folder.")
    shutil.copytree(EXAMPLES, folder, ignore=shutil.ignore_patterns("__pycache__"), dirs_exist_ok=True)
