"""Tokens and text as people hold them. Each file is written by its own library, or else by its specification."""

import json
import resource
import struct

import numpy as np
import pytest
from support.configs import small_config

from shardsmith import InputError
from shardsmith.api.data import data_settings, prepare
from shardsmith.config.settings import DataSettings
from shardsmith.data.indexed import IndexedDataset
from shardsmith.data.listing import match_held_out
from shardsmith.data.mixing import continued, new_order, with_held_out
from shardsmith.data.samples import StoredSamples
from shardsmith.data.sources import prepare_sources
from shardsmith.data.tokenizers import TokenizerChoice, load_tokenizer, vocabulary_size
from shardsmith.resolve.data import resolve_model

TEXTS = [f"Document {number} says that {'shards ' * (number % 7)}are é fine.\nAnd more." for number in range(60)]


def ids_below(vocab):
    return np.random.default_rng(0).integers(vocab, size=3000)


def datatrove(folder, ids, width):
    from datatrove.pipeline.tokens.tokenizer import TokenizedFile

    file = TokenizedFile(
        str(folder), "000.ds", tokenizer_name_or_path="gpt2", save_final_metadata=True, token_size=width
    )
    for document in np.array_split(ids, 7):
        file.write(document.tolist(), None)
    file.close()


def llm_c(folder, ids, width):
    header = struct.pack("<3i", *{2: (20240520, 1), 4: (20240801, 7)}[width], len(ids)).ljust(1024, b"\0")
    (folder / "fineweb_train_000001.bin").write_bytes(header + ids.astype(f"<u{width}").tobytes())
    (folder / "fineweb_val_000000.bin").write_bytes(header + ids[::-1].astype(f"<u{width}").tobytes())


def olmo(folder, ids, width):
    np.memmap(folder / "part-0-00000.npy", f"<u{width}", "w+", shape=ids.shape)[:] = ids
    (folder / "part-0-00000.csv.gz").write_bytes(b"")


def saved_ids(folder, ids, _):
    from datasets import Dataset

    rows = [row.tolist() for row in np.array_split(ids, 7)]
    padded = {"input_ids": [[*row, 0, 0] for row in rows], "attention_mask": [[1] * len(row) + [0, 0] for row in rows]}
    Dataset.from_dict(padded).save_to_disk(folder)


def parquet_ids(folder, ids, _):
    from datasets import Dataset

    Dataset.from_dict({"input_ids": ids.reshape(30, -1).tolist()}).to_parquet(folder / "part.parquet")


WRITERS = {
    "datatrove": datatrove,
    "npy": lambda folder, ids, width: np.save(folder / "a.npy", ids.astype(f"<u{width}")),
    "npy in rows": lambda folder, ids, _: np.save(folder / "a.npy", ids.astype(">i8").reshape(30, -1)),
    "olmo": olmo,
    "llm.c": llm_c,
    "nanoGPT": lambda folder, ids, width: ids.astype(f"<u{width}").tofile(folder / "train.bin"),
    "save_to_disk": saved_ids,
    "parquet": parquet_ids,
}


def sources_of(folder, vocab, *more):
    config = resolve_model(small_config(folder, folder.parent / "run", f"model.vocab={vocab}", *more))
    return prepare_sources(config), config


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "data").mkdir()
    return tmp_path / "data"


@pytest.mark.parametrize(("vocab", "width"), [(50257, 2), (50257, 4), (128256, 4)])
@pytest.mark.parametrize("kind", WRITERS)
def test_each_format_gives_the_same_tokens(kind, vocab, width, folder, tmp_path):
    WRITERS[kind](folder, ids := ids_below(vocab), width)
    (source,), config = sources_of(folder, vocab, f"data.cache_dir={tmp_path / 'cache'}")
    assert np.array_equal(source.mapped(), ids)
    assert (tmp_path / "cache").exists() == (kind in ("save_to_disk", "parquet"))  # the others are read in place
    samples = StoredSamples([source], config, "train")
    for number in range(20):
        start = samples.locate(number)[1]
        assert np.array_equal(samples[number], ids[start : start + 17])


def test_a_vocabulary_that_fills_a_width_tells_nothing(folder):
    ids_below(100277).astype("<u4").tofile(folder / "train.bin")
    with pytest.raises(InputError, match=r"nearly any 16 bits.*data\.token_dtype"):
        sources_of(folder, 65536)


def test_ascii_bytes_are_not_taken_for_wider_ids(folder):
    (folder / "train.bin").write_bytes(b"Plain words, as bytes.\n " * 200)
    with pytest.raises(InputError, match=r"ASCII bytes.*data\.token_dtype"):
        sources_of(folder, 50257)


def test_a_stated_width_that_is_too_narrow_is_refused(folder):
    ids_below(50257).astype("<u4").tofile(folder / "train.bin")
    with pytest.raises(InputError, match="holds uint32"):
        sources_of(folder, 50257, "data.token_dtype=uint16")


def test_a_dataset_saved_again_gives_what_its_library_loads(folder, tmp_path):
    from datasets import Dataset, load_from_disk

    rows = Dataset.from_dict({"input_ids": ids_below(999)[:1800].reshape(9, -1).tolist()})
    rows.save_to_disk(folder, num_shards=3)
    rows.select([1, 5]).save_to_disk(folder)
    (source,), _ = sources_of(folder, 999, f"data.cache_dir={tmp_path / 'cache'}")
    assert source.mapped().tolist() == np.ravel(list(load_from_disk(folder)["input_ids"])).tolist()


def test_a_saved_dataset_as_a_validation_set_gives_its_held_out_split(folder):
    from datasets import Dataset, DatasetDict

    DatasetDict({name: Dataset.from_dict({"text": [name]}) for name in ("train", "validation")}).save_to_disk(folder)
    (match,) = match_held_out("v", [str(folder)], DataSettings(paths=[str(folder)], seq_len=16))
    assert [file.path.parent.name for file in match.files] == ["validation"]


def test_a_width_in_doubt_is_asked_for(folder):
    (ids := ids_below(200)).astype(np.uint8).tofile(folder / "train.bin")
    with pytest.raises(InputError, match=r"does not state the width.*data\.token_dtype"):
        sources_of(folder, 200)
    assert np.array_equal(sources_of(folder, 200, "data.token_dtype=uint8")[0][0].mapped(), ids)


@pytest.mark.parametrize("kind", ["datatrove", "npy", "llm.c"])
def test_a_truncated_file_is_named(kind, folder):
    WRITERS[kind](folder, ids_below(999), 2)
    path = next(one for one in sorted(folder.iterdir()) if one.suffix in (".ds", ".npy", ".bin"))
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{path.name} is truncated"):
        sources_of(folder, 999)


def test_a_binary_file_of_no_known_kind_is_named_as_such(folder):
    ids_below(50257).astype(np.uint16).tofile(folder / "shard.dat")
    with pytest.raises(InputError, match=r"shard\.dat is a binary file of no known kind.*Parquet.*\.npy"):
        sources_of(folder, 50257)
    assert sources_of(folder, 50257, {"data": {"formats": {"shard.dat": "tokens"}}})[0][0].num_tokens == 3000


def prepared(tmp_path, *arguments, **options):
    prepare(data_settings(list(map(str, arguments)), options), tmp_path / "out")
    dataset = IndexedDataset(tmp_path / "out")
    return [dataset.document(number).tolist() for number in range(dataset.num_documents)]


def test_a_saved_dataset_gives_its_training_split(folder, tmp_path):
    from datasets import Dataset, DatasetDict

    splits = {"train": Dataset.from_dict({"text": TEXTS}), "test": Dataset.from_dict({"text": ["held out"]})}
    DatasetDict(splits).save_to_disk(folder, num_shards={"train": 3, "test": 1})
    assert prepared(tmp_path, folder) == [[*text.encode(), 256] for text in TEXTS]


@pytest.mark.parametrize("kind", ["unigram", "bpe"])
def test_a_sentencepiece_model_gives_its_own_ids(kind, folder, tmp_path, monkeypatch):
    import sentencepiece
    from transformers import AutoTokenizer

    options = {"vocab_size": 310, "byte_fallback": True, "remove_extra_whitespaces": False, "minloglevel": 2}
    options |= {"model_type": kind, "hard_vocab_limit": False, "model_prefix": str(folder / "tokenizer")}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(TEXTS), **options)
    theirs = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
    texts = [*TEXTS[:5], "a literal </s> stays text"]
    (path := tmp_path / "docs.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    for name in folder, folder / "tokenizer.model":
        assert prepared(tmp_path, path, tokenizer=str(name)) == [
            [*theirs.encode(one), theirs.eos_id()] for one in texts
        ]
        assert vocabulary_size(TokenizerChoice(str(name))) == theirs.get_piece_size()
    monkeypatch.setattr("shardsmith.data.documents.PIECE_CHARACTERS", 200)
    (path := tmp_path / "long.txt").write_text(whole := " ".join(TEXTS))
    assert prepared(tmp_path, path, tokenizer=str(folder)) == [[*theirs.encode(whole), theirs.eos_id()]]

    (exported := tmp_path / "exported").mkdir()
    (exported / "config.json").write_text('{"model_type": "llama"}')
    load_tokenizer(TokenizerChoice(str(folder))).save(exported)
    assert AutoTokenizer.from_pretrained(exported).encode(TEXTS[3], add_special_tokens=False) == theirs.encode(TEXTS[3])


def test_a_longer_context_still_has_held_out_samples_and_none_is_trained_on(folder):
    np.arange(40000, dtype=np.uint16).tofile(folder / "a.bin")
    sources, short = sources_of(folder, 40000, "data.split=[95,5]")
    long = short.updated(data={"seq_len": 100})
    order = with_held_out(continued(new_order(sources, short), sources, long, 8), long)
    held_out, training = (StoredSamples(order, long, split) for split in ("validation", "train"))
    assert order.streams[0].ends[1] - order.streams[0].ends[0] < 100 and held_out.epoch_size > 10
    tokens = np.concatenate([held_out[number][1:] for number in range(held_out.epoch_size)])
    assert len(set(tokens)) == len(tokens) == 100 * held_out.epoch_size
    assert set(tokens).isdisjoint(np.concatenate([training[number] for number in range(8, 800)]))


def test_more_shards_than_may_be_open_at_once(folder):
    for number in range(1500):
        np.roll(ids_below(999)[:400], number).astype(np.uint16)[: 400 - number // 400].tofile(folder / f"{number}.bin")
    (folder / "last.bin").write_bytes(b"\1\0")  # too short for a sample
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
    try:
        sources, config = sources_of(folder, 999)
        samples = StoredSamples(new_order(sources, config), config, "train")
        assert len({samples.locate(number)[0].prefix for number in range(3000) if len(samples[number])}) == 1500
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
