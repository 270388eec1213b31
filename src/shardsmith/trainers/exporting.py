"""`config export`: writes a job in another trainer's dialect, and reads that back to find what it would lose."""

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
from shardsmith.trainers.common.masked_data import refuse_conversations
from shardsmith.trainers.common.trainer import Dialect, Files, Trainer
from shardsmith.trainers.loading import add_file, draft_of, log_import_notes
from shardsmith.trainers.registry import DIALECTS, TRAINERS

log = logging.getLogger(__name__)

# The settings that decide what is learned, besides the model, which each trainer checks before it starts.
_DECIDE_LEARNING = ("train.z_loss", "optimizer.name", "optimizer.schedule", "data.mask_documents", "data.mask_eod_loss")


def export_config(config: AnyConfig, name: str, path: Path, is_winner: bool = False) -> dict[Path, str]:
    """Return the text of each file of a job in the dialect `name`, with the file at `path` first.

    A setting that would not read back is named in a warning. `is_winner` marks the result of a search.
    """
    dialect = DIALECTS.get(name)
    if dialect is None:
        raise InputError(f"{name!r} is not a dialect that Shardsmith writes. Choose one of {', '.join(DIALECTS)}.")
    if config.run.plugins:
        raise config.blame("run.plugins", f"cannot be told to {name}. Only Shardsmith's trainer runs plug-ins.")
    log_import_notes(config, None)
    if isinstance(config, Config):
        config = with_vocabulary(config)
        if not is_winner:
            _check_end_of_documents(config, dialect)
    trainer = _trainer_reading(dialect, config)
    trainer.check_settings(config)
    if not is_winner and not trainer.runs_in_our_ranks:
        refuse_conversations(config, trainer.name)
    layout = None if _files_hold_layout(config, dialect) else layout_for(config, dialect)

    # This first copy keeps its secrets, since without them it could not be read back.
    texts = dialect.write(config, layout, path, secrets={})
    read_back = _read_back(config, texts, dialect) if dialect.can_be_read_back else config
    # A winner's switch was the search's own, and a script that takes a JSON stops as it sees fit.
    needs_switch = config.run.kill_switch and not is_winner and not dialect.is_left_to_script("run.")
    if needs_switch and not read_back.run.kill_switch:
        raise config.blame("run.kill_switch", f"cannot be told to {name}, which has none. Pass run.kill_switch=null.")
    _warn_of_differences(config, read_back, dialect, layout)
    return _write_without_secrets(config, dialect, layout, path)


def _warn_of_differences(config: AnyConfig, read_back: AnyConfig, dialect: Dialect, layout: Layout | None) -> None:
    """Warn of what the exported files lose or leave out, and of whatever else to know before using them."""
    if lost := _lost_settings(config, read_back, dialect):
        log.warning("The %s form cannot say: %s.", dialect.name, ", ".join(lost))
    is_for_original_trainer = config._imported and config._imported.kind == dialect.kind
    if config.backend.lacking and not is_for_original_trainer:
        log.warning("The %s form leaves out: %s.", dialect.name, ", ".join(config.backend.lacking))
    for sentence in dialect.remarks(config, layout):
        log.warning("%s", sentence)
    if layout and (warning := checkpoint_warning(config, layout)):
        log.warning("%s", warning)


def _write_without_secrets(config: AnyConfig, dialect: Dialect, layout: Layout | None, path: Path) -> dict[Path, str]:
    """Return the text of each file, in which secrets and references to the environment are left to the shell."""
    env = {
        name: config._references.get((f"backend.env.{name}", value), value)
        for name, value in config.backend.env.items()
    }
    secrets = secrets_of(config)
    files = dialect.write(config.updated(backend={"env": env}), layout, path, secrets)
    for file, text in files.items():
        refuse_secrets_in(text, secrets, str(file))
    return files


def refuse_to_train_otherwise(config: AnyConfig, layout: Layout) -> None:
    """Refuse to train with another trainer whose files would lack a setting that decides what is learned."""
    dialect = DIALECTS.get(config.backend.kind)
    if dialect is None or not dialect.can_be_read_back:  # the user's own command or script decides what is learned
        return
    path = Path(f"job{dialect.suffix_for(config)}")
    files = dialect.write(config, layout, path, secrets={})
    try:
        told = _comparable(_read_back(config, files, dialect))
    except InputError:  # a job that only its own trainer can read is for that trainer to judge
        return
    wanted = _comparable(config)
    for key in _DECIDE_LEARNING:
        if key in wanted and key in told and wanted[key] != told[key] and not dialect.is_left_to_script(key):
            problem = f"cannot be told to {dialect.name}, which would train with {told[key]}."
            raise config.blame(key, f"{problem} Change it, or pass backend.kind=native, for Shardsmith's trainer.")


def _files_hold_layout(config: AnyConfig, dialect: Dialect) -> bool:
    """Return whether the config came in this dialect, from files that still hold its layout and its batch.

    If so, the export leaves their layout as the user typed it. Otherwise it writes one out.
    """
    imported = config._imported
    if imported is None or imported.dialect != dialect.name or config.tune.chosen:
        return False
    as_read = imported.values
    if any(as_read.get(f"layout.{key}") != value for key, value in config.layout):
        return False
    if as_read.get("optimizer.state_precision", "fp32") != config.optimizer.state_precision:
        return False
    has_pipeline = (config.layout.pp or 1) > 1
    if isinstance(config, Config) and has_pipeline and as_read.get("model.layers") != config.model.layers:
        return False  # the files place the layers that they had
    return as_read.get("train.global_batch") in (None, config.train.global_batch)


def layout_for(config: AnyConfig, dialect: Dialect) -> Layout:
    """Return the config's layout, with the plainest value for each open key. Refuse one that the dialect cannot run."""
    layout = Layout.of(config)
    if config.layout.dp is None:
        if config.cluster.devices_per_node is None and dialect.needs_devices:
            raise config.blame("cluster.devices_per_node", "is needed to work out the accumulation. Set it.")
        layout = layout._replace(dp=max(1, config.num_devices // layout.num_devices))
    if left_out := [key for key in ("micro_batch", "zero") if getattr(config.layout, key) is None]:
        log.info("The config has no %s, so this is %s. `shardsmith plan -o` chooses.", " or ".join(left_out), layout)
    if isinstance(config, Config):
        num_devices = config.num_devices if config.cluster.devices_per_node else layout.num_devices
        work = Workload.of(config, _trainer_reading(dialect, config))._replace(num_devices=num_devices)
        for key, rule in violations(layout, work):
            raise config.blame(f"layout.{key}", f"cannot be written for {dialect.name}: {rule}.")
    elif config.train.global_batch % (layout.dp * layout.micro_batch):
        raise config.blame("layout.micro_batch", f"times dp = {layout.dp} must divide train.global_batch.")
    return layout


def _comparable(config: AnyConfig) -> dict[str, Any]:
    """Return the settings that have an effect, each in one spelling, so that two configs of one job compare equal."""
    values = flatten(config.model_dump(mode="json", include={"train", "optimizer", "layout", "data"}))
    layout = Layout.of(config)
    if layout.expert_parts == layout.tp:
        values["layout.expert_tp"] = None
    values["run.init_from"] = config.run.init_from
    values["guard.enabled"] = config.guard.enabled
    values["optimizer.decay_steps"] = config.optimizer.decay_steps or config.train.steps
    model = {}
    if isinstance(config, Config):
        values["model.from_hf"] = config.model.pretrained
        values["run.eval_batches"] = config.run.eval_batches if config.run.eval_every else 0
        values["data.split"] = [*config.data.split, 0, 0][:3]  # training, validation and test
        values |= _comparable_schedule(config)
        model = comparable_model(Shape.of(config))
    ignored_keys = _keys_not_compared(config)
    values = {key: value for key, value in values.items() if key not in ignored_keys and value is not None}
    return values | {f"model.{key}": value for key, value in model.items()}


def _comparable_schedule(config: Config) -> dict[str, Any]:
    """Return the schedule's turning points in one spelling, since several settings can give the same rates."""
    is_wsd = config.optimizer.schedule == "wsd"
    peak_end = plateau_end(config) if is_wsd else config.optimizer.warmup_steps
    return {
        "optimizer.decay_steps": round(max(decay_end(config), peak_end + 1)),
        "optimizer.decay_start": round(peak_end) if is_wsd else None,
        "optimizer.wsd_decay_fraction": None,
    }


def _keys_not_compared(config: AnyConfig) -> set[str]:
    """Return the keys that no export is expected to keep, and those that have no effect in this config."""
    keys = set(keys_with(NOT_EXPORTED, Config))
    keys.add("layout.dp")
    keys.add("layout.stage_split")  # the rules have refused one that cannot be said, and the usual one reads as none
    keys |= {f"optimizer.{key}" for key in config.optimizer.unused_keys}
    if config.train.precision != "fp16":
        keys |= {"train.loss_scale", "train.loss_scale_window"}
    schedule = config.optimizer.schedule
    if schedule != "wsd":
        keys |= {"optimizer.wsd_decay_fraction", "optimizer.decay_start", "optimizer.wsd_decay_style"}
    if schedule == "constant":
        keys |= {"optimizer.decay_steps", "optimizer.min_lr"}
    if schedule == "inverse_sqrt":
        keys.add("optimizer.decay_steps")
    return keys


def _read_back(config: AnyConfig, texts: dict[Path, str], dialect: Dialect) -> AnyConfig:
    """Load the exported texts of a config, as if a user had given them for the same cluster."""
    files = Files()
    for number, (path, text) in enumerate(texts.items()):
        if number > 0 and path.suffix == ".py":
            files.generated_modules.append(text)
        else:
            add_file(files, text, f"export {number}{dialect.suffix_for(config)}")
    files.layers.append(("", {"cluster": config.cluster.model_dump()} | dialect.needed_to_read(config)))
    return complete(draft_of(files, []))


def _check_end_of_documents(config: Config, dialect: Dialect) -> None:
    """Refuse an end token other than the named tokenizer's own, by which another trainer masks."""
    data = config.data
    is_used = data.mask_documents or data.mask_eod_loss
    if data.eod_id is None or not is_used or data.tokenizer == "bytes" or dialect.is_left_to_script("data."):
        return
    if config._imported and config._imported.values.get("data.eod_id") == data.eod_id:
        return
    tokenizers_id = load_tokenizer(TokenizerChoice.of(data)).eod_id
    if tokenizers_id != data.eod_id:
        problem = (
            f"cannot be told to {dialect.name}, which ends documents with the tokenizer's own id, {tokenizers_id}."
        )
        raise config.blame("data.eod_id", problem)


def _lost_settings(config: AnyConfig, read_back: AnyConfig, dialect: Dialect) -> list[str]:
    """Describe each setting that the exported files read back otherwise, and each difference that they add."""
    before = _comparable(config)
    after = _comparable(read_back)
    lost = []
    for key, value in before.items():
        default = Layout._field_defaults.get(key.removeprefix("layout."))
        if not dialect.is_left_to_script(key) and not is_same(value, after.get(key, default)):
            lost.append(f"{key} = {value}")
    for key, reason in read_back.backend.lacking.items():
        if key not in config.backend.lacking:
            # This completes "The ... form cannot say:", for files that would turn on something that the config lacks.
            lost.append(f"the same ({reason})")
    return lost


def _trainer_reading(dialect: Dialect, config: AnyConfig) -> Trainer:
    """Return the trainer that would read this config once it is written in `dialect`."""
    return TRAINERS[dialect.kind].variant(config, dialect)


def checkpoint_warning(config: AnyConfig, layout: Layout) -> str | None:
    """Return a warning if an imported job's trainer could not load, in this layout, what it saves in the job's own."""
    imported = config._imported
    if not imported or not imported.dialect:
        return None
    trainer = TRAINERS[imported.values["backend.kind"]].variant(config)
    checkpoint = trainer.find_checkpoint(config) or trainer.checkpoint_of(config, trainer.own_layout(config))
    if not checkpoint:
        return None
    changes = []
    for key in checkpoint.as_hold().broken_keys(layout):
        loadable = " or ".join(map(spelled, checkpoint.values[key]))
        changes.append(f"{key} {loadable} to {spelled(getattr(layout, key))}")
    if not changes:
        return None
    what = f"its checkpoint in {checkpoint.folder}" if checkpoint.folder else "what it saves in the job's own layout"
    return f"This changes {', '.join(changes)}, so {trainer.name} cannot resume from {what}. {checkpoint.conversion}"
