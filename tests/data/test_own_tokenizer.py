"""A folder's tokenizer.json decides the ids, in a run and in its export, as the tokenizers library reads that file."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import transformers
from support.orders import tiny_config
from support.vocabularies import own_tokenizer, sentences, tokenizer_folder, write_documents
from test_prepare import prepare

from shardsmith.api import tokenizer_export
from shardsmith.api.model_export import export_with

TEXT = "the old mill in 2023"
TRANSFORMERS_4 = Path(__file__).parents[2] / ".venv/transformers4"
LOADING = """
import json, sys
from transformers import AutoTokenizer, __version__
loaded = [AutoTokenizer.from_pretrained(folder) for folder in sys.argv[2:]]
print(json.dumps([__version__, [one.encode(sys.argv[1]) for one in loaded]]))
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_documents("docs.jsonl", sentences(20))


@pytest.mark.parametrize(
    ("named_class", "model_type"), [("PreTrainedTokenizerFast", "qwen2"), ("GPT2Tokenizer", None), (None, "gpt_neox")]
)
def test_a_folder_gives_the_ids_of_its_file_whatever_its_class_or_model(named_class, model_type, tmp_path):
    definition = own_tokenizer(tmp_path / "own", {"tokenizer_class": named_class}, model_type)
    expected = [[*definition.encode(text).ids, 1] for text in sentences(20)]
    assert prepare(["docs.jsonl"], Path("out"), tokenizer=str(tmp_path / "own")) == expected


def test_a_class_still_names_the_end_token_that_the_files_leave_to_it(tmp_path):
    own_tokenizer(tmp_path / "own", {}, "gpt2")
    Path("own/tokenizer_config.json").write_text("{}")
    assert prepare(["docs.jsonl"], Path("out"), tokenizer=str(tmp_path / "own"))[0][-1] == 1


@pytest.fixture
def exported(run_train, launcher):
    def train_and_export(name, tokenizer, *more):
        data = {"paths": ["docs.jsonl"], "tokenizer": str(Path(tokenizer).resolve()) if tokenizer else "bytes"}
        sizes = {"data": data, "model": {"vocab": None}, "train": {"steps": 1}, "run": {"dir": f"runs/{name}"}}
        run_train(tiny_config(sizes, *more))
        export_with(launcher, Path("runs", name), Path(name))
        return name

    return train_and_export


@pytest.mark.long
def test_an_export_gives_the_runs_ids_under_both_versions_of_transformers(exported, caplog):
    import sentencepiece

    settings = {"tokenizer_class": "GPT2Tokenizer", "additional_special_tokens": ["<|turn|>"], "chat_template": "hi"}
    own_ids = own_tokenizer("own", settings).encode(TEXT).ids
    options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(sentences(50)), model_prefix="pieces", **options)
    pieces = sentencepiece.SentencePieceProcessor(model_file="pieces.model")
    expected = {
        exported("llama", "own"): own_ids,
        exported("qwen", "own/tokenizer.json", "model.family=qwen2"): own_ids,
        exported("bytes", None, "model.family=qwen2"): list(TEXT.encode()),
        exported("sentencepiece", "pieces.model", "data.bos=true"): pieces.encode(TEXT, add_bos=True),
    }
    assert "other ids" not in caplog.text
    for folder, ids in expected.items():
        for trusts in None, True:
            assert transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts).encode(TEXT) == ids
    kept = transformers.AutoTokenizer.from_pretrained("llama")
    assert (kept.eos_token, kept.chat_template) == ("<|endoftext|>", "hi") and "<|turn|>" in kept.all_special_tokens
    assert not list(Path("llama").glob("*.py"))

    if not TRANSFORMERS_4.exists():
        pytest.skip("`make test` installs transformers 4")
    env = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4), "USE_TORCH": "0"}
    output = subprocess.check_output(
        [sys.executable, "-c", LOADING, TEXT, *expected], env=env, stdin=subprocess.DEVNULL
    )
    assert json.loads(output) == ["4.57.6", list(expected.values())]


def test_an_export_puts_a_start_token_first_only_if_the_runs_documents_had_one(exported):
    write_documents("docs.jsonl", ["ab ba " * 20])
    with_start = tokenizer_folder("bpe").encode("ab")
    prepare(["docs.jsonl"], Path("ahead"), tokenizer="bpe", bos=True)
    for name, more, ids in ("without", [], with_start[1:]), ("with", ["data.paths=[ahead]"], with_start):
        assert transformers.AutoTokenizer.from_pretrained(exported(name, "bpe", *more)).encode("ab") == ids


def test_an_export_names_what_to_load_where_transformers_insists_on_its_own_class(exported, monkeypatch, caplog):
    own_tokenizer("own", {})
    insisting = transformers.Qwen2Tokenizer.from_pretrained
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", lambda folder, **_: insisting(folder))
    exported("qwen", "own", "model.family=qwen2")
    assert "Load its tokenizer.json with tokenizers.Tokenizer.from_file instead" in caplog.text
    assert tokenizer_export._MODULE not in Path("qwen/tokenizer_config.json").read_text()
