import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.configs import small_config
from support.indexed import write_indexed

from shardsmith import InputError
from shardsmith.data import documents, sources
from shardsmith.data.indexed import IndexedDataset, IndexedWriter, dtype_for
from shardsmith.data.samples import open_samples
from shardsmith.data.shuffling import Blend, in_units, permute
from shardsmith.resolve.data import resolve_model


def prepared(path, *more):
    config = resolve_model(small_config(path, "unused", *more))
    return sources.prepare_sources(config), config


def tokens_of(path, *more):
    (source,), _ = prepared(path, *more)
    return IndexedDataset(source.prefix).tokens.tolist()


@pytest.mark.parametrize("name", ["uint16", "int32", "uint16_multiseq"])
def test_megatrons_files_are_read_and_written_byte_for_byte(test_data, tmp_path, name):
    truth = json.loads((test_data / "indexed" / f"{name}.json").read_text())
    dataset = IndexedDataset(test_data / "indexed" / name)
    assert [dataset.document(number).tolist() for number in range(dataset.num_documents)] == truth["documents"]
    with IndexedWriter(tmp_path / name, dtype_for(truth["vocab_size"])) as writer:
        for document, lengths in zip(truth["documents"], truth["sequence_lengths"], strict=True):
            writer.add(np.array(document), np.array(lengths), np.arange(len(lengths)) == len(lengths) - 1)
    for file in (f"{name}.bin", f"{name}.idx"):
        assert (tmp_path / file).read_bytes() == (test_data / "indexed" / file).read_bytes()


@pytest.mark.parametrize("suffix", ["idx", "bin"])
def test_a_file_cut_anywhere_is_named(tmp_path, suffix):
    path = Path(f"{write_indexed(tmp_path / 'cut', range(20))}.{suffix}")
    whole = path.read_bytes()
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(InputError, match=rf"cut\.{suffix}.*truncated"):
            IndexedDataset(tmp_path / "cut")


@given(st.integers(1, 700), st.integers(0, 2**64 - 1))
def test_the_shuffle_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


def test_the_shuffle_mixes():
    order = [permute(index, 5000, 1) for index in range(5000)]
    for other in (range(5000), np.roll(order, 1), [permute(index, 5000, 2) for index in range(5000)]):
        assert abs(np.corrcoef(order, other)[0, 1]) < 0.05


@given(st.lists(st.floats(1e-3, 100), min_size=1, max_size=9))
def test_a_blend_keeps_its_shares_and_takes_each_source_in_order(weights):
    blend, taken = Blend(in_units(weights)), Counter()
    for number in range(400):
        source, index = blend.locate(number)
        assert index == taken[source]
        taken[source] += 1
    for source, weight in enumerate(weights):
        assert abs(taken[source] - 400 * weight / sum(weights)) <= 4


def test_each_epoch_and_each_seed_has_an_order_of_its_own(tmp_path):
    found, config = prepared(write_indexed(tmp_path / "counting", range(1000)), "model.vocab=1000")
    training, other = (open_samples(found, config.updated(train={"seed": seed}), "train") for seed in (0, 1))
    size = training.epoch_size
    first, second, reseeded = (
        [one[at + n][0] for n in range(size)] for one, at in ((training, 0), (training, size), (other, 0))
    )
    assert sorted(first) == sorted(second) == sorted(reseeded) and len(set(first)) == size == 56
    assert first != second and first != reseeded


def test_weights_blend_text_with_indexed_data(tmp_path):
    (tmp_path / "a.txt").write_text("a" * 50)
    paths = [str(tmp_path / "a.txt"), str(write_indexed(tmp_path / "b", [7] * 5000))]
    samples = open_samples(*prepared("replaced", {"data": {"paths": paths, "weights": [3, 1]}}), "train")
    assert Counter(samples[number][0] for number in range(400)) == {ord("a"): 300, 7: 100}


def test_text_and_json_lines_as_people_save_them(tmp_path):
    text = "première ligne\nsecond line\u2028\n"
    (tmp_path / "plain.txt").write_text(text)
    (tmp_path / "saved on [windows].txt").write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())
    lines = ["\ufeff" + json.dumps({"id": 1, "text": text}, ensure_ascii=False), "", '{"text": ""}']
    (tmp_path / "lines.JSONL").write_bytes("\r\n".join(lines).encode())
    for path in tmp_path.iterdir():
        assert tokens_of(path) == [*text.encode(), 256]


def test_text_is_tokenized_once_until_it_changes(tmp_path):
    (tmp_path / "a.txt").write_text("x" * 40)
    cached = Path(prepared(tmp_path / "*.txt")[0][0].prefix + ".bin")
    stamp = cached.stat().st_mtime_ns
    assert (tokens_of(tmp_path), cached.stat().st_mtime_ns) == ([ord("x")] * 40 + [256], stamp)
    (tmp_path / "a.txt").write_text("y" * 41)
    assert tokens_of(tmp_path) == [ord("y")] * 41 + [256]


def test_a_hugging_face_tokenizer_gives_its_own_ids_for_text_read_in_pieces(tmp_path, monkeypatch):
    from tokenizers import ByteLevelBPETokenizer
    from transformers import PreTrainedTokenizerFast

    text = Path(json.__file__).read_text()
    trained = ByteLevelBPETokenizer()
    trained.train_from_iterator([text], vocab_size=600, show_progress=False)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="<end>")
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    (tmp_path / "a.txt").write_text(text)
    monkeypatch.setattr(documents, "PIECE_CHARACTERS", 1000)
    choice = f"data.tokenizer={tmp_path / 'tokenizer'}"
    assert tokens_of(tmp_path / "a.txt", choice) == [*tokenizer.encode(text), 600]
    assert prepared(tmp_path / "a.txt", choice)[1].model.vocab == 601


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "fine"}\n{"text": "cut', r"a.jsonl, line 2 is not JSON"),
        ("a.jsonl", b'{"content": "x"}', r"line 1 has no text under 'text'.*content.*data.text_key"),
        ("a.jsonl", b'{"text": "\\ud800"}', r"line 1 has half of"),
        ("a.txt", "café".encode("latin-1"), r"a.txt, line 1 is not UTF-8"),
        ("a.txt", "wide".encode("utf-16-le"), r"a.txt, line 1 is not UTF-8"),
        ("a.txt", b"", r"no text in .*a.txt"),
        ("a.bin", b"\0\0", r"a.bin does not state the width of its integers.*data.token_dtype"),
    ],
)
def test_bad_files_are_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        prepared(tmp_path / name)


def test_a_bad_id_that_the_scan_of_a_huge_file_misses_is_caught_when_read(tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "SCANNED_TOKENS", 8)
    monkeypatch.setattr(sources, "_BLOCK_TOKENS", 8)
    samples = open_samples(*prepared(write_indexed(tmp_path / "big", [1] * 50 + [999] + [1] * 50)), "train")
    with pytest.raises(InputError, match="token id 999 at position 50"):
        [samples[number] for number in range(samples.epoch_size)]


def test_masks_on_indexed_data_do_not_guess_the_end_of_a_document(tmp_path):
    with pytest.raises(InputError, match=r"data\.eod_id"):
        prepared(write_indexed(tmp_path / "a", range(99)), "data.mask_documents=true")
