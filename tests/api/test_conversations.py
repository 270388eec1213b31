"""What `plan`, `rehearse` and a hybrid make of conversations, and what other trainers make of epochs."""

from pathlib import Path

import numpy as np
import pytest
import torch
from support.chat_tokenizers import turns, write_records
from support.orders import tiny_config, write_conversations, write_counting, write_counting_conversations
from support.reference import initial_weights, plain_model
from torch.nn import functional

from shardsmith import InputError, load_config, plan
from shardsmith.api.rehearsing import prepare_rehearsal, rehearse_with
from shardsmith.architecture.shape import Shape
from shardsmith.data.finding_conversations import first_file_of_conversations, shows_conversations
from shardsmith.model.transformer import MicroBatch
from shardsmith.resolve.resolving import with_conversations_found
from shardsmith.trainers.exporting import export_config

CHAT = {"messages": turns("Hi", "Hello")}
JOB = {
    "model": {"layers": 2, "hidden": 1024, "heads": 8, "vocab": 512},
    "data": {"seq_len": 8192},
    "train": {"global_batch": 2, "steps": 10},
    "cluster": {"hardware": "h100-80gb", "devices_per_node": 1},
}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("d/deep").mkdir(parents=True)
    write_records("d/deep/chat.jsonl", [CHAT])
    write_records("plain.jsonl", [{"text": "Hello"}])
    write_counting_conversations("prepared", 1, [3, 4, 5] * 10)


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        *[({"paths": [path]}, True) for path in ("d", "d/**", "d/**/*.jsonl", "prepared", "prepared.bin", "prep*red")],
        ({"paths": ["absent", "plain.jsonl", "d/deep/chat.jsonl"]}, True),
        ({"file_list": "list.txt"}, True),
        ({"paths": ["plain.jsonl", "d"], "weights": [1, 0]}, False),
        ({"paths": ["d"], "synthetic": True}, False),
        ({"paths": ["absent", "a**b/*", "~nobody-at-all/a"]}, False),
        ({"paths": ["absent"], "has_conversations": True}, True),
    ],
)
def test_a_quick_look_finds_conversations(data, expected):
    Path("list.txt").write_text("1 prepared chat\n")
    assert with_conversations_found(tiny_config({"data": data})).data.has_conversations == expected


def test_a_quick_look_is_bounded_and_the_search_before_another_trainer_is_not():
    write_records("late.jsonl", [{"input_ids": [1, 2], "labels": [1, label]} for label in [2] * 200 + [-100]])
    data = tiny_config("data.paths=late.jsonl").data
    assert first_file_of_conversations(data) and not shows_conversations(data)
    for number in range(300):
        write_records(f"d/{number}.jsonl", [CHAT])
    assert shows_conversations(tiny_config("data.paths=d").data)


def test_each_stage_is_planned_for_the_files_that_it_has():
    def seconds(*settings):
        return plan(load_config(JOB, "layout={micro_batch: 1, recompute: none}", *settings)).own[
            "predicted_step_seconds"
        ]

    plain = seconds("data.paths=plain.jsonl")
    masked = seconds("data.paths=absent", "data.has_conversations=true")
    assert seconds("data.paths=d") == masked != plain

    stages = {"paths": ["d"], "stages": [{"step": 3, "paths": ["plain.jsonl"]}, {"step": 6, "paths": ["prepared"]}]}
    staged = plan(load_config(JOB, "layout={micro_batch: 1, recompute: none}", {"data": stages}))
    assert [row["predicted_step_seconds"] for row in staged.stages] == [masked, plain, masked]


def test_a_rehearsal_runs_on_the_conversations_and_opens_no_plain_data(launcher):
    config = tiny_config("data.paths=prepared", "data.seq_len=16", "run.eval_every=0", "tune.trial_steps=1")
    resolved, _ = prepare_rehearsal(config, launcher)
    assert resolved.config.data.has_conversations and resolved.sources
    assert rehearse_with(launcher, config)["peak_gib"] > 0
    write_counting("text", 1, 400)
    assert not prepare_rehearsal(tiny_config("data.paths=text"), launcher)[0].sources


@pytest.mark.parametrize("mixer", ["gated_delta_net", "mamba2"])
def test_a_packed_conversation_has_the_loss_in_a_hybrid_that_it_has_alone(run_train, mixer):
    lengths = [9, 2, 14, 6]
    tokens = np.random.default_rng(0).integers(1, 50, sum(lengths))
    mask = tokens % 3 > 0
    write_conversations("chat", tokens, lengths, mask)
    model = {"layers": 2, "hidden": 32, "heads": 2, "vocab": 50, "init_std": 0.2, "layer_types": [mixer, "attention"]}
    data = {"paths": ["chat"], "seq_len": 32, "split": [1]}
    one_sample = "train={global_batch: 1, steps: 1}", "layout.micro_batch=1"
    config = tiny_config({"model": model, "data": data}, *one_sample)
    (line,) = run_train(config)

    shape = Shape.of(config)
    alone = plain_model(shape, initial_weights(shape, config.train.seed))
    losses = []
    for ids, counts in zip(torch.tensor(tokens).split(lengths), torch.tensor(mask).split(lengths), strict=True):
        logits = alone(None, MicroBatch(ids[None], torch.arange(len(ids))[None]))[0]
        losses += functional.cross_entropy(logits[:-1], ids[1:], reduction="none")[counts[1:]].tolist()
    assert line["loss"] == pytest.approx(np.mean(losses), abs=1e-5)


@pytest.mark.parametrize("kind", ["deepspeed", "megatron", "neox", "torchtitan", "command"])
def test_another_trainer_is_refused_epochs(kind):
    with pytest.raises(InputError, match=r"train\.epochs cannot be told to .* Set train\.steps"):
        plan(load_config(JOB, "data.paths=plain.jsonl", "train.epochs=2", f"backend.kind={kind}"))


def test_epochs_are_not_exported_for_another_trainer():
    with pytest.raises(InputError, match=r"train\.epochs"):
        export_config(load_config(JOB, "data.paths=plain.jsonl", "train.epochs=2"), "megatron", Path("job.sh"))
