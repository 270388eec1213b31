import json
import os
import pickle
import shutil

import pytest
from support.configs import column, on_ranks, read_metrics, small_config

from shardsmith import InputError
from shardsmith.checkpoint import catalog

SAVING = {"train": {"steps": 6}, "run": {"save_every": 2}}


@pytest.fixture(scope="module")
def finished(launcher, corpus, tmp_path_factory):
    from shardsmith.supervisor.training import train_with

    folder = tmp_path_factory.mktemp("finished")
    train_with(launcher, small_config(corpus, folder, SAVING, on_ranks(dp=2, zero=1, micro_batch=3)), None, False, None)
    return folder


@pytest.fixture
def resume(finished, run_train, corpus, tmp_path):
    """Trains on in a copy of a finished run."""
    shutil.copytree(finished, tmp_path, dirs_exist_ok=True)

    def run(*more, **options):
        return run_train(
            small_config(corpus, tmp_path, SAVING, on_ranks(dp=2, zero=1, micro_batch=3), *more), **options
        )

    return run


def test_resuming_from_an_older_step_repeats_the_run_and_loses_nothing(resume, finished, tmp_path):
    lines = resume(step=2)
    for key in ("step", "loss", "grad_norm", "lr", "val_loss"):
        assert column(lines, key) == column(read_metrics(finished), key)
    discarded = [json.loads(line)["step"] for line in (tmp_path / "metrics.discarded.jsonl").read_text().splitlines()]
    assert discarded == [3, 4, 5, 6]
    assert sorted(path.name for path in (tmp_path / "checkpoints/discarded").iterdir()) == ["step-4.1", "step-6.1"]


def test_a_finished_run_stays_put_until_its_steps_are_raised(resume, finished, tmp_path):
    assert resume() == read_metrics(finished)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 7, "lo')
    assert column(resume("train.steps=11", "run.keep_steps=[2]"), "step") == list(range(1, 12))
    assert catalog.saved_steps(tmp_path / "checkpoints") == [2, 8, 10, 11]


@pytest.mark.long_after(2)
@pytest.mark.parametrize("name", ["__0_0.distcp", "__1_0.distcp", ".metadata", "manifest.json"])
@pytest.mark.parametrize("harm", ["flip", "delete"])
def test_a_damaged_checkpoint_is_named_and_changes_nothing(resume, finished, tmp_path, name, harm):
    path = tmp_path / "checkpoints/step-6" / name
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content) if harm == "flip" else path.unlink()
    with pytest.raises(InputError, match=rf"step-6 is damaged: {name}.*--step 4"):
        resume("train.steps=8")
    assert read_metrics(tmp_path) == read_metrics(finished)


def test_loading_runs_no_code_even_with_matching_checksums(resume, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    folder = tmp_path / "checkpoints/step-6"
    (folder / ".metadata").write_bytes(pickle.dumps(Payload()))
    manifest = catalog.read_manifest(folder)
    manifest["files"][".metadata"] = catalog.checksum(folder / ".metadata")
    catalog.write_manifest(folder, manifest)
    with pytest.raises(InputError, match=r"refers to \w+\.mkdir"):
        resume("train.steps=8")
    assert not (tmp_path / "ran").exists()


def test_a_newer_format_is_refused(resume, tmp_path):
    catalog.write_manifest(tmp_path / "checkpoints/step-6", {"format_version": 99})
    with pytest.raises(InputError, match="format version 99"):
        resume()


def test_another_model_is_refused_whatever_the_flags(resume):
    with pytest.raises(InputError, match=r"different model:\n  model.layers: 5 in the checkpoint, 4 now"):
        resume("model.layers=4", allow_changes=True)


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    "change", ["train.seed=5", "train.global_batch=6", "optimizer.schedule=linear", "data.seq_len=8"]
)
def test_another_recipe_needs_the_flag(resume, change):
    with pytest.raises(InputError, match=rf"(?s){change.partition('=')[0]}: .* now.*--allow-changes"):
        resume("train.steps=7", change)
    last = resume("train.steps=7", change, allow_changes=True)[-1]
    assert last["consumed_samples"] == (78 if "batch" in change else 84)


def test_moved_data_is_the_same_data_and_edited_data_is_not(resume, corpus, tmp_path):
    moved = shutil.copy(corpus, tmp_path / "moved.jsonl")
    assert len(resume("train.steps=7", f"data.paths=[{moved}]")) == 7
    moved.write_text(moved.read_text().replace("shard", "chard", 1))
    with pytest.raises(InputError, match=r"moved\.jsonl has been edited"):
        resume("train.steps=8", f"data.paths=[{moved}]")
