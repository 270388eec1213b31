"""All that the nodes can say to each other. No message has a place for a command, a path or a variable."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, IPvAnyAddress, NonNegativeInt, TypeAdapter

from shardsmith.config.layout import Layout, LayoutSettings
from shardsmith.config.settings import AnyConfig
from shardsmith.config.values import flatten
from shardsmith.errors import InputError

TOKEN_PATTERN = "[0-9a-f]{16}"
_DIGEST_LENGTH = 8  # in hexadecimal digits


def _printable(text: str) -> str:
    """Replace the characters by which another node's text could steer a terminal."""
    return "".join(character if character.isprintable() or character == "\n" else " " for character in text)


Text = Annotated[str, AfterValidator(_printable)]  # which is only ever shown
Token = Annotated[str, Field(pattern=f"^{TOKEN_PATTERN}$")]


def digests_of(facts: Mapping[str, Any], salt: str) -> dict[str, str]:
    """Return a short digest of each fact, so that nodes can compare values that may hold a secret."""
    texts = {name: json.dumps([salt, value], sort_keys=True) for name, value in facts.items()}
    return {name: hashlib.sha256(text.encode()).hexdigest()[:_DIGEST_LENGTH] for name, text in texts.items()}


class _Checked(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)


class LayoutValues(_Checked):
    """A layout, as it passes between nodes."""

    settings: LayoutSettings
    options: dict[Text, bool | int | float | str | None]

    @classmethod
    def of(cls, layout: Layout) -> Self:
        return cls(settings=LayoutSettings(**layout.settings()), options=dict(layout.options))

    def for_job(self, config: AnyConfig) -> Layout:
        """Return the layout. Options go into a command, so each must have a value that this node's own config gives."""
        stated = flatten(config.backend.settings) | config.backend.options
        for name, value in self.options.items():
            own_values = [None, stated.get(name), *config.tune.options.get(name, [])]
            if value not in own_values:
                raise InputError(f"Node 0 asks for a value of the option {name} that this node's config does not have.")
        return Layout(**self.settings.model_dump(exclude_none=True), options=tuple(sorted(self.options.items())))


class RankReport(_Checked):
    """The `report` of a rank's `Ending`: its result, or its failure."""

    time: float = 0
    result: Text | None = None
    kind: Literal["input", "oom", "diverged", "error", "hung", "waiting"] | None = None
    message: Text = ""
    where: Text = ""


class RankEnding(_Checked):
    """The fields of a rank's `Ending`, except its host."""

    status: int | None
    silent_seconds: float
    stuck_seconds: float
    report: RankReport


# What the leader says


class Welcome(_Checked):
    """The leader has taken in the follower with this token."""

    type: Literal["welcome"] = "welcome"
    follower: Token
    host: Text  # the leader's


class Order(_Checked):
    """Each node is to get its ranks ready for a trial, or for training."""

    type: Literal["order"] = "order"
    layout: LayoutValues
    trial: NonNegativeInt = 0
    repeat: NonNegativeInt = 0
    resume_step: NonNegativeInt = 0
    end_step: NonNegativeInt = 0  # of the stage that is to be trained


class Survey(_Checked):
    """Each node is to get its ranks ready for a start that only finds out what the job is."""

    type: Literal["survey"] = "survey"


class Surveyed(_Checked):
    """The survey has succeeded, and each node is to read its findings."""

    type: Literal["surveyed"] = "surveyed"


class Start(_Checked):
    """The ranks are to start now, and meet at this address of the leader's."""

    type: Literal["start"] = "start"
    address: IPvAnyAddress
    port: Annotated[int, Field(ge=1, le=65535)]


class Halt(_Checked):
    """The ranks that still run are to be ended."""

    type: Literal["halt"] = "halt"


class Done(_Checked):
    """The work has a result, and no further order comes."""

    type: Literal["done"] = "done"
    winner: LayoutValues | None = None  # of a search
    stopped_by: Text | None = None  # why a run saved and stopped early


# What a follower says


class Arrival(_Checked):
    """A follower has seen the leader with this token, and wants to join it."""

    type: Literal["arrival"] = "arrival"
    leader: Token
    host: Text
    address: IPvAnyAddress | None  # its own, on the way to the address of its rendezvous
    digests: dict[Text, Text]  # of the facts of its job


class Ready(_Checked):
    """A follower can start the ranks of the last order, or has read the survey's findings."""

    type: Literal["ready"] = "ready"
    digests: dict[Text, Text]  # of the facts that it has found out since it came, such as its devices


class Report(_Checked):
    """A follower's ranks are gone."""

    type: Literal["report"] = "report"
    endings: dict[NonNegativeInt, RankEnding]  # by rank


class Signal(_Checked):
    """A follower got a stop signal, which the leader is to act on."""

    type: Literal["signal"] = "signal"
    name: Literal["SIGTERM", "SIGUSR1", "SIGHUP"]


# What any node says


class End(_Checked):
    """A node's command ends, with this exit status. It says nothing more."""

    type: Literal["end"] = "end"
    status: Annotated[int, Field(ge=0, le=255)]
    reason: Text


Message = Welcome | Order | Survey | Surveyed | Start | Halt | Done | Arrival | Ready | Report | Signal | End
MESSAGE: TypeAdapter[Message] = TypeAdapter(Annotated[Message, Field(discriminator="type")])
