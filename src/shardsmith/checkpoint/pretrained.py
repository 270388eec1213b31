"""Hugging Face weights into any layout. Each rank maps one tensor at a time, and copies only its own region."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from shardsmith.architecture.shape import Shape
from shardsmith.checkpoint.growing import TABLES, copy_grown
from shardsmith.checkpoint.huggingface_names import Stored, stored_tensors
from shardsmith.checkpoint.quantized import from_fp8, from_mxfp4
from shardsmith.config.families.common import Json
from shardsmith.config.fine_tuning import ADAPTER_FILE, ONLY_AN_ADAPTER
from shardsmith.errors import InputError, in_one_line
from shardsmith.huggingface.hub import read_json
from shardsmith.huggingface.kinds import text_model
from shardsmith.parallel.shards import NamedView

_NAMES_SHOWN = 3  # in an error
_EMBEDDINGS = ("wte", "embed_in", "embeddings", "embed_tokens")  # in GPT-2, GPT-NeoX, Nemotron and the others
_NOT_NEEDED = re.compile(
    r""".*\.(attn|attention)\.(masked_)?bias | .*\.inv_freq  # buffers that old releases saved
    | .*\.activation_scale  # for inference in FP8
    | layers\.\d+\.(embed_tokens|shared_head\.head)\.weight  # multi-token prediction's copies""",
    re.VERBOSE,
)
# The modules beside the language model, which our model has no place for, each with what it is for.
_PASSED_OVER = {
    "mtp": "multi-token prediction",
    "visual": "images",
    "vision_tower": "images",
    "multi_modal_projector": "images",
}
# Beside an FP8 tensor NAME, a file has NAME_scale_inv. In place of an MXFP4 one, it has NAME_blocks and NAME_scales.
_OF_QUANTIZED = re.compile("_(scale_inv|blocks|scales)$")


def _plain_name(name: str) -> str:
    """Reduce a tensor's name to the form that all files share.

    A file saved from the bare model lacks the first part, and the output layer has two spellings.
    """
    return re.sub(r"^((transformer|gpt_neox|backbone|model|language_model)\.)+", "", name).replace(
        "embed_out.", "lm_head."
    )


def _weight_files(folder: Path) -> list[Path]:
    """List a folder's files of weights, preferring safetensors."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            return [folder / file for file in sorted(set(read_json(index).get("weight_map", {}).values()))]
    if (folder / ADAPTER_FILE).is_file():
        raise InputError(f"{folder} {ONLY_AN_ADAPTER}")
    raise InputError(
        f"{folder} has no model.safetensors or pytorch_model.bin. For its shape, set model.load_weights=false."
    )


def _map_tensor(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:  # opened each time, so that the pages of earlier tensors are let go
        return file.get_tensor(name)


def _readers(path: Path) -> dict[str, Callable[[], Tensor]]:
    """Map the name of each tensor in a file to a function that reads it."""
    try:
        if path.suffix == ".bin":
            tensors = torch.load(path, "cpu", weights_only=True, mmap=True)
            return {name: partial(tensors.get, name) for name in tensors}
        with safe_open(path, "pt") as file:
            return {name: partial(_map_tensor, path, name) for name in file.keys()}  # noqa: SIM118
    except Exception as error:  # neither library has one class for a bad file
        raise InputError(f"Cannot read the weights in {path}: {in_one_line(error)}") from None


def _all_readers(folder: Path) -> dict[str, Callable[[], Tensor]]:
    return {_plain_name(name): read for path in _weight_files(folder) for name, read in _readers(path).items()}


def has_own_head(folder: Path) -> bool:
    """Tell whether the files hold an output layer that differs from the embedding. transformers then keeps both."""
    readers = _all_readers(folder)
    names = [f"{module}.weight" for module in (*_EMBEDDINGS, "lm_head")]
    stored = [readers[name]() for name in names if name in readers]
    return len(stored) == 2 and not torch.equal(stored[0], stored[1].to(stored[0].dtype))


def prediction_layers_in(folder: Path) -> int:
    """Count the multi-token prediction layers that a folder's files hold."""
    return sum(name.endswith(".eh_proj.weight") for name in _all_readers(folder))


def _top_module(name: str) -> str:
    return name.partition(".")[0]


def passed_over_in(folder: Path) -> list[str]:
    """Describe the modules in a folder's files that loading leaves out, as in "mtp.* (multi-token prediction)"."""
    modules = set(map(_top_module, _all_readers(folder)))
    return [f"{module}.* ({purpose})" for module, purpose in _PASSED_OVER.items() if module in modules]


def _read(readers: dict[str, Callable[[], Tensor]], name: str, expert: int | None, quantization: Json) -> Tensor:
    """Read a tensor, or one expert's part of it, and dequantize it if it is stored in MXFP4 or FP8."""

    def part(ending: str = "") -> Tensor:
        return readers[name + ending]() if expert is None else readers[name + ending]()[expert]

    if f"{name}_blocks" in readers:
        return from_mxfp4(part("_blocks"), part("_scales"))
    if f"{name}_scale_inv" in readers:
        return from_fp8(part(), part("_scale_inv"), quantization.get("weight_block_size"))
    return part()


def _check_names(folder: Path, shape: Shape, held: set[str], expected: set[str]) -> None:
    """Refuse files that lack some of the model's tensors, or hold tensors for which the model has no place."""
    unused_depths = range(shape.prediction_layers, prediction_layers_in(folder))
    unused_layers = tuple(f"layers.{shape.layers + depth}." for depth in unused_depths)
    spare = {name for name in held - expected if not name.startswith(unused_layers)}
    if shape.tied_embeddings:
        spare.discard("lm_head.weight")
    for names, fault in ((expected - held, "lacks"), (spare, "has weights that the model lacks:")):
        if names:
            more = ", ..." if len(names) > _NAMES_SHOWN else ""
            raise InputError(f"{folder} {fault} {', '.join(sorted(names)[:_NAMES_SHOWN])}{more}.")


def _expected_tensors(folder: Path, shape: Shape, hf_config: Json, names: Iterable[str]) -> dict[str, Stored]:
    """Return the tensors that the model needs, by plain name, after checking them against the files' `names`."""
    of_text_model = [name for name in names if _top_module(name) not in _PASSED_OVER]
    held = {_OF_QUANTIZED.sub("", name) for name in of_text_model if not _NOT_NEEDED.fullmatch(name)}
    is_fused = any(name.endswith("experts.down_proj") for name in held)
    tensors = stored_tensors(text_model(hf_config)["model_type"], shape, is_fused)
    expected = {_plain_name(stored.name): stored for stored in tensors}
    _check_names(folder, shape, held, set(expected))
    return expected


@torch.no_grad()
def load_pretrained(folder: Path, shape: Shape, views: list[NamedView]) -> None:
    """Fill this rank's views, the regions of named tensors that it stores, from a Hugging Face folder's weights."""
    readers = _all_readers(folder)
    hf_config = read_json(folder / "config.json")
    expected = _expected_tensors(folder, shape, hf_config, readers)
    places = {}  # our name: the file's tensor that holds it, and its index among that tensor's parts
    for name, stored in expected.items():
        for index, part in enumerate(stored.parts):
            places[part.name] = name, index

    old_rows = text_model(hf_config).get("vocab_size", shape.vocab)
    for view in views:
        region = view.region
        if region.name not in places:
            raise InputError(f"{folder} has no weights for {region.name}.")
        name, index = places[region.name]
        stored = expected[name]
        expert = index // stored.stacked if stored.experts else None
        tensor = _read(readers, name, expert, hf_config.get("quantization_config") or {})
        needed = stored.shape[1:] if stored.experts else stored.shape
        grows = region.name in TABLES and old_rows < shape.vocab
        if grows:
            needed = (old_rows, shape.hidden)
        if tensor.shape != needed:
            raise InputError(f"{folder}: {name} is {tuple(tensor.shape)}, and the model needs {needed}.")
        if grows:
            copy_grown(tensor, view)
        else:
            view.tensor.copy_(stored.take(tensor, index)[region.slices])
