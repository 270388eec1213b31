"""`config export`, and what to know before using its result."""

import logging
from pathlib import Path
from typing import Any

from shardsmith.architecture.rules import Workload, violations
from shardsmith.architecture.shape import Shape
from shardsmith.config.effects import NOT_EXPORTED, keys_with
from shardsmith.config.layout import Layout, spelled
from shardsmith.config.learning_rate import decay_end, plateau_end
from shardsmith.config.secrets import refuse_secrets_in, secrets_of
from shardsmith.config.settings import AnyConfig, Config
from shardsmith.config.validation import complete
from shardsmith.config.values import flatten
from shardsmith.data.tokenizers import TokenizerChoice, load_tokenizer, with_vocabulary
from shardsmith.errors import InputError
from shardsmith.trainers.common.fidelity import comparable_model, is_same
from shardsmith.trainers.common.trainer import Dialect, Files, Trainer
from shardsmith.trainers.loading import add_file, draft_of, tell_of_import
from shardsmith.trainers.registry import DIALECTS, TRAINERS

log = logging.getLogger(__name__)

# Besides the model, which each trainer checks before it starts.
_DECIDE_LEARNING = ("train.z_loss", "optimizer.name", "optimizer.schedule", "data.mask_documents", "data.mask_eod_loss")


def export_config(config: AnyConfig, name: str, path: Path, is_winner: bool = False) -> dict[Path, str]:
    """Return the text of each file, the one at `path` first. A setting that would not read back is named."""
    if (dialect := DIALECTS.get(name)) is None:
        raise InputError(f"{name!r} is not a dialect that Shardsmith writes. Choose one of {', '.join(DIALECTS)}.")
    if config.run.plugins:
        raise config.blame("run.plugins", f"cannot be told to {name}. Only Shardsmith's trainer runs plug-ins.")
    tell_of_import(config, None)
    if isinstance(config, Config):
        config = with_vocabulary(config)
        if not is_winner:
            _check_end_of_documents(config, dialect)
    _reader_of(config, dialect).check_settings(config)
    layout = None if _says_it_already(config, dialect) else layout_for(config, dialect)
    files = dialect.write(config, layout, path, secrets={})  # without them, it could not be read back
    read_back = _read_back(config, files, dialect)
    # A winner's switch was the search's own, and a script that takes a JSON stops as it sees fit.
    needs_switch = config.run.kill_switch and not is_winner and not "run.".startswith(dialect.leaves_to_script)
    if needs_switch and not read_back.run.kill_switch:
        raise config.blame("run.kill_switch", f"cannot be told to {name}, which has none. Pass run.kill_switch=null.")
    if lost := _lost_settings(config, read_back, dialect):
        log.warning("The %s form cannot say: %s.", name, ", ".join(lost))
    if config.backend.lacking and not (config._imported and config._imported.kind == dialect.kind):
        log.warning("The %s form leaves out: %s.", name, ", ".join(config.backend.lacking))
    for sentence in dialect.remarks(config, layout):
        log.warning("%s", sentence)
    if layout and (warning := checkpoint_warning(config, layout)):
        log.warning("%s", warning)
    env = {key: config._references.get((f"backend.env.{key}", one), one) for key, one in config.backend.env.items()}
    secrets = secrets_of(config)
    files = dialect.write(config.updated(backend={"env": env}), layout, path, secrets)
    for file, text in files.items():
        refuse_secrets_in(text, secrets, str(file))
    return files


def refuse_to_train_otherwise(config: AnyConfig, layout: Layout) -> None:
    """Refuse to train with another trainer whose files would lack a setting that decides what is learned."""
    if (dialect := DIALECTS.get(config.backend.kind)) is None:  # any command has only its own template
        return
    path = Path(f"job{dialect.suffix_for(config)}")
    files = dialect.write(config, layout, path, secrets={})
    try:
        told = _comparable(_read_back(config, files, dialect))
    except InputError:  # a job that only its own trainer can read is for that trainer to judge
        return
    wanted = _comparable(config)
    for key in _DECIDE_LEARNING:
        if key in wanted and key in told and wanted[key] != told[key] and not key.startswith(dialect.leaves_to_script):
            problem = f"cannot be told to {dialect.name}, which would train with {told[key]}."
            raise config.blame(key, f"{problem} Change it, or pass backend.kind=native, for Shardsmith's trainer.")


def _says_it_already(config: AnyConfig, dialect: Dialect) -> bool:
    """Whether the files to be written back hold the config's layout and batch."""
    if (imported := config._imported) is None or imported.dialect != dialect.name or config.tune.chosen:
        return False
    is_as_read = all(imported.values.get(f"layout.{key}") == value for key, value in config.layout)
    is_as_read &= imported.values.get("optimizer.state_precision", "fp32") == config.optimizer.state_precision
    if isinstance(config, Config) and (config.layout.pp or 1) > 1:  # the files place the layers that they had
        is_as_read &= imported.values.get("model.layers") == config.model.layers
    return is_as_read and imported.values.get("train.global_batch") in (None, config.train.global_batch)


def layout_for(config: AnyConfig, dialect: Dialect) -> Layout:
    """The config's own, with the plainest value for each key that it leaves out."""
    layout, given = Layout.of(config), config.layout.model_dump()
    if given["dp"] is None:
        if config.cluster.devices_per_node is None and dialect.needs_devices:
            raise config.blame("cluster.devices_per_node", "is needed to work out the accumulation. Set it.")
        layout = layout._replace(dp=max(1, config.num_devices // layout.num_devices))
    if left_out := [key for key in ("micro_batch", "zero") if given[key] is None]:
        log.info("The config has no %s, so this is %s. `shardsmith plan -o` chooses.", " or ".join(left_out), layout)
    if isinstance(config, Config):
        devices = config.num_devices if config.cluster.devices_per_node else layout.num_devices
        work = Workload.of(config, _reader_of(config, dialect))._replace(num_devices=devices)
        for key, rule in violations(layout, work):
            raise config.blame(f"layout.{key}", f"cannot be written for {dialect.name}: {rule}.")
    elif config.train.global_batch % (layout.dp * layout.micro_batch):
        raise config.blame("layout.micro_batch", f"times dp = {layout.dp} must divide train.global_batch.")
    return layout


def _comparable_schedule(config: Config) -> dict[str, Any]:
    """Return the schedule's turning points in one spelling, since several settings can give the same rates."""
    is_wsd = config.optimizer.schedule == "wsd"
    peak_end = plateau_end(config) if is_wsd else config.optimizer.warmup_steps
    return {
        "optimizer.decay_steps": round(max(decay_end(config), peak_end + 1)),
        "optimizer.decay_start": round(peak_end) if is_wsd else None,
        "optimizer.wsd_decay_fraction": None,
    }


def _comparable(config: AnyConfig) -> dict[str, Any]:
    values = flatten(config.model_dump(mode="json", include={"train", "optimizer", "layout", "data"}))
    if (layout := Layout.of(config)).expert_parts == layout.tp:
        values["layout.expert_tp"] = None
    values["run.init_from"] = config.run.init_from
    values["guard.enabled"] = config.guard.enabled
    if isinstance(config, Config):
        values["model.from_hf"] = config.model.pretrained
        values["run.eval_batches"] = config.run.eval_batches * bool(config.run.eval_every)
        values["data.split"] = [*config.data.split, 0, 0][:3]
    values["optimizer.decay_steps"] = config.optimizer.decay_steps or config.train.steps
    if isinstance(config, Config):
        values |= _comparable_schedule(config)
    without_effect = {
        "train.loss_scale train.loss_scale_window": config.train.precision != "fp16",
        "optimizer.wsd_decay_fraction optimizer.decay_start optimizer.wsd_decay_style": config.optimizer.schedule
        != "wsd",
        "optimizer.decay_steps optimizer.min_lr": config.optimizer.schedule == "constant",
        "optimizer.decay_steps": config.optimizer.schedule == "inverse_sqrt",
        "layout.dp": True,
        " ".join(keys_with(NOT_EXPORTED, Config)): True,
        "layout.stage_split": True,  # the rules have refused one that cannot be said, and the usual one reads as none
        " ".join(f"optimizer.{key}" for key in config.optimizer.unused_keys): True,
    }
    ignored = {key for keys, holds in without_effect.items() if holds for key in keys.split()}
    model = comparable_model(Shape.of(config)) if isinstance(config, Config) else {}
    values = {key: value for key, value in values.items() if key not in ignored and value is not None}
    return values | {f"model.{key}": value for key, value in model.items()}


def _read_back(config: AnyConfig, files: dict[Path, str], dialect: Dialect) -> AnyConfig:
    again = Files()
    for number, text in enumerate(files.values()):
        add_file(again, text, f"export {number}{dialect.suffix_for(config)}")
    again.layers.append(("", {"cluster": config.cluster.model_dump()} | dialect.needed_to_read(config)))
    return complete(draft_of(again, []))


def _check_end_of_documents(config: Config, dialect: Dialect) -> None:
    """Refuse an end token other than the named tokenizer's own, by which another trainer masks."""
    data = config.data
    is_used = data.mask_documents or data.mask_eod_loss
    if data.eod_id is None or not is_used or data.tokenizer == "bytes" or "data.".startswith(dialect.leaves_to_script):
        return
    if config._imported and config._imported.values.get("data.eod_id") == data.eod_id:
        return
    if (own := load_tokenizer(TokenizerChoice.of(data)).eod_id) != data.eod_id:
        problem = f"cannot be told to {dialect.name}, which ends documents with the tokenizer's own id, {own}."
        raise config.blame("data.eod_id", problem)


def _lost_settings(config: AnyConfig, read_back: AnyConfig, dialect: Dialect) -> list[str]:
    before, after = _comparable(config), _comparable(read_back)

    def is_kept(key: str) -> bool:
        return is_same(before[key], after.get(key, Layout._field_defaults.get(key.removeprefix("layout."))))

    before = {key: value for key, value in before.items() if not key.startswith(dialect.leaves_to_script)}
    differences = [why for key, why in read_back.backend.lacking.items() if key not in config.backend.lacking]
    return [f"{key} = {before[key]}" for key in before if not is_kept(key)] + [
        f"the same ({why})" for why in differences
    ]


def _reader_of(config: AnyConfig, dialect: Dialect) -> Trainer:
    return TRAINERS[dialect.kind].variant(config, dialect)


def checkpoint_warning(config: AnyConfig, layout: Layout) -> str | None:
    """Whether the trainer that the files are for can load, in this layout, what it saved in theirs."""
    if not (imported := config._imported) or not imported.dialect:
        return None
    trainer = TRAINERS[imported.values["backend.kind"]].variant(config)
    checkpoint = trainer.find_checkpoint(config) or trainer.checkpoint_of(config, trainer.own_layout(config))
    if not checkpoint or not (keys := checkpoint.as_hold().broken_keys(layout)):
        return None
    before = {key: " or ".join(map(spelled, values)) for key, values in checkpoint.values.items()}
    changed = ", ".join(f"{key} {before[key]} to {spelled(getattr(layout, key))}" for key in keys)
    what = f"its checkpoint in {checkpoint.folder}" if checkpoint.folder else "what it saves in the job's own layout"
    return f"This changes {changed}, so {trainer.name} cannot resume from {what}. {checkpoint.conversion}"
