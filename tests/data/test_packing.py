"""Conversations in samples: how they are packed, ordered and held out, and which of their tokens count."""

import hashlib
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
from support.configs import read_metrics
from support.orders import recording, seen, tiny_config, write_conversations, write_counting
from support.orders import write_counting_conversations as write_chat
from typer.testing import CliRunner

from shardsmith import InputError, load_config
from shardsmith.api.evaluating import evaluate_with
from shardsmith.cli.main import app
from shardsmith.data.inheriting import inherited_order
from shardsmith.data.mixing import continued, new_order
from shardsmith.data.order import DataOrder
from shardsmith.data.packing import Packing, patterns_for
from shardsmith.data.packing_checks import check_conversations
from shardsmith.data.samples import StoredSamples
from shardsmith.data.sources import prepare_sources
from shardsmith.data.targets import Sample, targets_of
from shardsmith.resolve.data import resolve_model
from shardsmith.resolve.epochs import with_epochs_counted
from shardsmith.resolve.saved import stored_at
from shardsmith.run_folder import RunFolder
from shardsmith.training.batches import _mtp_columns

STORED_RUN = "runs/default/config.yaml"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def some_lengths(count, longest, seed=0):
    return random.Random(seed).choices(range(2, longest + 1), k=count)


def opened(*more):
    config = resolve_model(tiny_config(*more))
    return prepare_sources(config), config


def conversations(order, config, split="train", numbers=None):
    samples = StoredSamples(order, config, split)
    found = []
    for sample in map(samples.read, range(samples.epoch_size) if numbers is None else numbers):
        assert len(sample.tokens) == config.data.seq_len + 1
        if sample.lengths:
            assert np.array_equal(sample.mask, sample.tokens[: len(sample.mask)] % 3 > 0)
            found += [tuple(part.tolist()) for part in np.split(sample.tokens, np.cumsum(sample.lengths))[:-1]]
    return found


def log_normal(count, median, sigma, capacity):
    lengths = np.random.default_rng(0).lognormal(math.log(median), sigma, count).astype(int) + 2
    return lengths[lengths <= capacity]


@pytest.mark.parametrize(("median", "sigma", "capacity"), [(300, 0.8, 2049), (600, 0.6, 2049), (600, 0.3, 2049)])
def test_a_few_thousand_conversations_leave_under_two_percent_of_padding(median, sigma, capacity):
    lengths = log_normal(2000, median, sigma, capacity)
    packing = Packing(np.arange(len(lengths)), lengths, patterns_for(lengths, capacity), key=1)
    samples = [packing[index] for index in range(len(packing))]
    assert sorted(number for sample in samples for number in sample) == list(range(len(lengths)))
    assert max(lengths[sample].sum() for sample in samples) <= capacity
    assert lengths.sum() > 0.98 * capacity * len(samples)


def test_many_small_datasets_are_packed_together():
    lengths = log_normal(600, 20, 0.7, 129)
    Path("chats").mkdir()
    for number, part in enumerate(np.array_split(lengths, 40)):
        write_conversations(f"chats/{number}", np.full(part.sum(), 100 + number), part, np.ones(part.sum()))
    order = new_order(*opened("data.paths=chats", "data.seq_len=128", "data.split=[1]"))
    assert lengths.sum() > 0.98 * 129 * order.training_samples


def test_the_order_of_conversations_never_changes():
    write_chat("chat", 1, [2 + number**2 % 13 for number in range(300)])
    sources, config = opened("data.paths=chat", "data.seq_len=16")
    sources[0].parts = [sources[0].parts[0]._replace(digest="a digest")]  # which has its own tests
    order = new_order(sources, config)
    found = [conversations(order, config, "validation"), conversations(order, config, numbers=range(50))]
    config = config.updated(data={"seq_len": 40})
    found.append(conversations(continued(order, sources, config, 50), config, numbers=range(50, 200)))
    assert hashlib.sha256(json.dumps(found).encode()).hexdigest()[:16] == "be1862af1be1c37e"


@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(2, 40))])
def test_no_history_repeats_or_skips_a_conversation(seed):
    generator = random.Random(seed)
    written = {name: write_chat(name, first, some_lengths(60, 9, seed)) for name, first in (("a", 1), ("b", 1000))}
    write_counting("text", 2000, 2000)
    order, at, taken = DataOrder(), 0, []
    for _ in range(16):
        names = generator.sample(["a", "b", "text"], generator.randint(1, 3))
        data = {"paths": names, "weights": [generator.randint(1, 3) for _ in names], "split": [1]}
        data["seq_len"] = generator.choice([8, 8, 12, 30])
        sources, config = opened({"data": data, "train": {"seed": generator.randrange(2)}})
        order = continued(order, sources, config, at)
        order = DataOrder.model_validate_json(order.model_dump_json())
        count = generator.randint(1, 40)
        taken += conversations(order, config, numbers=range(at, at + count))
        at += count
    for whole in written.values():
        its = [conversation for conversation in taken if conversation in whole]
        assert len(its) > len(whole)
        for start in range(0, len(its), len(whole)):
            epoch = its[start : start + len(whole)]
            assert len(set(epoch)) == len(epoch)


def test_held_out_conversations_are_spread_and_stay_the_same_at_any_length_and_in_a_branch():
    first, second = write_chat("a", 1, some_lengths(200, 9)), write_chat("b", 2000, some_lengths(100, 9))
    held_out = []
    for seq_len in (8, 50):
        sources, config = opened("data.paths=[a,b]", f"data.seq_len={seq_len}", "run.eval_batches=99")
        order = new_order(sources, config)
        held_out.append(sorted(conversations(order, config, "validation")))
        assert sorted(conversations(order, config) + held_out[-1]) == first + second
    assert held_out[0] == held_out[1]
    assert {first.index(one) // 20 for one in held_out[0] if one in first} == set(range(10))

    sources, config = opened("data.paths=b", "data.seq_len=20", "data.split=[1,1]", "run.eval_batches=99")
    branch = inherited_order(order, sources, config)
    assert sorted(conversations(branch, config, "validation")) == [one for one in held_out[0] if one in second]


def test_a_conversation_keeps_to_itself_whatever_the_settings_for_documents_are():
    data = tiny_config("data={eod_id: 9, mask_documents: true, mask_eod_loss: true}").data
    sample = Sample(np.array([1, 9, 2, 9, 3, 4, 5, 0, 0]), np.array([1, 1, 1, 1, 1, 0, 1], bool), lengths=(4, 3))
    is_counted, starts = targets_of(sample, data)
    assert is_counted.tolist() == [1, 1, 1, 0, 0, 1, 0, 0]
    assert starts.tolist() == [0, 0, 0, 0, 4, 4, 4, 7]
    ahead = _mtp_columns(sample.tokens[None, 1:], is_counted[None].astype(np.float32), starts[None], depths=2)
    assert ahead["mtp_weights"][0].tolist() == [[1, 1, 0, 0, 1, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0, 0]]


def test_a_few_that_are_too_long_are_left_out_and_more_are_refused_in_any_stage(run_train, caplog):
    written = write_chat("chat", 1, [5] * 36 + [9, 9, 70, 100])
    sources, config = opened("data.paths=chat", "data.seq_len=8", "data.split=[1]")
    check_conversations(sources, config)
    assert "2 of the 40 conversations of chat are too long" in caplog.text
    assert sorted(conversations(new_order(sources, config), config)) == written[:38]

    stages = {"data": {"stages": [{"step": 3, "seq_len": 4}]}}
    with pytest.raises(InputError, match=r"(?s)stage from step 3.* 4 of the 40 .*data\.seq_len=64"):
        run_train(tiny_config("data.paths=chat", "data.seq_len=8", stages))
    assert not Path("runs/default/metrics.jsonl").exists()


def test_inspect_says_in_words_which_tokens_count():
    write_conversations("chat", list(b"Q:hi A:yoQ:a A:b"), [9, 7], [char == "1" for char in "0000000110000001"])
    settings = ["data.paths=chat", "data.seq_len=20", "data.split=[1]", "train.global_batch=1"]
    settings += ["model={layers: 1, hidden: 4, heads: 1}"]
    for arguments in (["chat"], ["--step", "1", *settings]):
        shown = CliRunner().invoke(app, ["data", "inspect", *arguments]).output
        assert "  no loss  'Q:hi A:'\n  loss     'yo'\n" in shown
        assert "  no loss  'Q:a A:'\n  loss     'b'\n" in shown
    assert "16 tokens, of which 3 count, and 5 of padding" in shown


def test_epochs_read_every_conversation_and_eval_counts_what_validation_does(launcher, run_train, monkeypatch):
    recording(launcher, monkeypatch)
    write_chat("chat", 1, some_lengths(30, 9))
    held_out = write_chat("other", 300, some_lengths(9, 9))
    job = "data.paths=chat", "data.seq_len=8", "data.validation_paths=other"
    base = tiny_config(*job).model_dump(exclude_unset=True)
    order = new_order(*opened(*job))
    trained = {token for one in conversations(order, opened(*job)[1]) for token in one}

    assert len(run_train(load_config(base, "train.epochs=0.5"))) == math.ceil(order.training_samples / 2 / 4)
    lines = run_train(load_config(STORED_RUN, "train.epochs=2"))
    assert len(lines) == math.ceil(2 * order.training_samples / 4)
    rows = [row for step in seen("runs/default").values() for row in step][: 2 * order.training_samples]
    assert sorted(token for row in rows for token in row if token) == sorted([*trained, *trained])
    stored = load_config(STORED_RUN)
    assert stored.data.has_conversations and with_epochs_counted(stored).train.steps == stored.train.steps == len(lines)
    assert json.loads(RunFolder(Path("runs/default")).status.read_text())["steps"] == len(lines)

    scores = evaluate_with(launcher, *stored_at(RunFolder(Path("runs/default")), None))
    assert scores["losses"] == pytest.approx(lines[-1]["val_losses"])
    assert scores["sources"]["other"]["tokens"] == sum(token % 3 > 0 for one in held_out for token in one[1:])

    branch = load_config(STORED_RUN, "run={dir: runs/b, init_from: runs/default}")
    with pytest.raises(InputError, match="counts the parent's too"):
        with_epochs_counted(branch)
    write_counting("text", 1000, 801)
    more = "run={dir: runs/b, init_from: runs/default}", "data={paths: [text], split: [1]}", "train.epochs=1"
    samples = new_order(*opened("data={paths: [text], split: [1], seq_len: 8}")).training_samples
    assert with_epochs_counted(load_config(STORED_RUN, *more)).train.steps == len(lines) + math.ceil(samples / 4)


def test_steps_in_which_no_token_counts_neither_give_nan_nor_look_like_divergence(run_train):
    write_conversations("silent", np.arange(100), [5] * 20, np.zeros(100))
    write_counting("text", 100, 400)
    stages = {"data": {"stages": [{"step": 2, "paths": ["text"]}]}}
    run_train(tiny_config("data.paths=silent", "data.split=[2,1,1]", "train.steps=3", stages))
    first, *_, last = read_metrics("runs/default")
    assert (first["loss"], first["grad_norm"], last["val_loss"], last["test_loss"]) == (0, 0, None, None)


def test_the_latest_length_holds_and_ambiguous_epochs_are_refused():
    base = tiny_config("data.paths=[a,b]").model_dump(exclude_unset=True)
    in_epochs = load_config(base, "train.tokens=64", "train.epochs=1.5")
    assert in_epochs.uncounted_epochs == 1.5
    for written in ([base, "train.epochs=2"], [in_epochs.model_dump(mode="json")]):
        assert load_config(*written).uncounted_epochs
        for length, steps in (("train.steps=7", 7), ("train.tokens=32", 2)):
            config = load_config(*written, length)
            assert (config.run.epoch_budget, config.train.steps) == (None, steps)
    for ambiguous in ("data.weights=[1,2]", {"data": {"stages": [{"step": 2, "seq_len": 8}]}}):
        with pytest.raises(InputError, match=r"cannot go with train\.epochs"):
            load_config(base, "train.epochs=2", ambiguous)
    with pytest.raises(InputError, match=r"cannot go with train\.steps"):
        load_config(base, {"train": {"epochs": 2, "steps": 3}})
