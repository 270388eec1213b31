"""Objections are reasons not to train on some files as they are. They stop a new run, and only warn an old one."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.settings import DataSettings
from shardsmith.errors import InputError

log = logging.getLogger(__name__)

_MAX_WARNINGS = 3


class Objection(NamedTuple):
    """A reason to refuse some files. The problem and the remedy are whole sentences, for the user."""

    files: list[Path]
    problem: str
    remedy: str
    for_new_runs: str = "would be refused"  # ends the warning to a run that goes on


def raise_first(objections: Iterable[Objection], data: DataSettings, is_quiet: bool = False) -> None:
    """Refuse the data with the first objection that applies.

    A run that has trained on an objection's files since before they were checked goes on, with a warning.

    That is the case if all those files are unchecked (`DataSettings.is_unchecked`). `is_quiet` drops the warning.
    """
    for number, objection in enumerate(objections):
        if not all(data.is_unchecked(file) for file in objection.files):
            raise InputError(f"{objection.problem} {objection.remedy}")
        if not is_quiet and number < _MAX_WARNINGS:
            log.warning("%s This run goes on as it began, and a new one %s.", objection.problem, objection.for_new_runs)
