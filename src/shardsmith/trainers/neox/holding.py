"""The layout keys on which NeoX's loss, its routing and its checkpoints depend."""

from collections.abc import Iterator, Mapping
from typing import Any

from shardsmith.architecture.holds import Hold, held_at_current_values
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.values import flatten
from shardsmith.trainers.common.holding import MASKED_MEAN, ForeignCheckpoint, checkpoint_path, layout_in_files
from shardsmith.trainers.deepspeed import checkpoints as deepspeed
from shardsmith.trainers.deepspeed.ties import engine_ties
from shardsmith.trainers.neox import tables


def ties_of(config: Config, settings: Mapping[str, Any]) -> Iterator[Hold]:
    """Yield a hold for each of NeoX's settings that makes what the job learns depend on the layout."""
    own_layout = Layout.of(config)
    routes_each_token_alone = settings.get("moe_router_type") == "topk" and settings.get("moe_type") != "deepspeed"
    if config.model.experts and not routes_each_token_alone:
        keys = ["micro_batch", "sequence_parallel"]
        if own_layout.sequence_parallel:  # tp then decides which tokens a rank has
            keys.append("tp")
        cause = "NeoX routes the tokens of one micro batch on one rank together"
        yield Hold(values=held_at_current_values(own_layout, *keys), cause=cause)
    if masking_key := _key_that_masks_loss(config, settings):
        yield Hold(values=held_at_current_values(own_layout, "micro_batch"), cause=f"with {masking_key}, {MASKED_MEAN}")
    yield from engine_ties(config, own_layout, splits_tensors=True)


def _key_that_masks_loss(config: Config, settings: Mapping[str, Any]) -> str | None:
    """Name the first of NeoX's keys that leaves some tokens out of the loss, if there is one."""
    if config.data.mask_eod_loss:
        return tables.SETTINGS["data.mask_eod_loss"].name
    if settings.get("train_label_data_paths"):
        return "train_label_data_paths"
    if settings.get("pack_impl", "packed") != "packed":
        return "pack_impl"
    return None


def checkpoint_of(layout: Mapping[str, Any], has_optimizer: bool = True) -> ForeignCheckpoint:
    """Return what it takes to load the checkpoint that a job saves with these layout keys."""
    return deepspeed.engine_checkpoint(layout, ["tp", "pp"], has_optimizer=has_optimizer)


def find_checkpoint(config: AnyConfig, settings: Mapping[str, Any]) -> ForeignCheckpoint | None:
    """Return what it takes to load the checkpoint in NeoX's `load` folder, or None if there is none."""
    if not settings.get("load"):
        return None
    folder = checkpoint_path(config, settings["load"])
    if deepspeed.is_universal(folder) and flatten(dict(settings)).get(deepspeed.LOAD_UNIVERSAL):
        return ForeignCheckpoint(values={}, conversion="", folder=folder)
    if not deepspeed.is_saved(folder):
        return None
    layout = layout_in_files(config)
    if settings.get("finetune") or settings.get("no_load_optim"):
        return checkpoint_of(layout, has_optimizer=False)._replace(folder=folder)
    saved = deepspeed.read_saved(folder)
    layout |= saved.layout
    if tp := saved.args.get(tables.TP.name):
        layout |= {"tp": tp, "pp": max(1, saved.model_ranks // tp)}
    return checkpoint_of(layout)._replace(folder=folder)
