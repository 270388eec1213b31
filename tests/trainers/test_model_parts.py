"""Latent attention, windows, shared experts and their like, in other trainers' words."""

import pytest
from support.foreign_jobs import MODELS, job_with
from support.titan import write_job

from shardsmith import InputError, load_config, plan, train, tune
from shardsmith.architecture.shape import Shape
from shardsmith.config.native import to_yaml
from shardsmith.trainers.exporting import export_config
from shardsmith.trainers.registry import trainer_of

FLAGS = """torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 8 --hidden-size 512 --num-attention-heads 8
--seq-length 256 --micro-batch-size 1 --global-batch-size 64 --train-iters 10 --vocab-size 1000 --swiglu
--disable-bias-linear --normalization RMSNorm --position-embedding-type rope"""
LATENT, SIGMOID = "--multi-latent-attention --qk-layernorm", "--num-experts 16 --moe-router-score-function sigmoid"
STRETCH = {"factor": 4, "original_positions": 64}
LONGROPE = STRETCH | {"type": "longrope", "short_factors": [1], "long_factors": [2]}


@pytest.fixture(autouse=True)
def beside_scripts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("pretrain_gpt.py", "train.py", "deepy.py"):
        (tmp_path / name).touch()


def read(flags, *settings):
    return load_config(*settings, "--", *FLAGS.split(), *flags.split())


def test_a_latent_job_is_planned_as_what_it_is():
    config = read(f"{LATENT} --kv-lora-rank 64 --num-experts 4 --moe-ffn-hidden-size 128", "cluster.hardware=h100-80gb")
    attention = 512 * 8 * 192 + 512 * (64 + 64) + 64 + 64 * 8 * 256 + 8 * 128 * 512
    layer = attention + 4 * 512 * (3 * 128 + 1) + 2 * 512
    assert Shape.of(config).num_parameters == 8 * layer + 1000 * 512 + 512
    assert plan(config).best and not config.backend.lacking


@pytest.mark.parametrize(
    ("flags", "family"),
    [
        (LATENT, "deepseek_v3"),
        (f"{LATENT} --num-experts 4", "deepseek_v3"),
        ("--num-experts 4 --softmax-type learnable", "gpt_oss"),
        ("--num-experts 4 --moe-shared-expert-intermediate-size 64", "glm4_moe"),
        ("--num-experts 4 --moe-shared-expert-intermediate-size 64 --moe-shared-expert-gate", "qwen2_moe"),
        ("--no-rope-freq 2", "smollm3"),
        ("--apply-layernorm-1p", "gemma3"),
    ],
)
def test_the_family_adds_nothing_to_the_flags(flags, family, tmp_path):
    config = read(flags)
    (saved := tmp_path / "saved.yaml").write_text(to_yaml(config))
    assert config.model.family == family
    assert Shape.of(config) == Shape.of(read(flags, "model.family=llama")) == Shape.of(load_config(saved))


@pytest.mark.parametrize(
    ("flags", "lacking"),
    [
        ("--multi-latent-attention", "multi_latent_attention"),
        ("--softmax-type off-by-one", "softmax_type"),
        ("--quick-geglu", "quick_geglu"),
        ("--activation-func-clamp-value 10", "activation_func_clamp_value"),
        ("--mtp-num-layers 2 --mtp-use-repeated-layer", "mtp_use_repeated_layer"),
        (f"{SIGMOID} --moe-router-topk 6 --moe-router-num-groups 4 --moe-router-group-topk 2", "moe_router_group_topk"),
    ],
)
def test_what_only_resembles_ours_is_lacking(flags, lacking):
    assert list(read(flags).backend.lacking) == [lacking]


@pytest.mark.parametrize("flags", ["--window-size 128", "--window-size 9,9", "--no-rope-freq x", "--softmax-type x"])
def test_a_bad_value_is_named(flags):
    with pytest.raises(InputError, match=f"{flags.split()[0]} = .* should be"):
        read(flags)


@pytest.mark.parametrize("name", MODELS)
def test_flagscale_is_told_all_that_megatron_is(name, tmp_path, caplog):
    config = load_config(job_with(MODELS[name]), "backend.kind=megatron", "backend.entrypoint=pretrain_gpt.py")
    export_config(config, "flagscale", tmp_path / "job.yaml")
    trainer_of(config).check_can_start(config)
    assert "cannot" not in caplog.text


def test_an_override_changes_only_its_own_flags(tmp_path):
    flags = f"{SIGMOID} --moe-router-enable-expert-bias {LATENT} --rotary-scaling-factor 40 --mscale-all-dim 1.0"
    (before,), (after,) = (
        export_config(read(flags, *overrides), "megatron", tmp_path / "a.sh").values()
        for overrides in ([], ["model.routed_scale=2.5"])
    )
    assert set(before.split()) ^ set(after.split()) == {"--moe-router-topk-scaling-factor", "2.5"}


def test_neox_has_a_window_with_flash_attention(tmp_path):
    config = load_config(job_with({"window": 256}), "backend.flash_attention=true")
    (path := tmp_path / "job.yml").write_text(text := export_config(config, "neox", path)[path])
    assert "sliding_window_width: 255" in text
    assert load_config(path).model.window == 256
    path.write_text(text.replace("flash", "global"))
    assert load_config(path).model.window is None


@pytest.mark.parametrize(
    ("kind", "model", "lost"),
    [
        ("megatron", {"family": "olmo2"}, "model.norm_placement = after"),
        ("megatron", {"family": "gemma3"}, "model.scale_embeddings = True"),
        ("megatron", MODELS["deepseek_v3"] | {"top_groups": 2, "top_k": 3}, "model.top_groups = 2"),
        ("megatron", MODELS["gpt_oss"] | {"shared_experts": 1}, "model.shared_ffn_hidden = 512"),
        ("neox", MODELS["deepseek_v3"], "model.kv_lora_rank = 512"),
        ("neox", MODELS["uneven"], "model.window = 64"),
        ("megatron", {"rotary_scaling": STRETCH | {"type": "yarn", "query_growth": 0.1}}, "model.rotary_scaling"),
        ("megatron", {"head_dim": 2, "rotary_scaling": LONGROPE}, "model.rotary_scaling"),
    ],
)
def test_a_part_that_cannot_be_told_is_named_and_never_trained(kind, model, lost, tmp_path, caplog):
    script = "pretrain_gpt.py" if kind == "megatron" else "train.py"
    config = load_config(job_with(model), f"backend.kind={kind}", f"backend.entrypoint={script}")
    export_config(config, kind, tmp_path / "job")
    assert lost in caplog.text
    for verb in (train, tune):
        with pytest.raises(InputError, match=f"cannot be told .*{lost}"):
            verb(config)


def test_torchtitan_builds_only_its_flavour(tmp_path, caplog):
    config = load_config(write_job(tmp_path), "model.name=gpt_oss", "model.window=null", "cluster.devices_per_node=1")
    export_config(config, "torchtitan", tmp_path / "other.toml")
    assert "model.window = None" in caplog.text
    with pytest.raises(InputError, match=r"cannot be told model\.window = None"):
        train(config)


@pytest.mark.parametrize("seq_len", [4096, 8192])
def test_torchtitans_deepseek_has_yarn_only_for_long_sequences(seq_len, tmp_path):
    model = load_config(write_job(tmp_path), "model.name=deepseek_v3", f"training.seq_len={seq_len}").model
    assert bool(model.rotary_scaling) == bool(model.attention_scale) == (seq_len > 4096)
