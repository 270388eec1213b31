"""Averages of checkpoints, against a mean of plain exports that is taken here, in transformers."""

import json
import shutil
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from support.configs import on_ranks, shardsmith, small_config
from support.orders import tiny_config

from shardsmith import InputError, load_config
from shardsmith.api.evaluating import _config_for, evaluate_with
from shardsmith.api.model_export import export_with
from shardsmith.architecture.shape import Shape
from shardsmith.checkpoint import catalog
from shardsmith.checkpoint.exporting import export_weights
from shardsmith.checkpoint.huggingface_names import Stored
from shardsmith.data.order import DataOrder
from shardsmith.data.samples import StoredSamples
from shardsmith.resolve.averaging import open_checkpoints
from shardsmith.run_folder import RunFolder

EXPERTS = {"model": {"family": "deepseek_v3", "layers": 2, "experts": 4, "top_k": 2, "dense_layers": [0]}}
EXPERTS["model"] |= {
    "kv_heads": 4,
    "kv_lora_rank": 8,
    "q_lora_rank": 8,
    "rotary_head_dim": 4,
    "balance_bias_rate": 0.05,
}
EXPERTS["model"] |= {"expert_groups": 1, "top_groups": 1}
KEEPING = {"run": {"save_every": 1, "keep_last": 9, "eval_every": 3}, "train": {"steps": 3}, "model": {"layers": 2}}


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32").eval()


def mean_of_plain_exports(launcher, run, steps, scratch):
    models = [loaded(export_with(launcher, run, scratch / f"plain-{step}", step)["folder"]) for step in steps]
    states = [model.state_dict() for model in models]
    models[0].load_state_dict({name: sum(state[name] for state in states) / len(steps) for name in states[0]})
    return models[0]


def assert_same_weights(folder, expected):
    torch.testing.assert_close(loaded(folder).state_dict(), expected.state_dict(), rtol=0, atol=0)


def order_of(run):
    return DataOrder.model_validate_json((run / "data-order.json").read_bytes())


@pytest.fixture(scope="module")
def run(corpus, run_train, tmp_path_factory):
    """Steps 1 and 2 are saved by two ranks, and step 3 by one."""
    folder = tmp_path_factory.mktemp("averages") / "run"
    run_train(small_config(corpus, folder, KEEPING, EXPERTS, "run.stop_every=2", on_ranks(tp=2)))
    run_train(small_config(corpus, folder, KEEPING, EXPERTS, on_ranks()))
    return folder


@pytest.fixture(scope="module")
def mean(launcher, run):
    return mean_of_plain_exports(launcher, run, [1, 2, 3], run.parent)


@pytest.fixture(scope="module")
def average(launcher, run):
    result = export_with(launcher, run, run.parent / "average", average="last:3")
    assert (result["step"], result["averaged_steps"]) == (3, [1, 2, 3])
    return Path(result["folder"])


def test_an_export_is_the_mean_of_plain_exports(average, mean):
    assert any(bias.any() for name, bias in mean.state_dict().items() if "correction_bias" in name)
    assert_same_weights(average, mean)
    assert json.loads((average / "shardsmith.json").read_text())["averaged_steps"] == [1, 2, 3]


@pytest.mark.parametrize(
    "layout", [{"pp": 2}, pytest.param({"tp": 2, "dp": 2, "ep": 2, "zero": 3}, marks=pytest.mark.sweep)]
)
def test_eval_gives_the_loss_of_the_mean(launcher, run, mean, layout):
    checkpoints, stored = open_checkpoints(RunFolder(run), None, [3, 1, 2])
    overrides = [f"layout.{key}={value}" for key, value in layout.items()]
    overrides.append(f"cluster.devices_per_node={on_ranks(**layout)['cluster']['devices_per_node']}")
    result = evaluate_with(launcher, checkpoints[-1], _config_for(stored, overrides, False), (), [1, 2, 3])
    samples = StoredSamples(order_of(run), stored, "validation")
    rows = torch.tensor([samples[number].tolist() for number in range(samples.epoch_size)])
    with torch.no_grad():
        logits = mean(rows[:, :-1]).logits
    expected = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
    assert result["loss"] == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("way", ["init_from", pytest.param("from_hf", marks=pytest.mark.sweep)])
def test_a_run_from_an_average_has_its_weights_and_held_out_text(
    launcher, run_train, corpus, run, average, mean, tmp_path, way
):
    export = shutil.copytree(average, tmp_path / "export")
    still = {"optimizer": {"lr": 0}, "model": {"balance_bias_rate": 0}, "data": {"split": [1, 1]}}
    start = {"run": {"init_from": str(export), "init_weights_only": True}}
    if way == "from_hf":
        start = {"model": {"from_hf": str(export), "ffn_hidden": None, "head_dim": None}}
    config = small_config(corpus, tmp_path / "run", KEEPING, EXPERTS, still, start, "run.stop_every=2", on_ranks())
    run_train(config)
    if way == "init_from":
        shutil.rmtree(export)
    assert len(run_train(config)) >= 3
    assert_same_weights(export_with(launcher, tmp_path / "run", tmp_path / "out")["folder"], mean)
    for ours, parents in zip(order_of(tmp_path / "run").streams, order_of(run).streams, strict=True):
        assert ours.ranges("validation") == parents.ranges("validation")


def test_an_export_gives_only_weights(run_train, corpus, average, tmp_path):
    with pytest.raises(InputError, match=r"Set run\.init_weights_only=true"):
        run_train(small_config(corpus, tmp_path, f"run.init_from={average}"))


@pytest.mark.parametrize(
    ("step", "steps", "message"),
    [
        (None, "1,7", "no checkpoint of step 7"),
        (None, "0,1", "no checkpoint of step 0"),
        (None, "last:4", r"needs more checkpoints .* \[1, 2, 3\]"),
        (None, "1,2,1", "step 1 more than once"),
        (2, "1,2", "--step cannot go with --average"),
        *[(None, bad, "should be steps such as") for bad in ("", "last:0", "1,,2", "-1", "1.5", [], "all")],
    ],
)
def test_bad_steps_are_refused(run, step, steps, message):
    with pytest.raises(InputError, match=message):
        open_checkpoints(RunFolder(run), step, steps)


def test_a_checkpoint_that_is_deleted_meanwhile_is_named(launcher, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "run")

    class Deleting:
        def run(self, *arguments):
            shutil.rmtree(catalog.step_folder(copy / "checkpoints", 2))
            return launcher.run(*arguments)

    with pytest.raises(InputError, match="step-2 was deleted while it was read"):
        export_with(Deleting(), copy, tmp_path / "out", average="last:2")
    assert list(tmp_path.iterdir()) == [copy]


@pytest.mark.sweep
def test_stages_are_averaged_unless_the_rotary_base_changed(launcher, run_train, corpus, tmp_path):
    stages = [{"step": 2, "seq_len": 32}, {"step": 3, "rotary_base": 500.0}]
    run_train(small_config(corpus, tmp_path / "run", KEEPING, {"data": {"stages": stages}}, on_ranks()))
    export_with(launcher, tmp_path / "run", tmp_path / "out", average="1,2")
    assert_same_weights(tmp_path / "out", mean_of_plain_exports(launcher, tmp_path / "run", [1, 2], tmp_path))
    with pytest.raises(InputError, match=r"rotary_base: 10000.0 at step 2, 500.0 at step 3"):
        open_checkpoints(RunFolder(tmp_path / "run"), None, "last:2")


@pytest.mark.sweep
def test_format_versions_are_averaged_together(launcher, run_train, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parents[1] / "stored/139b5f9", tmp_path / "project"))
    run = Path("runs/blend")
    export_with(launcher, run, Path("old"), average="10,20")
    run_train(load_config("run.yaml", "run.init_from=old", "run.init_weights_only=true", "run.dir=b", "train.steps=1"))
    run_train(load_config("run.yaml"))
    export_with(launcher, run, Path("out"), average="10,20,30")
    assert_same_weights("out", mean_of_plain_exports(launcher, run, [10, 20, 30], tmp_path))


@pytest.mark.sweep
def test_the_commands_say_which_steps_they_averaged(run, tmp_path):
    for arguments in (["export", run, tmp_path / "out"], ["eval", run]):
        done = shardsmith(*arguments, "--average", "last:2")
        assert "he average of steps 2, 3" in done.stdout, done.stderr


def test_an_export_frees_each_part_once_it_is_joined(tmp_path, monkeypatch):
    references = []
    num_alive = []

    def fill(views):
        references.extend(weakref.ref(view.tensor) for view in views)

    def join(stored, tensors, original=Stored.join):
        num_alive.append(sum(reference() is not None for reference in references))
        return original(stored, tensors)

    monkeypatch.setattr(Stored, "join", join)
    shape = Shape.of(tiny_config("model.family=llama"))
    export_weights(SimpleNamespace(fill=fill), "llama", shape, torch.float32, tmp_path)
    assert num_alive[0] == len(references) and num_alive[-1] == 1
