"""Published config.json files, multimodal folders, and what a file may ask for that our model lacks."""

import json
import logging
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support.configs import on_ranks
from support.reference import plain_model
from test_families import GROWING, SEQ, SIZES, THEIRS, config_of, opened, read_weights, saved, write_folder
from test_huggingface import one_still_step

from shardsmith import InputError, load_config
from shardsmith.api.evaluating import evaluate_with
from shardsmith.api.generating import generate_with
from shardsmith.api.starting import PRESETS
from shardsmith.architecture.shape import Shape
from shardsmith.config.families import FAMILIES
from shardsmith.huggingface.writing import config_json
from shardsmith.model.transformer import MicroBatch
from shardsmith.resolve.saved import stored_at
from shardsmith.run_folder import RunFolder

HYBRIDS = ["qwen3-next-80b-a3b", "qwen3.5-27b", "qwen3.5-35b-a3b", "nemotron-3-nano-30b-a3b"]
TRANSFORMERS_4 = Path(__file__).parents[2] / ".venv/transformers4"


def written(folder, name, **changes):
    hf_config = SIZES | THEIRS[name] | {"model_type": name.split()[0]} | changes
    (folder / "config.json").write_text(json.dumps(hf_config))
    return str(folder)


@pytest.mark.long_after(1)
@pytest.mark.parametrize("name", [*HYBRIDS, "deepseek-v3", "gpt-oss-20b", "kimi-k2"])
def test_a_published_config_has_transformers_parameters_and_is_written_back(test_data, name):
    folder = test_data / "models" / name
    stated = json.loads((folder / "config.json").read_text())
    if name == "kimi-k2":  # transformers knows its class, and not its type
        stated["model_type"] = "deepseek_v3"
    config = config_of({"from_hf": str(folder)})
    for hf_config in (stated, config_json(config)):
        their_config = transformers.AutoConfig.for_model(**hf_config).get_text_config()
        with torch.device("meta"):
            theirs = transformers.AutoModelForCausalLM.from_config(their_config)
        assert Shape.of(config).num_parameters == theirs.num_parameters()


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrids_preset_is_its_published_config(test_data, name):
    published = Shape.of(config_of({"from_hf": str(test_data / "models" / name)}))
    preset = Shape.of(load_config(PRESETS / f"{name}.yaml"))
    differing = {key for key, value in preset.plain().items() if published.plain()[key] != value}
    assert differing <= {"seq_len", "max_positions", "balance_loss"}


@pytest.mark.parametrize("layers", [2, 6, 100])
def test_layer_types_follow_another_depth(test_data, layers):
    def types_of(name):
        model = {"from_hf": str(test_data / "models" / name), "load_weights": False, "layers": layers}
        return Shape.of(config_of(model)).layer_types

    assert types_of("qwen3.5-27b") == ((*["gated_delta_net+mlp"] * 3, "attention+mlp") * 25)[:layers]
    nemotron = types_of("nemotron-3-nano-30b-a3b")
    assert len(nemotron) == layers
    assert nemotron[:6] == (*["mamba2+none", "none+mlp"] * 2, "mamba2+none", "attention+none")[:layers]


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("nemotron_h", "time_step_limit", [0.0, 0.1]),
        ("nemotron_h", "moe_latent_size", 8),
        ("nemotron_h", "sliding_window", 8),
        ("nemotron_h", "hidden_dropout", 0.1),
        ("nemotron_h", "mamba_hidden_act", "gelu"),
        ("nemotron_h", "mlp_bias", True),
        ("granitemoehybrid", "time_step_limit", [0.01, {"__float__": "Infinity"}]),
        ("granitemoehybrid", "hidden_act", "gelu_new"),
        ("qwen3_next", "use_sliding_window", True),
        ("qwen3_5_text", "attn_output_gate", False),
        ("qwen3_5_moe_text", "mlp_only_layers", [1]),
        ("olmoe", "clip_qkv", 8.0),
        ("phi3", "embd_pdrop", 0.1),
    ],
)
def test_what_our_model_lacks_is_refused_by_name(tmp_path, name, key, value):
    with pytest.raises(InputError, match=f"cannot be used: it.* {key}"):
        config_of({"from_hf": written(tmp_path, name, **{key: value})})


@pytest.mark.parametrize(
    ("model_type", "family"),
    [
        ("bamba", "granitemoehybrid"),
        ("olmo", "olmo[23]"),
        ("deepseek_v2", "deepseek_v3"),
        ("lfm2", "(granitemoehybrid|nemotron_h|qwen3_5)"),
        *[(name, "(granitemoehybrid|nemotron_h)") for name in ("zamba2", "falcon_h1", "jamba")],
    ],
)
def test_an_unknown_type_gets_the_nearest_family(tmp_path, model_type, family):
    transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InputError, match=rf"nearest is model\.family={family}\. A plug-in"):
        config_of({"from_hf": str(tmp_path)})


def multimodal(model_type, text_name, folder):
    """Save a model that also sees images. Only its outer config says that the embeddings are tied."""
    text = SIZES | THEIRS[text_name] | {"model_type": text_name, "tie_word_embeddings": False}
    vision = {"hidden_size": 16, "intermediate_size": 16}
    if model_type == "mistral3":
        vision |= {"model_type": "pixtral", "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
    else:
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
    parts = json.loads(json.dumps({"text_config": text, "vision_config": vision}))
    config = transformers.AutoConfig.for_model(model_type, tie_word_embeddings=True, **parts)
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    ("model_type", "text_name"),
    [
        ("qwen3_5", "qwen3_5_text"),
        ("qwen3_5_moe", "qwen3_5_moe_text"),
        ("mistral3", "ministral3"),
        ("mistral3", "mistral"),
    ],
)
def test_a_multimodal_folder_gives_its_text_model(tmp_path, model_type, text_name):
    theirs = multimodal(model_type, text_name, tmp_path)
    shape = Shape.of(config_of({"from_hf": str(tmp_path)}))
    tokens = torch.randint(20, shape.vocab, (1, SEQ))
    ours = plain_model(shape, read_weights(tmp_path, shape))(None, MicroBatch(tokens, torch.arange(SEQ)[None]))
    assert shape.tied_embeddings
    torch.testing.assert_close(ours, theirs(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.long
def test_a_hybrid_names_what_it_passes_over_and_generates_and_evaluates(launcher, run_train, corpus, tmp_path, caplog):
    theirs = multimodal("qwen3_5", "qwen3_5_text", tmp_path / "in")
    weights = tmp_path / "in/model.safetensors"
    save_file(load_file(weights) | {"mtp.fc.weight": torch.zeros(32, 64)}, tmp_path / "next")
    (tmp_path / "next").replace(weights)
    run = tmp_path / "run"
    with caplog.at_level(logging.WARNING):
        (line,) = run_train(one_still_step(tmp_path / "in", corpus, run, "data.tokenizer=bytes", on_ranks()))
    assert "mtp.* (multi-token prediction), visual.* (images)" in caplog.text

    tokens = list(b"shard")
    for _ in range(3):
        tokens.append(int(theirs(torch.tensor([tokens])).logits[0, -1, :257].argmax()))
    assert generate_with(launcher, run, "shard", max_tokens=3, temperature=0)["ids"] == tokens[5:]
    (text := tmp_path / "a.txt").write_text("The shards of a model. " * 20)
    scores = evaluate_with(launcher, *stored_at(RunFolder(run), None, False), files=[str(text)])
    assert scores["loss"] == pytest.approx(line["loss"], rel=0.3)


@pytest.mark.long
def test_queries_grow_by_their_place_in_the_document_under_cp(run_train, corpus, tmp_path):
    saved("ministral3", tmp_path / "in")

    def loss(name, growth, **layout):
        scaling = {"type": "yarn", "factor": 4, "original_positions": 4, "query_growth": growth}
        more = {"model": {"rotary_scaling": scaling}, "data": {"tokenizer": "bytes", "mask_documents": True}}
        config = one_still_step(tmp_path / "in", corpus, tmp_path / name, more, "data.seq_len=128", on_ranks(**layout))
        return run_train(config)[0]["loss"]

    whole = loss("whole", 1.0)
    assert loss("split", 1.0, cp=2) == pytest.approx(whole, abs=1e-5)
    assert loss("plain", 0.0) != pytest.approx(whole, abs=1e-3)


@pytest.mark.sweep
@pytest.mark.parametrize("family", FAMILIES.names(has_plugins=False))
def test_a_small_model_of_every_family_trains(run_train, corpus, tmp_path, family):
    model = {"family": family, "layers": 2, "hidden": 64, "heads": 4}
    if "experts" in FAMILIES[family].preset:
        model["ffn_hidden"] = 8  # for speed, with up to 512 experts
    train = {"global_batch": 2, "steps": 2, "precision": "fp32"}
    where = {"cluster": {"device": "cpu"}, "run": {"dir": str(tmp_path), "eval_every": 0}}
    data = {"paths": [str(corpus)], "seq_len": SEQ}
    lines = run_train(load_config({"model": model, "data": data, "train": train}, where, on_ranks()))
    assert [line["loss"] for line in lines] == pytest.approx([math.log(257)] * 2, rel=0.3)


def test_only_ministral_has_growing_queries(tmp_path):
    assert not config_of(
        {"from_hf": written(tmp_path, "mistral", rope_scaling=GROWING)}
    ).model.rotary_scaling.query_growth
    scaling = {"type": "yarn", "factor": 4, "original_positions": 4, "query_growth": 0.1}
    model = {"layers": 2, "hidden": 32, "heads": 4, "vocab": 300, "rotary_scaling": scaling}
    assert config_json(config_of(model))["model_type"] == "ministral3"
    with pytest.raises(InputError, match=r"cannot say: .*model\.rotary_scaling"):
        config_json(config_of(model | {"qk_norm": True}))


def test_a_tied_nemotron_is_not_exported():
    model = {"family": "nemotron_h", "layers": 2, "hidden": 32, "heads": 4, "vocab": 300, "tied_embeddings": True}
    with pytest.raises(InputError, match=r"nemotron_h cannot say: model\.tied_embeddings"):
        config_json(config_of(model))


def test_an_older_scaling_is_stored_with_the_keys_that_it_had():
    model = {"layers": 2, "hidden": 32, "heads": 4, "vocab": 300, "rotary_scaling": {"type": "linear", "factor": 2}}
    stored = Shape.of(config_of(model)).plain()["rotary_scaling"]
    assert list(stored) == ["type", "factor", "original_positions", "slow_turns", "fast_turns", "attention_factor"]


LOGITS_IN_4 = """
import sys, torch, transformers
assert transformers.__version__.startswith("4.")
for folder in sys.argv[1:]:
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(info.values()), info
    torch.save(model(torch.arange(70)[None], use_cache=False).logits, folder + ".pt")
"""


@pytest.mark.sweep
def test_transformers_4_reads_the_exports(tmp_path):
    if not TRANSFORMERS_4.exists():
        pytest.skip("make test installs transformers 4")
    folders = []
    for name in ("qwen3_next", "granitemoehybrid", "granitemoehybrid attention", "granite", "phi3", "olmoe"):
        saved(name, source := tmp_path / f"{name} in")
        config = config_of({"from_hf": str(source)})
        folders.append(write_folder(tmp_path / name, config, read_weights(source, Shape.of(config))))
    env = os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)}
    subprocess.run([sys.executable, "-c", LOGITS_IN_4, *folders], env=env, check=True)
    for folder in folders:
        expected = opened(folder)(torch.arange(70)[None]).logits
        torch.testing.assert_close(torch.load(f"{folder}.pt"), expected, atol=1e-4, rtol=1e-4, msg=folder.name)
