"""`init` and `examples`."""

import json
import re

import pytest

from shardsmith import InputError, load_config, plan
from shardsmith.api.starting import EXAMPLES, copy_examples, init
from shardsmith.config.commented import to_commented_yaml


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", sorted(path.stem for path in EXAMPLES.glob("*.yaml")))
def test_a_named_model_is_its_example(name):
    written, example = load_config(init(name, None, [], None)), load_config(EXAMPLES / f"{name}.yaml")
    assert (written.model, written.data, written.optimizer) == (example.model, example.data, example.optimizer)
    assert written.cluster.hardware is None
    assert written.layout.tp == (1 if name == "demo" else None)  # the others' layouts are for their own clusters


def test_a_named_cluster_can_be_planned():
    config = load_config(init("llama3-8b", "32xH100-80GB", ["cluster.slurm.time=12:00:00"], None))
    cluster = config.cluster
    assert (cluster.nodes, cluster.devices_per_node, cluster.launcher, cluster.slurm.time) == (
        4,
        8,
        "slurm",
        "12:00:00",
    )
    assert plan(config).best.num_devices == 32


def test_a_hostfile_names_a_cluster(tmp_path):
    (tmp_path / "hosts").write_text("a slots=4\nb slots=4\n")
    cluster = load_config(init("demo", "hosts", [], None)).cluster
    assert (cluster.nodes, cluster.devices_per_node, cluster.launcher) == (2, 4, "ssh")


def test_the_commented_keys_show_their_defaults(tmp_path):
    path = init("llama3-8b", "16xh100-80gb", [], None)
    uncommented, count = re.subn(r"(?m)^( {2,4})# (\w+: )", r"\1\2", path.read_text())
    (tmp_path / "all.yaml").write_text(uncommented)
    assert count > 10 and load_config("all.yaml") == load_config(path)


@pytest.mark.parametrize("text", ["my corpus/*.txt", "a: b # c", "é\u2028\n", "yes", "1e3", "[x]", "C:\\data"])
def test_the_users_text_stays_text(text):
    config = load_config(init("gpt2-124m", None, [f"data.paths=[{json.dumps(text)}]", "train.steps=7"], None))
    assert (config.data.paths, config.data.synthetic, config.train.steps) == ([text], False, 7)


@pytest.mark.parametrize(
    ("model", "cluster", "overrides", "message"),
    [
        ("lama3-8b", None, [], "Did you mean llama3-8b"),
        ("demo", "8xh100", [], "h100-80gb or h100-96gb"),
        ("demo", "hosts.txt", [], "neither a file here"),
        ("demo", "12xh100-80gb", [], "not whole nodes of 8"),
        ("demo", None, ["train.step=3"], "Did you mean train.steps"),
        ("demo", None, ["other.yaml"], "a key with its value"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, model, cluster, overrides, message):
    with pytest.raises(InputError, match=message):
        init(model, cluster, overrides, None)
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(tmp_path):
    (mine := tmp_path / "demo.yaml").write_text("mine")
    for write in (lambda: init("demo", None, [], None), lambda: copy_examples(tmp_path)):
        with pytest.raises(InputError, match="is there already"):
            write()
    assert mine.read_text() == "mine"


def test_overrides_need_no_model_before_them():
    assert load_config(init("data.paths=corpus/", None, ["train.steps=5"], None)).data.paths == ["corpus/"]


@pytest.mark.parametrize(("model", "warns"), [("llama3-8b", True), ("gpt2-124m", False), ("demo", False)])
def test_text_without_the_models_tokenizer_is_named(caplog, model, warns):
    init(model, None, ["data.paths=corpus/"], None)
    assert ("Set data.tokenizer" in caplog.text) == warns


def test_a_run_folder_or_a_bare_key_in_place_of_a_config_gets_a_hint(tmp_path):
    init("demo", None, [], tmp_path / "run/config.yaml")
    for sources, hint in ((["run"], "Did you mean run/config.yaml"), (["train.steps", "5"], "train.steps=VALUE")):
        with pytest.raises(InputError, match=hint):
            load_config(*sources)


def test_comments_have_no_markdown_links():
    text = to_commented_yaml([], {"model": {"family": "llama"}}, offered=[])
    assert "docs/models.md" in text
    assert "](" not in text
