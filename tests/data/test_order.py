"""The order of samples, across changes of the mix, and the held-out sets."""

import json
import random
import shutil
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.configs import read_metrics
from support.orders import recording, seen, tiny_config, write_counting, write_counting_conversations

from shardsmith import InputError, load_config
from shardsmith.api.data import inspect_step
from shardsmith.checkpoint import catalog
from shardsmith.data.mixing import continued, lost_held_out, new_order
from shardsmith.data.samples import StoredSamples
from shardsmith.data.shuffling import Blend
from shardsmith.data.sources import prepare_sources
from shardsmith.data.streams import Stream
from shardsmith.resolve.data import resolve_model

SIZES = {"web": (0, 2000), "code": (2000, 1000), "books": (3000, 400)}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    for name, place in SIZES.items():
        write_counting(name, *place)


def mix(**weights):
    return {"data": {"paths": list(weights), "weights": list(weights.values())}}


def source_of(row):
    return next(name for name, (first, count) in SIZES.items() if first <= row[0] < first + count)


def ordered(*more, before=None, at=0):
    config = resolve_model(tiny_config(*more))
    sources = prepare_sources(config)
    return continued(before, sources, config, at) if before else new_order(sources, config), config


def rows(order, config, split="train", numbers=None):
    samples = StoredSamples(order, config, split)
    return [tuple(samples[number].tolist()) for number in numbers or range(samples.epoch_size)]


def stream_of(num_tokens, split, seq_len):
    return Stream.new(label="", parts=[], key=0, num_tokens=num_tokens, split=split, seq_len=seq_len)


@given(st.integers(40, 3000), st.sampled_from([[1], [9, 1], [98, 2, 0], [6, 2, 2]]), st.integers(1, 9))
def test_an_epoch_predicts_no_token_twice_and_none_that_is_held_out(num_tokens, split, seq_len):
    stream = stream_of(num_tokens, split, seq_len)
    size, start = stream.num_windows("train", seq_len), stream.first_position(seq_len, 7)
    epochs = [
        [stream.training_window(stream.advance(start, e * size + n, 7)) for n in range(size)] for e in (0, 1, 10**15)
    ]
    held_out = [
        stream.held_out_window(part, n, seq_len)
        for part in ("validation", "test")
        for n in range(stream.num_windows(part, seq_len))
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == sorted(epochs[2])
    predicted = [at + 1 + n for at in epochs[0] + held_out for n in range(seq_len)]
    assert len(set(predicted)) == len(predicted) and max(predicted) < num_tokens
    touched = [{at + n for at in starts for n in range(seq_len + 1)} for starts in (epochs[0], held_out)]
    assert touched[0].isdisjoint(touched[1])
    assert size * seq_len >= stream.sections * (stream.ends[0] - seq_len)


@given(st.integers(2000, 9000), st.lists(st.tuples(st.integers(1, 24), st.integers(0, 90)), min_size=1, max_size=5))
def test_no_token_repeats_within_an_epoch_when_the_length_changes(num_tokens, stages):
    stream = stream_of(num_tokens, [9, 1], 4)
    at, predicted = stream.first_position(4, 1), Counter()
    for seed, (seq_len, samples) in enumerate(stages):
        at = stream.with_seq_len(at, seq_len)
        for one in (stream.advance(at, n, seed) for n in range(samples)):
            predicted.update((one.epoch, stream.training_window(one) + n) for n in range(seq_len))
        at = stream.advance(at, samples, seed)
    assert set(predicted.values()) <= {1}


def test_most_of_an_epoch_outlives_a_doubled_length():
    stream = stream_of(10**9, [98, 2], 4096)
    at = stream.with_seq_len(stream.advance(stream.first_position(4096, 1), 50_000, 1), 8192)
    left = 0.98 * 10**9 - 50_000 * 4096
    assert stream.advance(at, int(0.96 * left / 8192), 1).epoch == 0


@given(st.lists(st.integers(0, 50), min_size=1, max_size=9).filter(any), st.integers(0, 300))
def test_a_blends_counts_are_those_of_its_samples(units, number):
    blend = Blend(units)
    located = Counter(blend.locate(one)[0] for one in range(number))
    assert blend.counts(number) == [located[source] for source in range(len(units))]
    assert blend.counts(sum(units)) == units


def test_a_new_mix_takes_each_source_on_from_where_it_stood():
    order, config = ordered(mix(web=0.9, code=0.1))
    unchanged = rows(order, config, numbers=range(400))
    taken = unchanged[:40]
    for at, weights in ((40, mix(web=0.2, code=0.8)), (60, mix(books=1, web=1)), (80, mix(code=1, books=1, web=2))):
        order, config = ordered(weights, before=order, at=at)
        taken += (new := rows(order, config, numbers=range(at, at + 20)))
        shares = dict(zip(*weights["data"].values(), strict=True))
        for name, count in Counter(map(source_of, new)).items():
            assert abs(count - 20 * shares[name] / sum(shares.values())) <= 1
    for name in ("web", "code"):
        got = [row for row in taken if source_of(row) == name]
        assert got == [row for row in unchanged if source_of(row) == name][: len(got)]
    assert rows(order, config, numbers=range(100)) == taken


def text_of(seed, length):
    return "".join(random.Random(seed).choices("abcdefghijklmnopqrstuvwxyz", k=length))


def test_files_come_and_go_in_a_folder_and_get_weights_later():
    Path("texts").mkdir()
    for name in "abc":
        Path(f"texts/{name}.txt").write_text(text_of(name, 2000))
    order, config = ordered("data.paths=texts", "data.seq_len=8")
    taken = rows(order, config, numbers=range(150))
    Path("texts/b.txt").unlink()
    Path("texts/0.txt").write_text(text_of("new", 2000))
    order, config = ordered("data.paths=texts", "data.seq_len=8", before=order, at=150)
    taken += rows(order, config, numbers=range(150, 300))
    order, config = ordered(mix(**{"texts/c.txt": 3, "texts/a.txt": 1}), "data.seq_len=8", before=order, at=300)
    taken += rows(order, config, numbers=range(300, 400))
    assert len(set(taken)) == 400
    assert sum(bytes(row).decode() in text_of("c", 2000) for row in taken[300:]) == 75


def pieces(samples):
    """Short runs of text, which show a repeat at any offset."""
    return [row[at : at + 8] for row in samples for at in range(len(row) - 8) if 256 not in row[at : at + 8]]


def test_a_file_may_grow_or_be_replaced_but_an_edit_would_repeat_its_text():
    def write(*numbers):
        Path("a.jsonl").write_text("".join(json.dumps({"text": text_of(number, 99)}) + "\n" for number in numbers))

    job = ("data.paths=a.jsonl", "data.seq_len=16")
    write(*range(100))
    order, config = ordered(*job)
    taken, held_out = rows(order, config, numbers=range(200)), rows(order, config, "validation")
    for at, size in ((200, 113), (300, 140)):
        write(*range(size))
        order, config = ordered(*job, before=order, at=at)
        taken += rows(order, config, numbers=range(at, at + 100))
    assert len(order.streams) == 3 and rows(order, config, "validation") == held_out
    assert max(Counter(pieces(taken + held_out)).values()) == 1

    for numbers, more in ((range(1, 140), []), (range(140), ["data.eod_id=0"])):
        write(*numbers)
        with pytest.raises(InputError, match=r"a\.jsonl has been edited"):
            ordered(*job, *more, before=order, at=400)
    write(*range(500, 600))
    assert lost_held_out(ordered(*job, before=order, at=400)[0]) == ["a.jsonl"]


def test_small_files_that_were_read_as_one_cannot_be_parted():
    Path("texts").mkdir()
    for name in "abcdef":
        Path(f"texts/{name}.txt").write_text(text_of(name, 100))
    order, _ = ordered("data.paths=texts")
    Path("texts/b.txt").unlink()
    with pytest.raises(InputError, match=r"texts/a\.txt.* would repeat samples"):
        ordered("data.paths=texts", before=order, at=10)


def test_the_validation_set_is_distinct_spread_and_never_trained_on():
    write_counting("scrap", 3500, 30)  # whose share is less than a sample
    order, config = ordered(mix(web=1, code=1, scrap=2), "run.eval_batches=12")
    held_out = rows(order, config, "validation")
    assert len(set(held_out)) == len(held_out) == 48
    assert Counter(row[0] // 1000 * (row[0] >= 2000) for row in held_out) == {0: 27, 2: 20, 3: 1}  # code has 20
    assert {row[0] // 250 for row in held_out} >= set(range(12))
    trained = {token for row in rows(order, config, numbers=range(4000)) for token in row}
    assert len(trained) > 2500 and trained.isdisjoint(token for row in held_out for token in row)


def test_val_loss_of_one_model_is_one_number_whatever_the_mix_becomes(run_train):
    still = ("optimizer.lr=0", "model.init_std=0.5")
    first = run_train(tiny_config(*still, mix(web=0.9, code=0.1), "train.steps=2"))[-1]["val_loss"]
    for steps, change in (
        (4, [mix(web=0.2, code=0.8)]),
        (6, [mix(books=1, code=1), "train.seed=2", "data.split=[1,1]"]),
    ):
        assert (
            run_train(tiny_config(*still, *change, f"train.steps={steps}"), allow_changes=True)[-1]["val_loss"] == first
        )
    Path("web.bin").unlink()
    with pytest.raises(InputError, match="val_loss: will be of another set, since the tokens of web are gone"):
        run_train(load_config("runs/default/config.yaml", "train.steps=8"))


def test_reordered_sources_and_prepared_text_are_no_change(run_train):
    from shardsmith.api import data

    Path("texts").mkdir()
    for name in "ab":
        Path(f"texts/{name}.txt").write_text(text_of(name, 2000))
    run_train(tiny_config(mix(texts=1, code=3), "train.steps=1"))
    data.prepare(data.data_settings(["texts"], {}), Path("prepared"))
    Path("prepared.shardsmith.json").unlink()
    assert len(run_train(tiny_config(mix(code=0.75, prepared=0.25), "data.eod_id=256", "train.steps=2"))) == 2


@pytest.mark.long
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.sweep) for seed in range(1, 30))])
def test_any_history_repeats_no_sample_and_loses_no_milestone(launcher, run_train, monkeypatch, tmp_path, seed):
    write_counting_conversations("code", 2000, [2, 3, 2, 5, 4, 3] * 5)  # few, so that epochs end
    recording(launcher, monkeypatch)
    generator, folder, steps, milestones = random.Random(seed), Path("runs/first").absolute(), 6, {3, 6}
    run_train(
        tiny_config(mix(web=2, code=1), "run.dir=runs/first", "train.steps=6", "run={keep_every: 3, keep_last: 1}")
    )
    originals = {}
    actions = ["stop", "copy", "move", "reweight", "reweight", "extend", "go back"]
    for number, action in enumerate(generator.sample(actions, len(actions)) + generator.choices(actions, k=2)):
        more, options = ["run.keep_every=null", "run.save_every=2", "run.stop_every=null"], {}
        steps += generator.randint(1, 4)
        if action == "copy":
            originals[folder] = (catalog.saved_steps(folder / "checkpoints"), read_metrics(folder))
            folder = shutil.copytree(folder, tmp_path / f"copies/{number}")
        elif action == "move":
            folder = Path(shutil.move(folder, tmp_path / f"moved-{number}"))
            monkeypatch.chdir(tmp_path)
        elif action == "reweight":
            names = generator.sample(list(SIZES), generator.randint(1, 3))
            more += [mix(**{str(tmp_path / "project" / name): generator.randint(1, 9) for name in names})]
        elif action == "stop":
            more += ["run.stop_every=1"]
        elif action == "go back":
            options["step"] = back = generator.choice(catalog.saved_steps(folder / "checkpoints"))
            milestones = {step for step in milestones if step < back} | {back}
        config = load_config(folder / "config.yaml", f"train.steps={steps}", *more)
        run_train(config, allow_changes=action in ("reweight", "go back"), **options)
        assert milestones <= set(catalog.saved_steps(folder / "checkpoints"))

    last, trained = read_metrics(folder)[-1]["step"], seen(folder)
    taken = [tuple(row) for step in range(1, last + 1) for row in trained[step]]
    for name in SIZES:
        its, epoch = (
            [row for row in taken if source_of(row) == name],
            len(rows(*ordered(mix(**{str(tmp_path / "project" / name): 1})))),
        )
        assert all(len(set(its[at : at + epoch])) == len(its[at : at + epoch]) for at in range(0, len(its), epoch))
    chat = mix(**{str(tmp_path / "project" / "code"): 1})
    whole_epoch = sorted(token for row in rows(*ordered(chat)) for token in row if token)
    said = [token for row in taken if source_of(row) == "code" for token in row if token]
    for at in range(0, len(said), len(whole_epoch)):
        in_epoch = sorted(said[at : at + len(whole_epoch)])
        assert len(set(in_epoch)) == len(in_epoch) and set(in_epoch) <= set(whole_epoch)
    for step in range(1, last + 1):
        shown = inspect_step([str(folder)], step, None, None, 0)["samples"]
        assert [one["ids"] + [0] * one.get("padding", 0) for one in shown] == trained[step]
    for original, state in originals.items():
        assert (catalog.saved_steps(original / "checkpoints"), read_metrics(original)) == state
