"""The layout keys on which NeoX's loss, its routing and its checkpoints depend."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardsmith.architecture.holds import Hold, as_they_are
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.values import flatten
from shardsmith.trainers.common.holding import MASKED_MEAN, Checkpoint, checkpoint_path, layout_in_files
from shardsmith.trainers.deepspeed import checkpoints as deepspeed
from shardsmith.trainers.deepspeed.ties import engine_ties


def ties_of(config: Config, settings: Mapping[str, Any]) -> Iterator[Hold]:
    own = Layout.of(config)
    is_by_token = settings.get("moe_router_type") == "topk" and settings.get("moe_type") != "deepspeed"
    if config.model.experts and not is_by_token:
        keys = (
            ["micro_batch", "sequence_parallel", "tp"]
            if own.sequence_parallel
            else ["micro_batch", "sequence_parallel"]
        )
        yield Hold(as_they_are(own, *keys), "NeoX routes the tokens of one micro batch on one rank together")
    masks = {
        "eod_mask_loss": config.data.mask_eod_loss,
        "train_label_data_paths": settings.get("train_label_data_paths"),
        "pack_impl": settings.get("pack_impl", "packed") != "packed",
    }
    if masking := [name for name, is_on in masks.items() if is_on]:
        yield Hold(as_they_are(own, "micro_batch"), f"with {masking[0]}, {MASKED_MEAN}")
    yield from engine_ties(config, own, splits_tensors=True)


def checkpoint_of(layout: Mapping[str, Any], has_optimizer: bool = True) -> Checkpoint:
    """What a job with those layout keys saves."""
    return deepspeed.engine_checkpoint(layout, ["tp", "pp"], has_optimizer=has_optimizer)


def find_checkpoint(config: AnyConfig, settings: Mapping[str, Any]) -> Checkpoint | None:
    if not settings.get("load"):
        return None
    folder = checkpoint_path(config, settings["load"])
    if deepspeed.is_universal(folder) and flatten(dict(settings)).get(deepspeed.LOAD_UNIVERSAL):
        return Checkpoint({}, "", folder)
    if not deepspeed.is_saved(folder):
        return None
    layout = layout_in_files(config)
    if settings.get("finetune") or settings.get("no_load_optim"):
        return checkpoint_of(layout, has_optimizer=False)._replace(folder=folder)
    saved = deepspeed.read_saved(folder)
    layout |= saved.layout
    if tp := saved.args.get("model_parallel_size"):
        layout |= {"tp": tp, "pp": max(1, saved.model_ranks // tp)}
    return checkpoint_of(layout)._replace(folder=folder)
