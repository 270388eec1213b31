"""Index maps, masks and ids that cannot be the model's are never trained on."""

import logging
from pathlib import Path

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from support.indexed import write_indexed
from support.orders import tiny_config
from support.vocabularies import own_tokenizer, sentences, write_documents
from test_prepare import prepare

from shardsmith import InputError
from shardsmith.data.sources import prepare_sources
from shardsmith.resolve.data import resolve_model

VOCAB = 50257


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "shardsmith")
    Path("d").mkdir()


def text_like(size, vocab=VOCAB, seed=0):
    return np.random.default_rng(seed).zipf(1.2, size) % vocab


def taken(*paths, vocab=VOCAB, **data):
    config = resolve_model(tiny_config({"data": {"paths": list(paths), **data}, "model": {"vocab": vocab}}))
    return [origin.file for source in prepare_sources(config) for origin in source.origins]


def index_maps():
    """As Megatron and NeoX shuffle documents and samples, and as packing leaves offsets and positions."""
    generator = np.random.default_rng(0)
    lengths = generator.integers(20, 200, 300)
    return [
        generator.permutation(np.tile(np.arange(40, 3000, dtype=np.int32), 3)),
        generator.permutation(9000).astype(np.uint32),
        generator.permutation(3_000_000).astype(np.uint32),
        np.stack([np.sort(generator.integers(3000, size=500)), generator.integers(900, size=500)], axis=1),
        np.zeros(7, np.int32),
        lengths.cumsum(),
        np.concatenate([np.arange(length) for length in lengths]),
        generator.permutation(20_000)[:18_000],
    ]


@pytest.mark.parametrize("kind", ["indexed", "npy", "raw"])
def test_index_maps_are_left_out_whatever_they_are_called(kind, caplog):
    tokens = text_like(5000).astype(np.uint16)
    if kind == "indexed":
        write_indexed(Path("d/web"), tokens, VOCAB)
    elif kind == "npy":
        np.save("d/web.npy", tokens)
    else:
        tokens.tofile("d/web.npy")
    for number, array in enumerate(index_maps()):
        np.save(f"d/part-{number}.npy", array)
    for number, dtype in (1, "<i8"), (1, "<u4"), (5, "<i8"), (6, "<u2"):
        index_maps()[number].astype(dtype).tofile(f"d/without-header-{number}{dtype[1:]}.npy")
    assert taken("d") == ["d/web" if kind == "indexed" else "d/web.npy"]
    assert "Left out: index maps" in caplog.text


def test_no_shard_of_real_text_is_taken_for_an_index_map_or_a_mask():
    source = np.frombuffer(Path(logging.__file__).read_bytes(), np.uint8)
    for number, size in enumerate([30, 100, 100, 1000, 70_000]):
        np.save(f"d/{number}.npy", source[500 * number :][:size].astype(np.uint16))
        source[500 * number :][:size].astype(np.uint16).tofile(f"d/{number}.bin")
    assert len(taken("d/*.npy", token_dtype="uint16")) == len(taken("d/*.bin", token_dtype="uint16")) == 5


def test_a_prefix_that_megatron_has_used_is_still_its_dataset():
    write_indexed(Path("d/web"), text_like(5000), VOCAB)
    cache = Path("d/web/cache/GPTDataset_indices")
    cache.mkdir(parents=True)
    (cache / "0f-GPTDataset-train-description.txt").write_text("{}")
    for number, array in enumerate(index_maps()[:2]):
        np.save(cache / f"0f-GPTDataset-train-{number}.npy", array)
    assert taken("d/web") == taken("d") == ["d/web"]
    with pytest.raises(InputError, match="both files of tokens and other files"):
        taken(str(cache))


def test_unlike_arrays_are_refused_with_their_kinds():
    np.save("d/ids.npy", text_like(5000).astype(np.uint16))
    np.save("d/lengths.npy", text_like(300, 900).astype(np.int32))
    with pytest.raises(InputError, match=r"d holds unlike arrays: .npy of uint16 \(ids.npy\); .npy of int32 \(lengths"):
        taken("d")
    assert taken("d/ids*") == ["d/ids.npy"]
    lengths = np.random.default_rng(0).integers(50, 500, 3000)
    np.save("d/lengths.npy", lengths.astype(np.uint16))
    with pytest.raises(InputError, match=r"evenly spread values as .npy of uint16 \(lengths"):
        taken("d")
    text_like(5000).astype(np.uint16).tofile("d/ids.bin")
    lengths.astype(np.uint32).tofile("d/lengths.bin")
    with pytest.raises(InputError, match=r"unlike arrays: uint16 \(ids.bin\); uint32 \(lengths.bin\)"):
        taken("d/*.bin")


def test_a_mask_that_hides_nothing_is_left_out():
    np.save("d/input_ids.npy", text_like(20_000).reshape(200, 100))
    np.save("d/attention_mask.npy", mask := np.ones((200, 100), np.int64))
    assert taken("d") == ["d/input_ids.npy"]
    mask[77, 3] = 0
    np.save("d/attention_mask.npy", mask)
    with pytest.raises(InputError, match=r"attention_mask\.npy is a loss mask"):
        taken("d")


MASKS = {
    "bool": lambda ids, counts: np.save("d/other.npy", counts),
    "labels": lambda ids, counts: np.save("d/other.npy", np.where(counts, ids, -100)),
    "float": lambda ids, counts: np.save("d/other.npy", counts.astype(np.float32)),
    "weights": lambda ids, counts: np.save("d/other.npy", counts * 0.5),
    "floats with no header": lambda ids, counts: counts.astype("<f4").tofile("d/other.bin"),
    "narrow labels": lambda ids, counts: np.where(counts, ids % 999, -100).astype("<i2").tofile("d/other.bin"),
    "OLMo": lambda ids, counts: counts.tofile("d/other.npy"),
    "labels with no header": lambda ids, counts: np.where(counts, ids, -100).astype("<i4").tofile("d/other.bin"),
    "NeoX": lambda ids, counts: write_indexed(Path("d/other"), np.where(counts, ids, -100), 10**5),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_beside_the_tokens_is_refused_even_if_only_they_are_named(kind):
    ids = text_like(4000)
    ids.astype(np.uint16).tofile("d/tokens.npy")
    MASKS[kind](ids, np.arange(4000) % 40 > 30)
    for entry in "d", "d/tokens.npy":
        with pytest.raises(InputError, match=r"other\.\w+ is a loss mask for tokens\.npy"):
            taken(entry)


def write_table(**columns):
    pyarrow.parquet.write_table(pyarrow.table(columns), "d/rows.parquet")


@pytest.mark.parametrize(
    ("name", "hidden"), [("targets", -100), ("targets", -1), ("loss_mask", 0), ("label_weights", 0)]
)
def test_a_tables_unknown_mask_is_refused_however_late_it_first_hides_a_token(name, hidden):
    ids = text_like(6000).reshape(1500, 4)
    mask = ids.copy() if name == "targets" else np.ones_like(ids)
    mask[1400, 2] = hidden
    write_table(input_ids=ids.tolist(), **{name: mask.tolist()})
    for reading in lambda: taken("d"), lambda: prepare(["d"], Path("out")):
        with pytest.raises(InputError, match=f"column '{name}' of d/rows.parquet is a loss mask"):
            reading()


def test_labels_that_hide_only_padding_are_no_mask():
    ids = [[*row, 0] for row in text_like(400).reshape(100, 4).tolist()]
    labels = [[-100, *row[1:4], -100] for row in ids]
    flags = [[1, 1, 1, 1, 0]] * 100
    write_table(input_ids=ids, labels=labels, attention_mask=flags, token_type_ids=[[0, 0, 1, 1, 0]] * 100)
    assert prepare(["d"], Path("out")) == [row[:4] for row in ids]


def test_a_split_with_a_longer_name_is_held_out():
    from datasets import Dataset, DatasetDict

    splits = ("train_sft", "test_sft", "test_gen", "validation_matched")
    DatasetDict({name: Dataset.from_dict({"text": [name * 9]}) for name in splits}).save_to_disk("saved")
    assert [Path(file).parent.name for file in taken("saved")] == ["train_sft"]
    for folder in "train_sft", "test_sft", "dev_notes":
        write_documents(f"d/{folder}/0.jsonl", sentences(3))
    assert taken("d") == ["d/dev_notes/0.jsonl", "d/train_sft/0.jsonl"]
    assert len(taken("d", formats={"test_sft/0.jsonl": "jsonl"})) == 3


def write_shard(name, tokenizer, seed):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    file = TokenizedFile("d", name, tokenizer_name_or_path=tokenizer, save_final_metadata=True, token_size=2)
    file.write(text_like(900, 60, seed).tolist(), None)
    file.close()


def test_shards_of_different_tokenizers_are_refused(tmp_path):
    write_shard("a.ds", "some-lab/words", 0)
    write_shard("b.ds", "/models/words/tokenizer.json", 1)
    assert len(taken("d")) == 2
    with pytest.raises(InputError, match=r"some-lab/words, and .* was tokenized with bytes"):
        taken("d", write_documents("docs.jsonl", sentences(9)))
    write_shard("b.ds", "some-lab/letters", 1)
    with pytest.raises(InputError, match=r"a\.ds was tokenized with some-lab/words, and .*b\.ds .* some-lab/letters"):
        taken("d")
    for number, name in enumerate(["one", "another"]):  # two names for one vocabulary
        own_tokenizer(name, {})
        write_shard(f"{'ab'[number]}.ds", str(tmp_path / name / "tokenizer.json"), number)
    assert len(taken("d")) == 2


def test_ids_that_are_too_narrow_for_the_vocabulary_are_refused():
    wrapped = np.random.default_rng(0).integers(128256, size=3000).astype(np.uint16)
    np.save("wrapped.npy", wrapped)
    write_indexed(Path("wrapped_pair"), wrapped)
    for entry in "wrapped.npy", "wrapped_pair":
        with pytest.raises(InputError, match=r"holds uint16, which is too narrow for a vocabulary of 128,256"):
            taken(entry, vocab=128256)
    np.save("smaller.npy", text_like(3000).astype(np.uint16))
    assert taken("smaller.npy", vocab=128256) == ["smaller.npy"]
    with pytest.raises(InputError, match="cannot even hold the id that ends a document"):
        taken("smaller.npy", vocab=128256, eod_id=128001)


def test_masks_are_refused_where_no_document_has_the_end_token():
    prepare([write_documents("docs.jsonl", sentences(9))], Path("ended"), eod_id=7)
    assert taken("ended", mask_documents=True, eod_id=7) == taken("ended", eod_id=256) == ["ended"]
    with pytest.raises(InputError, match="documents of ended do not end with the id 256"):
        taken("ended", mask_documents=True, eod_id=256)
