"""Loading a config, and looking at one."""

from shardsmith.config.settings import ClusterSettings, Config
from shardsmith.config.validation import Review, complete, review
from shardsmith.dialects.loading import ConfigSource, read_draft


def load_config(*sources: ConfigSource) -> Config:
    """Merges files and mappings left to right, and then `key=value` overrides."""
    return complete(read_draft(sources))


def review_config(*sources: ConfigSource) -> Review:
    """As `load_config`, but an incomplete config is described instead of refused."""
    return review(read_draft(sources))


def load_cluster(*sources: ConfigSource) -> ClusterSettings:
    """The `cluster` section of a config that may lack all else."""
    return ClusterSettings.model_validate(review_config(*sources).config.get("cluster", {}))
