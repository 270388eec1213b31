"""What we write, before Megatron's own parser and checks; and its own training loop, tuned on CPU ranks."""

import math
import os
import random
import shlex
import sys
from pathlib import Path

import pytest
from support.foreign_jobs import (
    MEGATRON_WHEEL,
    MODELS,
    REAL_MEGATRON,
    Parser,
    as_bash_runs,
    draw_config,
    draw_layouts,
    job_with,
    log_of,
)
from support.hybrid_jobs import HYBRIDS, hybrid_job
from support.reference import import_megatron

import shardsmith
from shardsmith import load_config
from shardsmith.api.past_runs import read_past
from shardsmith.architecture.shape import Shape
from shardsmith.architecture.stages import stage_layers
from shardsmith.config.layout import Layout
from shardsmith.planner.hardware import built_in
from shardsmith.resolve.resolving import with_layout
from shardsmith.trainers.common.fidelity import comparable_model, is_same
from shardsmith.trainers.exporting import export_config
from shardsmith.trainers.external import launch_of
from shardsmith.trainers.megatron.stacks import symbols_of

JOB = """torchrun --nnodes 2 --nproc_per_node 8 pretrain_gpt.py --num-layers 24 --hidden-size 1024
--num-attention-heads 16 --seq-length 512 --max-position-embeddings 512 --micro-batch-size 1 --global-batch-size 128
--train-iters 100 --lr 1e-4 --bf16 --swiglu --disable-bias-linear --normalization RMSNorm --position-embedding-type rope
--tokenizer-type NullTokenizer --vocab-size 32000 --mock-data --eval-iters 0 --eval-interval 100"""
SHARDED, PIPED = "--use-distributed-optimizer", "--pipeline-model-parallel-size 2"
EXPERTS = f"{SHARDED} --num-experts 16 --expert-model-parallel-size 4 --moe-token-dispatcher-type alltoall"
RECIPES = [None, "tensorwise", "blockwise", "mxfp8"]
FLAG_SETS = [
    f"{EXPERTS} --fp8-format e4m3 --fp8-recipe mxfp8 --fp8-param-gather --reuse-grad-buf-for-mxfp8-param-ag",
    f"{EXPERTS} --fp8-format hybrid --moe-grouped-gemm --recompute-granularity selective --recompute-modules moe",
    f"{EXPERTS} --tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap --expert-tensor-parallel-size 1"
    " --moe-grouped-gemm --recompute-granularity selective --recompute-modules moe_act layernorm",
    f"{SHARDED} --use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16",
    f"{SHARDED} --use-precision-aware-optimizer --optimizer-cpu-offload --overlap-cpu-optimizer-d2h-h2d",
    f"{PIPED} --num-virtual-stages-per-pipeline-rank 2 --decoder-first-pipeline-num-layers 10",
    f"{EXPERTS} {PIPED} --mtp-num-layers 1 --pipeline-model-parallel-layout Et*4|(t*5|)*4|m|L",
    f"{SHARDED} --fp8-format hybrid --fp8-param-gather",
    f"{SHARDED} --use-megatron-fsdp --ckpt-format fsdp_dtensor --grad-reduce-in-bf16",
    "--use-torch-fsdp2 --no-gradient-accumulation-fusion --untie-embeddings-and-output-weights",
    f"{SHARDED} --use-precision-aware-optimizer --optimizer-cpu-offload --exp-avg-dtype bf16",
    "--cpu-offloading-num-layers 4",
    f"{EXPERTS} --overlap-moe-expert-parallel-comm --delay-wgrad-compute",
    f"{EXPERTS} --moe-layer-recompute --expert-tensor-parallel-size 2 --moe-layer-freq [0]*2+[1]*22",
    "--cuda-graph-impl transformer_engine --cuda-graph-scope attn --te-rng-tracker",
    f"{PIPED} --pipeline-model-parallel-layout Et*5|(t*7|)*2t*5L",
    f"{PIPED} --num-layers 22 --num-layers-per-virtual-pipeline-stage 3 --account-for-embedding-in-pipeline-split"
    " --account-for-loss-in-pipeline-split",
    f"{PIPED} --decoder-first-pipeline-num-layers 10 --decoder-last-pipeline-num-layers 14"
    " --no-overlap-p2p-communication --defer-embedding-wgrad-compute",
    f"{PIPED} --num-layers-per-virtual-pipeline-stage 3 --microbatch-group-size-per-virtual-pipeline-stage 4"
    " --overlap-p2p-communication-warmup-flush",
    f"{SHARDED} --overlap-grad-reduce --overlap-param-gather --eval-micro-batch-size 16 --eval-global-batch-size 256",
    f"{SHARDED} --use-checkpoint-args --load saved --save saved --save-interval 10",
    "--optimizer muon",
]


def skip_without_the_wheel():
    import_megatron("megatron.core")
    if not MEGATRON_WHEEL.is_dir():
        pytest.skip("`make test` installs the megatron-core that has its parser")


@pytest.fixture(scope="module")
def parse():
    skip_without_the_wheel()
    parser = Parser([sys.executable, REAL_MEGATRON / "parse.py"], MEGATRON_WHEEL)
    with parser.process:
        yield parser


def ours(config, layout):
    """Under the names that its parser gives them."""
    shape, is_full = Shape.of(config), layout.recompute == "full"
    values = {
        "num_layers": shape.layers,
        "hidden_size": shape.hidden,
        "moe_ffn_hidden_size" if shape.experts else "ffn_hidden_size": shape.ffn_hidden,
        "num_experts": shape.experts or None,
        "swiglu": shape.activation == "swiglu",
        "add_qkv_bias": shape.qkv_bias,
        "add_bias_linear": shape.mlp_bias,
        "qk_layernorm": shape.qk_norm or bool(shape.kv_lora_rank),
        "rotary_base": shape.rotary_base,
        "layernorm_epsilon": shape.norm_eps,
        "hidden_dropout": shape.dropout,
        "attention_dropout": shape.attention_dropout,
        "untie_embeddings_and_output_weights": not shape.tied_embeddings,
        "vocab_size": shape.vocab,
        "seq_length": shape.seq_len,
        "global_batch_size": config.train.global_batch,
        "bf16": config.train.precision == "bf16",
        "lr": config.optimizer.lr,
        "weight_decay": config.optimizer.weight_decay,
        "adam_beta2": config.optimizer.betas[1],
        "data_parallel_size": layout.dp,
        "tensor_model_parallel_size": layout.tp,
        "pipeline_model_parallel_size": layout.pp,
        "context_parallel_size": layout.cp,
        "expert_model_parallel_size": layout.ep,
        "virtual_pipeline_model_parallel_size": layout.virtual_stages if layout.virtual_stages > 1 else None,
        "micro_batch_size": layout.micro_batch,
        "sequence_parallel": layout.sequence_parallel,
        "recompute": layout.recompute,
        "optimizer_cpu_offload": layout.offload == "optimizer",
        "fp8_name": config.train.fp8,
        "stages": list(map(len, stage_layers(shape, layout.stages, by_cost=False))),
        "recompute_num_layers": layout.recompute_layers if is_full else None,
    }
    values |= {"num_query_groups": shape.kv_heads} if shape.kv_heads < shape.heads else {}
    values |= {"use_distributed_optimizer": layout.zero == 1} if layout.zero < 2 else {}
    if config.optimizer.state_precision == "bf16":
        values |= dict.fromkeys(["exp_avg_dtype", "exp_avg_sq_dtype"], "bf16")
    if shape.experts and "expert_tensor_parallel_size" not in [
        one.key for one in getattr(config._imported, "unhonoured", [])
    ]:
        values["expert_tensor_parallel_size"] = layout.expert_parts
    if shape.dense_layers:
        values["moe_layer_freq"] = [int(index not in shape.dense_layers) for index in range(shape.layers)]
    return values | parts(shape)


def parts(shape):
    scaling, is_clamped = shape.rotary_scaling, shape.activation == "clamped_swiglu"
    values = {
        "layers": {
            "head_dim": shape.head_dim,
            "scale": round(shape.attention_scale or shape.head_dim**-0.5, 9),
            "magnitude": round(scaling.attention_factor or 1 + math.log(scaling.factor) / 10, 9) if scaling else 1,
            "windows": [layer.softmax_attention.window for layer in shape.layer_specs],
            "unrotated": list(shape.unrotated_layers),
        },
        "rotary_scaling_factor": scaling.factor if scaling else 1,
        "multi_latent_attention": bool(shape.kv_lora_rank),
        "softmax_type": "learnable" if shape.attention_sinks else "vanilla",
        "quick_geglu": is_clamped,
        "activation_func_clamp_value": 7 if is_clamped else None,
        "glu_linear_offset": int(is_clamped),
        "layernorm_zero_centered_gamma": shape.zero_centered_norm,
        "mtp_num_layers": shape.prediction_layers or None,
        "moe_shared_expert_intermediate_size": shape.shared_ffn_hidden or None,
        "moe_shared_expert_gate": shape.shared_gate,
        "moe_router_score_function": shape.router,
        "moe_router_pre_softmax": not shape.normalize_top_k,
        "moe_router_enable_expert_bias": shape.balance_bias,
        "moe_router_bias_update_rate": shape.balance_bias_rate,
        "moe_router_topk_scaling_factor": None if shape.routed_scale == 1 else shape.routed_scale,
    }
    if shape.expert_groups > 1:
        values |= {"moe_router_num_groups": shape.expert_groups, "moe_router_group_topk": shape.top_groups}
    if shape.kv_lora_rank:
        values |= {"kv_lora_rank": shape.kv_lora_rank, "q_lora_rank": shape.q_lora_rank}
        values |= {"qk_pos_emb_head_dim": shape.rotary_head_dim, "v_head_dim": shape.value_head_dim}
    elif scaling:
        values |= {
            "position_embedding_type": "yarn",
            "yarn_correction_range_round_to_int": None if scaling.truncate else False,
        }
    return values | ({"mtp_loss_scaling_factor": shape.prediction_loss} if shape.prediction_layers else {})


def check_trial_and_winner(parse, config, layout, tmp_path):
    expected = of_hybrid(config, layout) if config.model.layer_types else ours(config, layout)
    trial = launch_of(config, layout, tmp_path, is_trial=True)
    (winner,) = export_config(with_layout(config, layout), "megatron", tmp_path / "best.sh").values()
    for job in ({"flags": trial.words[1:], "env": trial.env}, as_bash_runs(winner, 0)):
        theirs = parse(job | {"devices": config.num_devices})
        assert "refused" not in theirs, (str(layout), theirs, shlex.join(job["flags"]))
        theirs["fp8_name"] = theirs["fp8"] and theirs["fp8_recipe"].replace("delayed", "tensorwise")
        assert {name: theirs[name] for name in expected} == expected
        assert not theirs["use_checkpoint_args"] or theirs["load"]
    return theirs


def resolved(layout, config):
    stages = stage_layers(Shape.of(config), layout.stages, by_cost=False)
    return layout._replace(expert_tp=layout.expert_parts, stage_split=stages)


@pytest.mark.long
def test_fresh_exports_are_accepted_and_mean_the_same(parse, tmp_path):
    generator, seen = random.Random(0), set()
    for _ in range(30):
        config = load_config(draw_config(generator), "backend.kind=megatron")
        if config.train.precision == "bf16":
            recipe, moments = generator.choice(RECIPES), generator.choice(["fp32", "fp32", "bf16"])
            config = config.updated(train={"fp8": recipe}, optimizer={"state_precision": moments})
        for layout in draw_layouts(config, generator, 3, split_share=0.5):
            theirs = check_trial_and_winner(parse, config, layout, tmp_path)
            logged = load_config(log_of(theirs, tmp_path))
            assert (logged.train.fp8, logged.optimizer.state_precision) == (
                config.train.fp8,
                config.optimizer.state_precision,
            )
            assert resolved(Layout.of(logged), config) == resolved(layout, config)
            seen |= {key for key, value in layout.notable().items()} | {layout.recompute}
    assert seen >= {"offload", "expert_tp", "stage_split", "pointwise", "mlp"}


def test_our_muon_is_accepted_and_means_the_same(parse, tmp_path):
    config = load_config("optimizer.name=muon", "--", *JOB.split())
    theirs = check_trial_and_winner(parse, config, Layout.of(config), tmp_path)
    names = ("optimizer", "muon_momentum", "muon_nesterov", "muon_scale_mode", "muon_extra_scale_factor")
    assert [theirs[name] for name in names] == ["muon", 0.95, True, "spectral", 0.2]


@pytest.mark.parametrize("name", MODELS)
def test_todays_models_are_accepted_and_read_back_from_its_table(parse, name, tmp_path, caplog):
    config = load_config(job_with(MODELS[name]), "backend.kind=megatron")
    layouts = draw_layouts(config, random.Random(0), 3, split_share=0.5)
    tables = [check_trial_and_winner(parse, config, layout, tmp_path) for layout in layouts]
    assert "cannot say" not in caplog.text
    logged = load_config(log_of(tables[0], tmp_path))
    assert not logged.backend.lacking
    read, written = (comparable_model(Shape.of(one)) for one in (logged, config))
    assert not [key for key in written if not is_same(read[key], written[key])]


@pytest.mark.long_after(1)
@pytest.mark.parametrize("flags", FLAG_SETS)
def test_every_layout_goes_with_the_users_other_flags(parse, flags, tmp_path):
    config = load_config("--", *JOB.split(), *flags.split())
    layouts = draw_layouts(config, random.Random(0), 10)
    assert len(layouts) == 10
    for layout in [Layout.of(config), *layouts]:
        check_trial_and_winner(parse, config, layout, tmp_path)


def test_nvidias_layout_for_llama_405b(parse, tmp_path):
    flags = """--num-layers 126 --tensor-model-parallel-size 8 --pipeline-model-parallel-size 8
    --context-parallel-size 2 --num-layers-per-virtual-pipeline-stage 2 --account-for-embedding-in-pipeline-split
    --account-for-loss-in-pipeline-split --sequence-parallel"""
    config = load_config("cluster.nodes=16", "cluster.hardware=h100-80gb", "--", *JOB.split(), *flags.split())
    layout = Layout(**shardsmith.plan(config).own["layout"])
    assert (layout.pp, layout.virtual_stages) == (8, 8)
    assert check_trial_and_winner(parse, config, layout, tmp_path)["stages"] == [1, *[2] * 62, 1]


@pytest.mark.parametrize("split", [[], [f"layout.stage_split={[0, *[1] * 126, 0]}"]])
def test_metas_layout_for_llama_405b(parse, split, tmp_path):
    keys = [f"layout.{key}" for key in ("tp=8", "pp=16", "virtual_stages=8", "schedule=interleaved", "micro_batch=1")]
    config = load_config(*keys, *split, "model.layers=126", "cluster.nodes=16", "--", *JOB.split())
    layout = Layout(**shardsmith.plan(config.updated(cluster={"hardware": "h100-80gb"})).own["layout"])
    assert check_trial_and_winner(parse, config, layout, tmp_path)["stages"] == [0, *[1] * 126, 0]


def of_hybrid(config, layout):
    shape = Shape.of(config)
    values = {
        "num_layers": shape.layers,
        "stages": list(map(len, stage_layers(shape, layout.stages, by_cost=False))),
        "recompute": layout.recompute,
        "squared_relu": shape.activation == "squared_relu",
        "attention_output_gate": shape.attention_gate,
        "mtp_num_layers": shape.prediction_layers or None,
        "position_embedding_type": {"rotary": "rope", "none": "none"}[shape.positions],
    }
    if symbols_of(shape):
        values |= {"symbols": symbols_of(shape), "mamba_num_groups": shape.mamba_groups}
    else:
        values["delta_layers"] = [int(layer.softmax_attention is None) for layer in shape.layer_specs]
        values |= {"linear_num_key_heads": shape.delta_key_heads, "linear_key_head_dim": shape.delta_key_dim}
    return values


@pytest.mark.long
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrids_layouts_are_accepted_and_its_logs_read_back(parse, name, tmp_path):
    config = hybrid_job(HYBRIDS[name])
    assert not config.backend.lacking
    for layout in [Layout.of(config), *draw_layouts(config, random.Random(0), 5, split_share=0.3)]:
        logged = load_config(log_of(check_trial_and_winner(parse, config, layout, tmp_path), tmp_path))
        assert not logged.backend.lacking
        assert Shape.of(logged).changed(residual_init_std=None) == Shape.of(config).changed(residual_init_std=None)
        stages = [stage_layers(Shape.of(config), one.stages, by_cost=False) for one in (Layout.of(logged), layout)]
        assert stages[0] == stages[1]


@pytest.mark.long
@pytest.mark.parametrize(
    "model",
    [
        {"layer_types": ["mamba2+none", "none+mlp", "attention+none"], "activation": "squared_relu"}
        | {"positions": "none", "mamba_groups": 4, "residual_init_std": 0.02 / 12**0.5},
        {"layer_types": ["gated_delta_net", "gated_delta_net", "attention"], "attention_gate": True},
    ],
)
def test_a_native_hybrid_is_exported(parse, model, tmp_path):
    config = load_config(job_with(model), "backend.kind=megatron", "layout.pp=2")
    ((path, text),) = export_config(config, "megatron", tmp_path / "job.sh").items()
    path.write_text(text)
    assert ("pretrain_hybrid.py" in text) == ("mamba_groups" in model)
    read, written = (comparable_model(Shape.of(one)) for one in (load_config(path), config))
    assert not [key for key in written if not is_same(read[key], written[key])]
    check_trial_and_winner(parse, config, Layout(dp=4, pp=2), tmp_path)


def tiny_job(tmp_path, *settings, flags=""):
    skip_without_the_wheel()
    words = f"""torchrun --nproc_per_node 2 {REAL_MEGATRON}/pretrain_gpt.py --num-layers 3 --hidden-size 64
    --num-attention-heads 4 --seq-length 32 --max-position-embeddings 32 --micro-batch-size 1 --global-batch-size 8
    --train-iters 8 --lr 1e-2 --tokenizer-type NullTokenizer --vocab-size 256 --hidden-dropout 0 --attention-dropout 0
    --mock-data --eval-iters 0 --eval-interval 100 --log-interval 1 --num-workers 0 --distributed-backend gloo
    --no-masked-softmax-fusion --no-bias-gelu-fusion --no-bias-dropout-fusion --no-gradient-accumulation-fusion
    --transformer-impl local --no-persist-layer-norm --no-rope-fusion
    --use-cpu-initialization --no-one-logger {flags}"""
    path = os.pathsep.join(filter(None, [str(MEGATRON_WHEEL), os.environ.get("PYTHONPATH")]))
    where = {"backend": {"env": {"PYTHONPATH": path}}, "run": {"dir": str(tmp_path)}, "cluster": {"device": "cpu"}}
    return load_config(where, *settings, "--", *words.split())


@pytest.mark.integration
def test_it_is_tuned_and_trains_with_the_winner_and_its_log_is_a_config(tmp_path):
    space = {"micro_batch": [4], "zero": [0], "recompute": ["none"], "tp": [1], "pp": [2], "schedule": ["1f1b"]}
    config = tiny_job(tmp_path, {"tune": {"space": space, "trial_steps": 3}})
    result = shardsmith.tune(config)
    assert {(row["pp"], row["status"] in ("ok", "stopped")) for row in result.trials} == {(1, True), (2, True)}

    winner = load_config(result.folder / "best.megatron.sh", {"run": {"dir": str(tmp_path)}}, "cluster.device=cpu")
    shardsmith.train(winner)
    log = tmp_path / "both.log"
    log.write_text("".join(path.read_text() for path in sorted(Path(tmp_path, "logs").glob("rank-*.log"))))
    losses = [
        float(line.split("lm loss:")[1].split()[0]) for line in log.read_text().splitlines() if "lm loss:" in line
    ]
    assert len(losses) == 8
    assert losses[-1] < losses[0]

    logged = load_config(log)
    assert (Shape.of(logged), logged.layout, logged.optimizer) == (Shape.of(winner), winner.layout, winner.optimizer)
    assert shardsmith.plan(logged).own["measured_step_seconds"] > 0
    (past,) = read_past([log], built_in("cpu"))
    assert (past.trainer, past.layout.pp, past.seconds) == (
        "megatron",
        winner.layout.pp,
        logged._imported.measured_seconds,
    )


def test_a_trial_on_a_gpu(devices, tmp_path):
    if devices[0] != "cuda":
        pytest.skip("needs CUDA")
    settings = "cluster.device=cuda", "cluster.devices_per_node=1", "tune.max_trials=1"
    config = tiny_job(tmp_path, *settings, flags="--distributed-backend nccl")
    assert shardsmith.tune(config).trials[0]["status"] == "ok"
