"""What makes a run the same run. A checkpoint stores it, and a resume compares it."""

import json
from typing import Any

from shardsmith.config.job import Source
from shardsmith.config.settings import Config
from shardsmith.config.shape import Shape
from shardsmith.data.sources import fingerprint
from shardsmith.errors import InputError

# These are in a model's shape, yet the stored weights stay valid when they change.
_SOFT_SHAPE_KEYS = {
    "seq_len": "data.seq_len",
    "dropout": "model.dropout",
    "attention_dropout": "model.attention_dropout",
    "balance_loss": "model.balance_loss",
}
_RECIPE_KEYS = (
    *("data.tokenizer", "data.split", "data.eod_id", "data.mask_documents", "data.mask_eod_loss"),
    *("train.seed", "train.global_batch", "train.rampup_batch", "train.clip_grad"),
)


def identify(config: Config, sources: list[Source] | None) -> dict[str, dict[str, Any]]:
    """`model` must never change; `recipe` may, when the user says so. Values are as JSON gives them back.

    With `sources` None, the data is left out.
    """
    shape = Shape.of(config).plain()
    recipe = {key: shape.pop(field) for field, key in _SOFT_SHAPE_KEYS.items()}
    recipe |= json.loads(json.dumps({key: config.value(key) for key in _RECIPE_KEYS}))
    recipe |= {f"optimizer.{key}": value for key, value in config.optimizer.model_dump(mode="json").items()}
    if sources is not None:
        recipe["data.paths and data.weights (fingerprint)"] = fingerprint(sources) if sources else "synthetic"
    del shape["init_std"], shape["residual_init_std"]
    if config.model.positions != "learned":
        del shape["max_positions"]
    return {"model": {f"model.{key}": value for key, value in shape.items()}, "recipe": recipe}


def _differences(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    return [
        f"  {key}: {old} in the checkpoint, {now[key]} now" for key, old in saved.items() if now.get(key, old) != old
    ]


def check_same_run(saved: dict[str, Any], now: dict[str, Any], checkpoint: str, allow_changes: bool) -> list[str]:
    """Returns the differences that were allowed."""
    if differences := _differences(saved["model"], now["model"]):
        raise InputError("\n".join([f"{checkpoint} holds a different model:", *differences, "Choose a new run.dir."]))
    differences = _differences(saved["recipe"], now["recipe"])
    if differences and not allow_changes:
        remedy = "Pass --allow-changes to go on with the new settings, or choose a new run.dir."
        raise InputError("\n".join([f"{checkpoint} was trained with other settings:", *differences, remedy]))
    return differences
