"""Hugging Face models in and out, against transformers."""

import json
import pydoc_data.topics
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from support.agreement import job_for
from support.configs import on_ranks, shardsmith, small_config
from support.reference import plain_model
from support.vocabularies import tokenizer_folder
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.nn import functional

from shardsmith import InputError, load_config
from shardsmith.api.model_export import export_with
from shardsmith.architecture.shape import Shape
from shardsmith.data.samples import open_samples
from shardsmith.data.tokenizers import TokenizerChoice, load_tokenizer
from shardsmith.launch.launcher import WORKER, Launcher
from shardsmith.model.transformer import MicroBatch

SIZES = {"vocab_size": 300, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
LLAMA = SIZES | {"num_key_value_heads": 2, "intermediate_size": 44, "rms_norm_eps": 0.01}
STRETCH = {"rope_theta": 50.0, "factor": 4.0}
BAND = STRETCH | {"original_max_position_embeddings": 32}
MODELS = {  # transformers' model_type and settings, and our layout
    "gpt2": ("gpt2", SIZES | {"n_positions": 40, "layer_norm_epsilon": 0.01}, {"tp": 2, "pp": 2}),
    "neox": ("gpt_neox", SIZES | {"intermediate_size": 44, "layer_norm_eps": 0.01}, {"tp": 2, "dp": 2, "zero": 3}),
    "llama3": (
        "llama",
        LLAMA | {"rope_parameters": BAND | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
        {"tp": 4},
    ),
    "linear": ("llama", LLAMA | {"mlp_bias": True, "rope_parameters": STRETCH | {"rope_type": "linear"}}, {}),
    "dynamic": (
        "mistral",
        LLAMA | {"max_position_embeddings": 8, "rope_parameters": STRETCH | {"rope_type": "dynamic"}},
        {},
    ),
    "yarn": ("qwen2", LLAMA | {"rope_parameters": BAND | {"rope_type": "yarn", "beta_fast": 4.0}}, {"cp": 2}),
    "qwen3": ("qwen3", LLAMA | {"head_dim": 12, "tie_word_embeddings": True}, {"pp": 2}),
    "mixtral": ("mixtral", LLAMA | {"num_local_experts": 4}, {"dp": 2, "ep": 2, "zero": 1}),
    "qwen3_moe": (
        "qwen3_moe",
        LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12},
        {"tp": 2},
    ),
}


def saved_model(name, folder, **options):
    """With no weight left at a value, such as 0 or 1, that could hide a mistake."""
    model_type, settings, _ = MODELS[name]
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    for parameter in model.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    model.save_pretrained(folder, **options)
    return model.eval()


def one_still_step(source, text, folder, *more):
    still = {"train": {"global_batch": 2, "steps": 1, "precision": "fp32"}, "optimizer": {"lr": 0}}
    still |= {"cluster": {"device": "cpu"}, "run": {"dir": str(folder), "eval_every": 0}}
    model = {"from_hf": str(source), "dropout": 0, "attention_dropout": 0}
    return load_config(still, {"model": model, "data": {"paths": [str(text)], "seq_len": 16}}, *more)


def loaded(folder):
    model, info = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(info.values()), info
    return model


@torch.no_grad()
def check_round_trip(theirs, config, launcher, run_train, output):
    job = job_for(config)
    rows = torch.stack([torch.from_numpy(open_samples(job.data, job.config, "train")[n]) for n in range(2)])
    logits = theirs(rows[:, :-1]).logits
    expected = functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten()).item()
    (line,) = run_train(config)
    print(f"loss {expected:.6f}, ours {line['loss']:.6f}")
    assert line["loss"] == pytest.approx(expected, abs=1e-4)
    export_with(launcher, Path(config.run.dir), output)
    assert torch.equal(loaded(output)(rows[:, :-1]).logits, logits)


@pytest.mark.long_after(1)
@pytest.mark.parametrize("name", MODELS)
def test_every_family_loads_into_a_layout_and_exports_back(launcher, run_train, corpus, tmp_path, name):
    theirs = saved_model(name, tmp_path / "in", max_shard_size="20KB")
    config = one_still_step(
        tmp_path / "in", corpus, tmp_path / "run", "data.tokenizer=bytes", on_ranks(**MODELS[name][2])
    )
    check_round_trip(theirs, config, launcher, run_train, tmp_path / "out")


@pytest.mark.integration
@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("openai-community/gpt2", {"tp": 2}, marks=pytest.mark.sweep),
        pytest.param("HuggingFaceTB/SmolLM2-135M", {"pp": 2}, marks=pytest.mark.sweep),
        ("EleutherAI/pythia-70m", {"dp": 2, "zero": 3}),
    ],
)
def test_published_models_give_transformers_loss_and_export_back(launcher, run_train, tmp_path, name, layout):
    try:
        theirs, tokenizer = loaded(name), transformers.AutoTokenizer.from_pretrained(name)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    (tmp_path / "a.txt").write_text(text := pydoc_data.topics.topics["assignment"])
    config = one_still_step(name, tmp_path / "a.txt", tmp_path / "run", "data.seq_len=96", on_ranks(**layout))
    check_round_trip(theirs, config, launcher, run_train, tmp_path / "out")
    ours = load_tokenizer(TokenizerChoice.of(config.data)).encode(text)[0].tolist()
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode(text) == tokenizer.encode(text) == ours
    shutil.rmtree(tmp_path)  # gigabytes


@pytest.mark.long_after(1)
@pytest.mark.parametrize(
    "model",
    [
        {"family": "gpt2"},
        {"family": "neox"},
        {"family": "llama", "kv_heads": 2, "qkv_bias": True, "attention_out_bias": True, "mlp_bias": True},
    ],
)
def test_a_model_trained_under_tp2_and_pp2_exports_with_our_logits(launcher, run_train, corpus, tmp_path, model):
    sizes = {"model": {"layers": 2, "hidden": 32, "kv_heads": 4} | model, "optimizer": {"lr": 0.02}}
    config = small_config(corpus, tmp_path, sizes, "run.save_every=4", on_ranks(tp=2, pp=2, micro_batch=3))
    run_train(config)
    export_with(launcher, tmp_path, tmp_path / "out", step=4)
    dcp_to_torch_save(tmp_path / "checkpoints/step-4", tmp_path / "state.pt")
    weights = {name.removeprefix("weights/"): tensor for name, tensor in torch.load(tmp_path / "state.pt").items()}
    assert weights["layers.1.attention.out.bias"].abs().min() > 1e-4

    tokenizer, text = transformers.AutoTokenizer.from_pretrained(tmp_path / "out"), "a\tshard é\n😀"
    tokens = torch.tensor([tokenizer.encode(text)])
    assert (tokens[0].tolist(), tokenizer.eos_token_id, tokenizer.decode(tokens[0])) == ([*text.encode()], 256, text)
    ours = plain_model(Shape.of(job_for(config).config), weights)(None, MicroBatch(tokens, torch.arange(15)[None]))
    torch.testing.assert_close(loaded(tmp_path / "out")(tokens).logits, ours, rtol=0, atol=1e-5)


@pytest.mark.long
def test_the_command_exports_in_16_bits_and_overwrites_nothing(run_train, corpus, tmp_path):
    run_train(small_config(corpus, tmp_path, "model.qkv_bias=true", on_ranks(micro_batch=12)))
    done = shardsmith("export", tmp_path, tmp_path / "out", "--precision", "bf16", "--json")
    assert json.loads(done.stdout)["architecture"] == "Qwen2ForCausalLM"  # a Llama cannot have those biases alone
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16
    again = shardsmith("export", tmp_path, tmp_path / "out")
    assert (again.returncode, "is there already" in again.stderr) == (2, True)


def test_a_large_model_is_exported_in_several_files(launcher, run_train, corpus, tmp_path):
    run_train(small_config(corpus, tmp_path, on_ranks(micro_batch=12)))
    export_with(launcher, tmp_path, tmp_path / "whole")
    with Launcher([WORKER, "support.small_files"]) as other:
        export_with(other, tmp_path, tmp_path / "parts")
    assert len(list((tmp_path / "parts").glob("*.safetensors"))) > 3
    torch.testing.assert_close(*(loaded(tmp_path / name).state_dict() for name in ("whole", "parts")), rtol=0, atol=0)


def test_a_model_that_transformers_lacks_is_refused(launcher, run_train, corpus, tmp_path):
    run_train(small_config(corpus, tmp_path, "model.parallel_residual=true", on_ranks(micro_batch=12)))
    with pytest.raises(InputError, match=r"llama cannot say: model\.parallel_residual"):
        export_with(launcher, tmp_path, tmp_path / "out")


def test_a_pickled_model_loads_and_a_resume_needs_it_no_more(run_train, corpus, tmp_path):
    theirs = saved_model("linear", tmp_path / "in")
    more = ("data.tokenizer=bytes", on_ranks())
    (expected,) = run_train(one_still_step(tmp_path / "in", corpus, tmp_path / "a", *more))
    (tmp_path / "in/model.safetensors").unlink()
    torch.save(theirs.state_dict(), tmp_path / "in/pytorch_model.bin")
    assert run_train(one_still_step(tmp_path / "in", corpus, tmp_path / "b", *more))[0]["loss"] == expected["loss"]
    shutil.rmtree(tmp_path / "in")
    assert len(run_train(load_config(tmp_path / "b/config.yaml", "train.steps=2"))) == 2


@pytest.mark.parametrize(
    ("change", "override", "message"),
    [
        ({"model_type": "bert"}, "train.steps=1", "model_type is 'bert'"),
        ({"quantization_config": {"quant_method": "awq"}}, "train.steps=1", "quantized by awq"),
        ({"rope_parameters": {"rope_type": "longrope"}}, "train.steps=1", "rotary scaling"),
        ({"final_logit_softcapping": 30.0}, "train.steps=1", "sets final_logit_softcapping"),
        ({"hidden_size": "wide"}, "train.steps=1", "no whole number for hidden_size"),
        ({}, "model.heads=2", r"model\.heads = 2 does not fit the weights"),
        ({"num_hidden_layers": 1}, "train.steps=1", r"has weights that the model lacks: layers\.1"),
        ({"num_hidden_layers": 3}, "train.steps=1", r"lacks layers\.2"),
        ({"intermediate_size": 48}, "train.steps=1", r"is \(44, 32\), and the model needs \(48, 32\)"),
    ],
)
def test_what_does_not_fit_is_named(run_train, corpus, tmp_path, change, override, message):
    saved_model("linear", tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tmp_path / "config.json").read_text()) | change))
    with pytest.raises(InputError, match=message):
        run_train(one_still_step(tmp_path, corpus, tmp_path / "run", "data.tokenizer=bytes", override, on_ranks()))


def test_the_shape_alone_may_be_changed_and_needs_no_weights(run_train, corpus, tmp_path):
    saved_model("qwen3", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    more = ("data.tokenizer=bytes", "model.load_weights=false", "model.layers=1", on_ranks())
    assert run_train(one_still_step(tmp_path, corpus, tmp_path / "run", *more))[0]["loss"] == pytest.approx(
        5.7, abs=0.1
    )


def test_an_export_keeps_how_its_source_is_prompted_and_stopped(launcher, run_train, corpus, tmp_path):

    source = tmp_path / "source"
    wrapper = tokenizer_folder("bpe", source)
    wrapper.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}</s>{% endfor %}"
    wrapper.save_pretrained(source)
    ids = {"bos_token_id": 1, "eos_token_id": [2, 3], "pad_token_id": 0}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA, **ids))
    model.generation_config = transformers.GenerationConfig(**ids, do_sample=True, temperature=0.6)
    model.save_pretrained(source)
    named = {"tokenizer": shutil.copy(source / "tokenizer.json", tmp_path / "tokenizer.json").as_posix(), "eod_id": 2}
    run_train(one_still_step(source, corpus, tmp_path / "run", {"data": named}))
    assert load_config(tmp_path / "run/config.yaml").data.bos

    other = shutil.copytree(source, tmp_path / "other")
    run_train(one_still_step(other, corpus, tmp_path / "run", {"data": named}))  # the same weights, moved
    transformers.LlamaForCausalLM(model.config).save_pretrained(other)
    with pytest.raises(InputError, match=r"model\.from_hf: .*source in the checkpoint, .*other now"):
        run_train(one_still_step(other, corpus, tmp_path / "run", {"data": named}), allow_changes=True)

    shutil.rmtree(source)
    export_with(launcher, tmp_path / "run", tmp_path / "out")
    exported, chat = loaded(tmp_path / "out"), [{"role": "user", "content": "ab"}]
    for settings in (exported.config, exported.generation_config):
        assert {key: getattr(settings, key) for key in ids} == ids
    assert exported.generation_config.temperature == 0.6
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "out").apply_chat_template(chat, tokenize=False)
        == "<s>ab</s>"
    )


def test_a_stored_output_layer_is_kept_whatever_the_tied_flag_says(launcher, run_train, corpus, tmp_path):
    saved_model("linear", source := tmp_path / "source")
    settings = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(settings | {"tie_word_embeddings": True}))
    for steps in (1, 2):
        run_train(one_still_step(source, corpus, tmp_path / "run", "data.tokenizer=bytes", f"train.steps={steps}"))
    export_with(launcher, tmp_path / "run", tmp_path / "out")
    tokens = torch.arange(16)[None]
    assert torch.equal(loaded(tmp_path / "out")(tokens).logits, loaded(source)(tokens).logits)


YARN, PLACE = {"rope_type": "yarn", "factor": 4.0}, {"original_max_position_embeddings": 16}


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("llama", {"rope_scaling": YARN} | PLACE),
        ("llama", {"rope_scaling": YARN | {"original_max_position_embeddings": 32}} | PLACE),
        ("qwen2", {"rope_scaling": YARN | PLACE | {"factor": None}}),
        ("llama", {"rope_parameters": YARN | PLACE | {"mscale": 1.0, "mscale_all_dim": 0.5, "rope_theta": 50.0}}),
        ("llama", {"rope_scaling": YARN | {"mscale": 2.0, "beta_fast": 4.0}, "rope_theta": 70.0}),
        ("llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "rope_parameters": {"rope_theta": 50.0}}),
        (
            "llama",
            {"rope_scaling": {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}}
            | PLACE,
        ),
        ("llama", {"rotary_emb_base": 50.0}),
        ("gpt_neox", {"rope_theta": 50.0, "partial_rotary_factor": 0.5}),
        ("gpt_neox", {"rotary_emb_base": 50, "rotary_pct": 0.5, "rope_scaling": YARN}),
    ],
)
def test_rotary_keys_mean_what_they_mean_to_transformers(tmp_path, model_type, keys):
    from shardsmith.model.rotary import _frequencies

    written = LLAMA | {"model_type": model_type, "hidden_size": 128, "max_position_embeddings": 64} | keys
    (tmp_path / "config.json").write_text(json.dumps(written))
    theirs = transformers.AutoModel.from_config(transformers.AutoConfig.from_pretrained(tmp_path)).rotary_emb
    config = load_config(f"model.from_hf={tmp_path}", "data.seq_len=32", "train.global_batch=1")
    frequencies, magnitude = _frequencies(Shape.of(config).attentions[0].rotary)
    assert frequencies.tolist() == pytest.approx(theirs.inv_freq.tolist(), rel=1e-5)
    assert magnitude == pytest.approx(theirs.attention_scaling)
