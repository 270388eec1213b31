"""Turns a config into a job whose model, data, devices and hardware are all known."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, overload

from shardsmith.architecture.parameter_counts import parameters_in_words
from shardsmith.architecture.shape import Shape, idle_settings
from shardsmith.config.imported import NOT_A_GPT
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, Config, SomeConfig
from shardsmith.config.validation import with_shape
from shardsmith.data.glancing import is_any_at_hand
from shardsmith.errors import InputError
from shardsmith.planner.machine import Device, hardware_of
from shardsmith.planner.predictor import Predictor
from shardsmith.resolve.devices import (
    AnyLauncher,
    device_to_rehearse_on,
    devices_for_another_trainer,
    look_at_device,
    resolve_devices,
    warn_of_slow_scans,
    with_device_count,
)
from shardsmith.trainers.common.trainer import Trainer
from shardsmith.trainers.registry import setting_of, trainer_of

if TYPE_CHECKING:
    from shardsmith.data.source import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Resolved:
    """A job whose trainer and devices are known. A script with a model of its own can be resolved only this far."""

    config: AnyConfig  # with its devices. Only its layout is still to be chosen
    trainer: Trainer
    device: Device  # for a plan, that of the profile; for a rehearsal, the one that is here

    def __str__(self) -> str:
        return f"on {self.config.num_devices} x {self.config.cluster.device}"


@dataclass(frozen=True)
class ResolvedModel(Resolved):
    """A job whose model is known too, so that the planner can predict it."""

    config: Config
    predictor: Predictor
    sources: "list[Source]"  # empty where the data is synthetic, or is not ours to read

    def __str__(self) -> str:
        return self.on(self.config.cluster.device)

    def on(self, device: str) -> str:
        """Describe the job in a line, calling its devices by this name."""
        config = self.config
        size = parameters_in_words(self.predictor.setting.shape)
        devices = f"{config.num_devices} x {device}"
        return f"{config.model.family}, {size} parameters, {config.train.numbers}, on {devices}"


@overload
def resolve(config: Config, launcher: AnyLauncher | None = None, rehearses: bool = False) -> ResolvedModel: ...
@overload
def resolve(config: AnyConfig, launcher: AnyLauncher) -> Resolved: ...


def resolve(config: AnyConfig, launcher: AnyLauncher | None = None, rehearses: bool = False) -> Resolved:
    """Check a config, and settle its model, data, devices and hardware.

    Without a launcher the job is resolved for a plan, which reads no tokens, looks for no device, and need not import
    numpy. With `rehearses`, the job keeps the cluster that it describes, and gets the one device that is here.

    The result is a `ResolvedModel` for a `Config`, which describes its model. It is a plain `Resolved` for another
    trainer's script whose model is not known.
    """
    trainer = trainer_of(config)
    _check_model_is_gpt(config, is_measured=bool(launcher))
    trainer.check_settings(config)
    if isinstance(config, Config):
        _warn_of_idle_settings(config)
    if limits := trainer.limits():
        log.info("Your flags narrow the layouts: %s.", "; ".join(limits))

    if not launcher:
        return _resolve_by_profile(config, trainer, device=None, sources=[])
    if isinstance(config, Config) and trainer.runs_in_our_ranks:
        return _resolve_for_our_ranks(config, trainer, launcher, rehearses)
    config, device = devices_for_another_trainer(config, launcher)
    if not isinstance(config, Config):
        return Resolved(config=config, trainer=trainer, device=device)
    return _resolve_by_profile(config, trainer, device, sources=[])


def _resolve_for_our_ranks(config: Config, trainer: Trainer, launcher: AnyLauncher, rehearses: bool) -> ResolvedModel:
    """Resolve a job that Shardsmith's own ranks are about to run, which takes opening its data."""
    from shardsmith.data.sources import prepare_sources
    from shardsmith.resolve.data import resolve_model, with_conversations_noted, with_document_length

    config = resolve_model(config)
    if rehearses:
        config = with_conversations_found(config)
    sources = []
    if not rehearses or config.data.separates_documents:  # without masks, the text changes neither time nor memory
        sources = prepare_sources(config)  # while the fork server is still importing
    config = with_conversations_noted(config, sources)
    if rehearses:
        return _resolve_by_profile(config, trainer, device_to_rehearse_on(config, launcher), sources)
    config = resolve_devices(config, launcher)
    device = look_at_device(config.cluster.device, launcher)
    warn_of_slow_scans(config, launcher)
    predictor = predictor_for(with_document_length(config, sources), device)
    return ResolvedModel(config=config, trainer=trainer, device=device, predictor=predictor, sources=sources)


def _resolve_by_profile(
    config: AnyConfig, trainer: Trainer, device: Device | None, sources: "list[Source]"
) -> ResolvedModel:
    """Resolve a job by its hardware profile, which gives the device and the count of devices where they are open."""
    config = with_shape(config)
    if config.model.vocab is None:
        from shardsmith.data.tokenizers import with_vocabulary

        config = with_vocabulary(config)
    hardware = hardware_of(config, device)
    config = with_device_count(config, hardware)
    if device is None:
        device = Device(
            kind=hardware.device, name=hardware.name, memory_gib=hardware.memory_gib, number=hardware.devices_per_node
        )
    predictor = Predictor(setting_of(config, hardware))
    return ResolvedModel(config=config, trainer=trainer, device=device, predictor=predictor, sources=sources)


def with_conversations_found(config: Config) -> Config:
    """Turn `data.has_conversations` on if a quick look at the files that are on this machine finds any.

    This is for a job whose data is not opened. Another trainer's job is left alone, since it keeps none apart.
    """
    if config.data.has_conversations or not trainer_of(config).runs_in_our_ranks or not is_any_at_hand(config.data):
        return config
    from shardsmith.data.finding_conversations import shows_conversations  # which imports numpy

    return config.updated(data={"has_conversations": shows_conversations(config.data)})


def with_layout(config: SomeConfig, layout: Layout) -> SomeConfig:
    """Return the config with this layout and its options. The layout then counts as being for the config's sizes."""
    config = config.updated(layout=layout.settings(), backend={"options": config.backend.options | layout.set_options})
    if isinstance(config, Config) and config.layout_yields:
        return config.updated(tune={"layout_sizes": None})
    return config


def predictor_for(config: Config, device: Device) -> Predictor:
    """Return the predictor for a job that is about to run on `device`. A profile of another kind is not used."""
    hardware = hardware_of(config, device)
    if hardware.device != device.kind:
        log.warning(
            "cluster.hardware is a %s profile, and this runs on %s, so it is not used.", hardware.device, device.kind
        )
        hardware = hardware_of(config.updated(cluster={"hardware": None}), device)
    return Predictor(setting_of(config, hardware))


def _check_model_is_gpt(config: AnyConfig, is_measured: bool) -> None:
    """Refuse to plan an imported job whose model is not a GPT. One that is to be measured gets only a warning."""
    waived = config.backend.waive
    for key, reason in config.backend.lacking.items():
        if reason != NOT_A_GPT or key in waived or "all" in waived:
            continue
        if not is_measured:
            remedy = f"`tune` can still measure it. To plan a GPT of its sizes, pass 'backend.waive=[{key}]'."
            raise InputError(f"The planner cannot model this job: {key} makes it {NOT_A_GPT}. {remedy}")
        log.warning("%s makes this %s. The predictions are a GPT's, and only order the trials.", key, NOT_A_GPT)


def _warn_of_idle_settings(config: Config) -> None:
    """Warn of each model setting that has no effect without another, unless a published config.json set it."""
    shape = Shape.of_model(config.model, config.data.seq_len)
    for key, needed in idle_settings(config.model, shape).items():
        origin = config._origins.get(f"model.{key}", "")
        if not origin.endswith("/config.json"):  # such files state settings that they do not use
            log.warning("%s", config.blame(f"model.{key}", f"has no effect without {needed}."))
