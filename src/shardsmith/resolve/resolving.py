"""From what the user gave to a job whose model, data, devices and hardware are all known."""

import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, overload

from shardsmith.architecture.shape import Shape, idle_settings
from shardsmith.config.imported import NOT_A_GPT
from shardsmith.config.layout import Layout
from shardsmith.config.settings import AnyConfig, Config, SomeConfig
from shardsmith.config.validation import with_shape
from shardsmith.errors import InputError
from shardsmith.planner.machine import Device, hardware_of
from shardsmith.planner.predictor import Predictor
from shardsmith.resolve.devices import (
    AnyLauncher,
    device_to_rehearse_on,
    devices_for_another_trainer,
    look_at_device,
    resolve_devices,
    with_device_count,
)
from shardsmith.trainers.common.trainer import Trainer
from shardsmith.trainers.registry import setting_of, trainer_of

if TYPE_CHECKING:
    from shardsmith.data.source import Source

log = logging.getLogger(__name__)


def with_layout(config: SomeConfig, layout: Layout) -> SomeConfig:
    config = config.updated(layout=layout.settings(), backend={"options": config.backend.options | layout.set_options})
    if isinstance(config, Config) and config.layout_yields:
        return config.updated(tune={"layout_sizes": None})
    return config


def predictor_for(config: Config, device: Device) -> Predictor:
    """For a job that is about to run on `device`."""
    hardware = hardware_of(config, device)
    if hardware.device != device.kind:
        log.warning(
            "cluster.hardware is a %s profile, and this runs on %s, so it is not used.", hardware.device, device.kind
        )
        hardware = hardware_of(config.updated(cluster={"hardware": None}), device)
    return Predictor(setting_of(config, hardware))


@dataclass(frozen=True)
class Resolved:
    """A script with a model of its own can be resolved only this far."""

    config: AnyConfig  # with its devices. Only its layout is still to be chosen
    trainer: Trainer
    device: Device  # for a plan, that of the profile; for a rehearsal, the one that is here

    def __str__(self) -> str:
        return f"on {self.config.num_devices} x {self.config.cluster.device}"


@dataclass(frozen=True)
class ResolvedModel(Resolved):
    config: Config
    predictor: Predictor
    sources: "list[Source]"  # empty where the data is synthetic, or is not ours to read

    def __str__(self) -> str:
        return self.on(self.config.cluster.device)

    def on(self, device: str) -> str:
        config, size = self.config, self.predictor.setting.shape.num_parameters
        devices = f"{config.num_devices} x {device}"
        return f"{config.model.family}, {size / 1e6:,.1f}M parameters, {config.train.numbers}, on {devices}"


def _check_kind_of_model(config: AnyConfig, is_measured: bool) -> None:
    waived = config.backend.waive
    for key in [
        key for key, why in config.backend.lacking.items() if why == NOT_A_GPT and not {key, "all"} & {*waived}
    ]:
        if not is_measured:
            remedy = f"`tune` can still measure it. To plan a GPT of its sizes, pass 'backend.waive=[{key}]'."
            raise InputError(f"The planner cannot model this job: {key} makes it {NOT_A_GPT}. {remedy}")
        log.warning("%s makes this %s. The predictions are a GPT's, and only order the trials.", key, NOT_A_GPT)


def _warn_of_idle_settings(config: Config) -> None:
    shape = Shape.of_model(config.model, config.data.seq_len)
    for key, needed in idle_settings(config.model, shape).items():
        if not config._origins.get(f"model.{key}", "").endswith("/config.json"):  # which states what it does not use
            log.warning("%s", config.blame(f"model.{key}", f"has no effect without model.{needed}."))


@overload
def resolve(config: Config, launcher: AnyLauncher | None = None, rehearses: bool = False) -> ResolvedModel: ...
@overload
def resolve(config: AnyConfig, launcher: AnyLauncher) -> Resolved: ...


def resolve(config: AnyConfig, launcher: AnyLauncher | None = None, rehearses: bool = False) -> Resolved:
    """Without a launcher, for a plan: it opens no data, looks for no device, and need not import numpy."""
    trainer, sources, device = trainer_of(config), [], None
    _check_kind_of_model(config, is_measured=bool(launcher))
    trainer.check_settings(config)
    if isinstance(config, Config):
        _warn_of_idle_settings(config)
    if limits := trainer.limits():
        log.info("Your flags narrow the layouts: %s.", "; ".join(limits))
    if isinstance(config, Config) and launcher and trainer.is_ours:
        from shardsmith.data.sources import prepare_sources
        from shardsmith.resolve.data import resolve_model, with_document_length

        config = resolve_model(config)
        if not rehearses or config.data.mask_documents:  # no other text changes time or memory
            sources = prepare_sources(config)  # while the fork server is still importing
        if rehearses:
            device = device_to_rehearse_on(config, launcher)
        else:
            config = resolve_devices(config, launcher)
            device = look_at_device(config.cluster.device, launcher)
            predictor = predictor_for(with_document_length(config, sources), device)
            return ResolvedModel(config, trainer, device, predictor, sources)
    elif launcher:
        config, device = devices_for_another_trainer(config, launcher)
        if not isinstance(config, Config):
            return Resolved(config, trainer, device)
    if (config := with_shape(config)).model.vocab is None:
        from shardsmith.data.tokenizers import with_vocabulary

        config = with_vocabulary(config)
    config = with_device_count(config, hardware := hardware_of(config, device))
    device = device or Device(hardware.device, hardware.name, hardware.memory_gib, hardware.devices_per_node)
    return ResolvedModel(config, trainer, device, Predictor(setting_of(config, hardware)), sources)
