"""Turns what the survey has found into the config of the job as it really is."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from shardsmith.config.layout import KEYS
from shardsmith.config.settings import AnyConfig
from shardsmith.config.validation import Draft, complete
from shardsmith.errors import InputError
from shardsmith.huggingface.reading import MISREADINGS, model_of
from shardsmith.trainers.common.launch import script_of
from shardsmith.trainers.transformers.job import ACCUMULATION, COMPILE, MICRO_BATCH, Job
from shardsmith.trainers.transformers.shardsmith_probe import FINDINGS_FILE

log = logging.getLogger(__name__)

_SAVES_BY_ITSELF = re.compile(rb"model\w*\.(save_pretrained|push_to_hub|state_dict)\(")


def _is_users(config: AnyConfig, key: str) -> bool:
    """Return whether the user has set a key or a section in Shardsmith's words, and not through the line."""
    imported = config._imported
    keys = imported.overridden if imported and imported.dialect else config._origins
    return any(f"{other}.".startswith(f"{key}.") for other in keys)


def _global_batch(config: AnyConfig, job: Job) -> int:
    """Return the global batch of the user's own line, on the devices that the line is for."""
    if _is_users(config, "train.global_batch"):
        return config.train.global_batch
    stated = config._imported.values if config._imported else {}
    nodes = stated.get("cluster.nodes") or config.cluster.nodes
    devices_per_node = stated.get("cluster.devices_per_node") or config.cluster.devices_per_node or 1
    devices = nodes * devices_per_node
    return int(job.arguments[MICRO_BATCH] * job.arguments[ACCUMULATION] * devices)


def _with_values(config: AnyConfig, values: dict[str, Any]) -> AnyConfig:
    """Validate these settings into a config that remembers where this one came from."""
    draft = Draft(values, config._origins, config._imported, needs_model=False, references=config._references)
    return complete(draft)


def _with_model(config: AnyConfig, values: dict[str, Any], findings: dict[str, Any]) -> AnyConfig:
    """Return the config of these settings, with the script's model if the planner knows its kind."""
    if _is_users(config, "model"):
        return _with_values(config, values)
    values = {section: keys for section, keys in values.items() if section not in ("model", "data")}
    reason = "it is no causal language model on tokens, or only a part of it is trained"
    if findings["model"] and findings["seq_len"]:
        try:
            shape = {"model": model_of(findings["model"]), "data": {"seq_len": findings["seq_len"]}}
            return _with_values(config, values | shape)
        except (InputError, *MISREADINGS) as error:
            reason = str(error).rstrip(".")
    log.info("The planner does not know the model (%s), so a rule of thumb orders the first trials.", reason)
    return _with_values(config, values)


def _add_compiling(config: AnyConfig, values: dict[str, Any], job: Job, is_offered: bool) -> None:
    """Add to `values` whether the layout to beat is compiled, and search that unless the user has decided it."""
    is_decided = config.train.compile is not None or config.backend.options
    if is_offered and not is_decided and not config.tune.options:
        values.setdefault("tune", {})["options"] = {COMPILE: [False, True]}
    if config.train.compile is not None:
        values["backend"]["options"] = {COMPILE: config.train.compile} | config.backend.options
    elif config.tune.options:
        values["backend"]["options"] = {COMPILE: job.arguments[COMPILE]} | config.backend.options


def _saves_by_itself(config: AnyConfig) -> bool:
    """Return whether the script's text saves the model past `Trainer`, which alone would gather FSDP's shards."""
    script = script_of(config)
    return script.is_file() and bool(_SAVES_BY_ITSELF.search(script.read_bytes()))


def _read_findings(folder: Path) -> dict[str, Any]:
    """Read the survey's file, and refuse a job that cannot be tuned."""
    path = folder / FINDINGS_FILE
    if path not in folder.iterdir():  # listing makes NFS show a file that another node has just written
        raise InputError(f"The script ended without calling Trainer.train(). Does it need --do_train? See {folder}.")
    findings: dict[str, Any] = json.loads(path.read_bytes())
    if "refusal" in findings:
        raise InputError(f"This job on transformers' Trainer cannot be tuned. {findings['refusal']}")
    return findings


def as_surveyed(config: AnyConfig, folder: Path) -> AnyConfig:
    """Return the config with the batch, layout, precision and model that the survey in `folder` has found."""
    findings = _read_findings(folder)
    job = Job.of(config).model_copy(update=findings["job"] | {"is_surveyed": True})
    if job.layout["dp"] != config.num_devices:
        raise InputError(
            f"The script was started on {config.num_devices} ranks, and its Trainer sees {job.layout['dp']}. "
            "On the CPU, it needs use_cpu."
        )
    if _is_users(config, "train.precision") and config.train.precision != findings["precision"]:
        raise config.blame("train.precision", f"is not the job's {findings['precision']}. Change it in the script.")
    if not findings["is_on_cpu"] and not job.layout["zero"] and _saves_by_itself(config):
        job.fixed.setdefault("zero", "the script saves its model without trainer.save_model, and so would save shards")

    values = config.model_dump(exclude_unset=True)
    users_keys = {key: getattr(config.layout, key) for key in KEYS if _is_users(config, f"layout.{key}")}
    values["layout"] = job.layout | users_keys
    values["backend"]["settings"] = job.model_dump(exclude_defaults=True)
    values["train"] |= {"global_batch": _global_batch(config, job), "precision": findings["precision"]}
    if findings["is_on_cpu"]:
        values["cluster"]["device"] = "cpu"
    _add_compiling(config, values, job, is_offered=not (findings["is_on_cpu"] or findings["is_compiled"]))
    log.info("The global batch is %d, in %s.", values["train"]["global_batch"], findings["precision"])
    return _with_model(config, values, findings)
