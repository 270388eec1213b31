"""Every setting says what it affects, and the identities of runs and searches follow from that alone."""

import pytest
from support.configs import small_config

from shardsmith.checkpoint.identity import identify
from shardsmith.config.effects import LEARNING, PATH, Settings, keys_with, setting
from shardsmith.config.settings import Config
from shardsmith.planner.machine import Device
from shardsmith.tuner.identity import trial_identity


@pytest.mark.parametrize("default", [1, setting(1, PATH)])
def test_a_new_key_cannot_be_left_unclassified(default):
    with pytest.raises(TypeError, match=r"Later\.size does not say what it affects"):

        class Later(Settings):
            size: int = default


def test_every_section_but_the_layout_declares_its_effects():
    sections = {name: field.annotation for name, field in Config.model_fields.items()}
    assert [name for name, section in sections.items() if not issubclass(section, Settings)] == ["layout"]
    assert {"train.seed", "optimizer.lr", "data.seq_len"} <= set(keys_with(LEARNING, Config))


@pytest.mark.parametrize(
    ("override", "changes_run", "changes_search"),
    [
        ("train.z_loss=0.1", True, True),
        ("optimizer.lr=0.1", True, False),
        ("train.compile=true", False, True),
        ("run.save_every=3", False, False),
    ],
)
def test_the_identities_follow_the_effects(tmp_path, override, changes_run, changes_search):
    usual, changed = (small_config("unread", tmp_path, "model.vocab=9", *more) for more in ([], [override]))
    device = Device("cpu", "cpu", 1, 1)
    assert (identify(usual) != identify(changed)) == changes_run
    assert (trial_identity(usual, device) != trial_identity(changed, device)) == changes_search
