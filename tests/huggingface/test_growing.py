"""A tokenizer with more ids than the weights have rows, against rows that are added here, in transformers."""

import json

import pytest
import torch
import transformers
from support.configs import on_ranks
from support.vocabularies import own_tokenizer, sentences, write_documents

from shardsmith import InputError, load_config
from shardsmith.api.model_export import export_with

NEW_TOKENS = 90  # more than there were, so that with two ranks one has both kinds of rows and one only new ones


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_documents("text.jsonl", sentences(60))
    own_tokenizer(tmp_path / "base", {})
    with_new_tokens(tmp_path / "larger", NEW_TOKENS)


def with_new_tokens(folder, count):
    definition = own_tokenizer(folder, {})
    definition.add_special_tokens([f"<|new{number}|>" for number in range(count)])
    definition.save(str(folder / "tokenizer.json"))


def published(is_tied):
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 8}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=70, tie_word_embeddings=is_tied, **sizes))
    model.save_pretrained("base")
    return model


def still(tmp_path, folder, *more):
    values = {
        "model": {"from_hf": str(tmp_path / "base")},
        "data": {"paths": ["text.jsonl"], "seq_len": 16},
        "train": {"global_batch": 2, "steps": 2, "precision": "fp32"},
        "optimizer": {"lr": 0},
        "cluster": {"device": "cpu"},
        "run": {"dir": folder, "eval_every": 0},
    }
    return load_config(values, on_ranks(), *more)


def assert_has_grown(model, launcher, run, new_rows=NEW_TOKENS):
    expected = model.state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        expected[name] = torch.cat([expected[name], expected[name].mean(0).expand(new_rows, -1)])
    folder = export_with(launcher, run, run / "out")["folder"]
    ours = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
    torch.testing.assert_close(ours, expected, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("is_tied", "layout"),
    [
        (False, {"tp": 2}),
        pytest.param(True, {"pp": 2}, marks=pytest.mark.sweep),
        pytest.param(False, {"tp": 2, "dp": 2, "zero": 3}, marks=pytest.mark.sweep),
    ],
)
def test_published_weights_grow_and_resume(launcher, run_train, tmp_path, caplog, is_tied, layout):
    model = published(is_tied)
    larger = f"data.tokenizer={tmp_path / 'larger'}"
    run_train(still(tmp_path, "run", larger, "run.stop_every=1", on_ranks(**layout)))
    run_train(still(tmp_path, "run", larger))
    assert caplog.text.count("from 70 to 160 rows") == 1
    assert_has_grown(model, launcher, tmp_path / "run")


@pytest.mark.sweep
def test_a_folders_own_tokenizer_may_be_larger(launcher, run_train, tmp_path):
    model = published(is_tied=True)
    (tmp_path / "larger/tokenizer.json").replace("base/tokenizer.json")
    run_train(still(tmp_path, "run"))
    assert_has_grown(model, launcher, tmp_path / "run")


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("parent", "new_rows", "layout"),
    [
        ("parent", 3, {"tp": 2}),
        ("parent", NEW_TOKENS, {"tp": 2, "dp": 2, "zero": 3}),
        ("average", 3, {}),
    ],
)
def test_only_a_branch_of_weights_grows(launcher, run_train, tmp_path, caplog, parent, new_rows, layout):
    model = published(is_tied=False)
    run_train(still(tmp_path, "parent", "run.save_every=1"))
    if parent == "average":
        export_with(launcher, tmp_path / "parent", tmp_path / "average", average="last:2")
    with_new_tokens(tmp_path / "chat", new_rows)
    larger = f"data.tokenizer={tmp_path / 'chat'}"
    with pytest.raises(InputError, match=rf"model\.vocab: 70 in the checkpoint, {70 + new_rows} now"):
        run_train(still(tmp_path, "parent", larger, f"model.vocab={70 + new_rows}"), allow_changes=True)

    branch = [f"run.init_from={parent}", "run.init_weights_only=true", "run.dir=branch", larger, on_ranks(**layout)]
    run_train(load_config("parent/config.yaml", *branch))
    assert f"from 70 to {70 + new_rows} rows" in caplog.text
    assert_has_grown(model, launcher, tmp_path / "branch", new_rows)


def test_a_tokenizer_with_other_meanings_is_refused(run_train, tmp_path):
    published(is_tied=True)
    path = tmp_path / "larger/tokenizer.json"
    definition = json.loads(path.read_text().replace("<|turn|>", "<|renamed|>"))  # which alone would be allowed
    ids = definition["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(definition))
    with pytest.raises(InputError, match=r"other meanings: \d+ was 'a', and is now 'b'"):
        run_train(still(tmp_path, "run", f"data.tokenizer={tmp_path / 'larger'}"))
