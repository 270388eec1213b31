"""Reasons not to train on some files as they are."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from shardsmith.config.settings import DataSettings
from shardsmith.errors import InputError

log = logging.getLogger(__name__)

_MOST_WARNINGS = 3


class Objection(NamedTuple):
    files: list[Path]
    problem: str
    remedy: str


def raise_first(objections: Iterable[Objection], data: DataSettings, is_quiet: bool = False) -> None:
    """Refuse the data. A run that has trained on the same files since before they were checked goes on, and is told."""
    for number, objection in enumerate(objections):
        if not all(map(data.is_unchecked, objection.files)):
            raise InputError(f"{objection.problem} {objection.remedy}")
        if not is_quiet and number < _MOST_WARNINGS:
            log.warning("%s This run goes on as it began, and a new one would be refused.", objection.problem)
