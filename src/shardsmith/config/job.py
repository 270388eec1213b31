"""What the launcher hands to each rank."""

from pydantic import BaseModel

from shardsmith.config.settings import Config


class Source(BaseModel):
    """One .bin/.idx pair and its share of the samples."""

    prefix: str
    label: str  # what the user called it
    weight: float
    num_tokens: int


class Job(BaseModel):
    config: Config  # resolved: layout, vocabulary and device are all set
    sources: list[Source] = []  # empty for synthetic data
    identity: dict[str, dict[str, object]] = {}  # stored in checkpoints, to notice a changed run
    peak_flops: float | None = None  # per device and second, for MFU
    resume_step: int = 0  # the checkpoint to start from; 0 is none
    pretrained: str | None = None  # the folder of `model.from_hf`, where it has been fetched already
    began_at: float = 0  # when the command did, in seconds since the epoch
    trial_updates: int | None = None  # for a trial: end after this many, with no validation and no checkpoint
    stand_in: int | None = None  # for a rehearsal: the rank that this process plays, with no peers
