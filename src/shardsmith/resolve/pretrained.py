"""What only a published model's weights, or transformers itself, can say of it. `plan` goes by its config.json."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from shardsmith.config.model import ModelSettings
from shardsmith.config.settings import Config
from shardsmith.data.tokenizers import TokenizerChoice
from shardsmith.errors import InputError
from shardsmith.huggingface.hub import read_json
from shardsmith.huggingface.kinds import text_model
from shardsmith.huggingface.reading import ROTARY_KEYS, model_of
from shardsmith.launch.launcher import WORKER
from shardsmith.resolve.data import with_document_length
from shardsmith.resolve.devices import AnyLauncher
from shardsmith.resolve.resolving import ResolvedModel, predictor_for
from shardsmith.resolve.vocabulary import check_growth

log = logging.getLogger(__name__)


def as_stored(resolved: ResolvedModel, folder: Path, launcher: AnyLauncher) -> ResolvedModel:
    """Return the job with the model that transformers would build from `folder`, but for the user's own changes.

    `folder` has the published weights. A rank looks at them, and finds four things that config.json does not settle:
    which stored modules our model has no place for, whether the layers for multi-token prediction are stored, whether
    an output layer that should be tied to the embedding differs from it, and which defaults transformers gives to the
    scaling of rotary positions.
    """
    config = resolved.config
    request = {
        "is_tied": config.model.tied_embeddings,
        "has_scaling": bool(config.model.rotary_scaling),
        "prediction_layers": bool(config.model.prediction_layers),
        "folder": str(folder),
    }
    findings = launcher.run(f"{WORKER}:look_at_pretrained", request)[0]
    if passed_over := ", ".join(findings["passed_over"]):
        log.warning("%s has weights that are neither trained nor exported: %s.", config.model.from_hf, passed_over)
    if findings["prediction_layers"] < config.model.prediction_layers:
        log.warning("%s lacks the weights of its multi-token prediction, so it loads without.", config.model.from_hf)
        config = config.updated(model={"prediction_layers": findings["prediction_layers"]})
    if findings["has_own_head"]:
        log.info("%s stores an output layer that differs from its embedding, so they stay apart.", config.model.from_hf)
        config = config.updated(model={"tied_embeddings": False})
    if findings["rope_parameters"]:
        config = _with_rotary_of_transformers(config, folder, findings)
    old_rows = text_model(read_json(folder / "config.json")).get("vocab_size")
    if old_rows:
        check_growth(config, old_rows, TokenizerChoice(name=str(config.model.from_hf)))
    predictor = predictor_for(with_document_length(config, resolved.sources), resolved.device)
    return replace(resolved, config=config, predictor=predictor)


def _with_rotary_of_transformers(config: Config, folder: Path, findings: dict[str, Any]) -> Config:
    """Take the rotary settings as transformers completes them, except those that the user has changed."""
    config_json = text_model(read_json(folder / "config.json"))
    without_rotary = {key: value for key, value in config_json.items() if key not in ("rope_scaling", "rope_theta")}
    try:
        as_written = ModelSettings(**model_of(config_json))
        as_completed = ModelSettings(**model_of(without_rotary | findings))
    except ValueError as error:
        raise InputError(f"model.from_hf = {config.model.from_hf!r} cannot be used: {error}.") from None
    unchanged_keys = [key for key in ROTARY_KEYS if getattr(config.model, key) == getattr(as_written, key)]
    return config.updated(model={key: getattr(as_completed, key) for key in unchanged_keys})
