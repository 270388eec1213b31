"""What differs between Megatrons, and the jobs that are not the GPT that they look like."""

import json
import random

import pytest
from support.foreign_jobs import draw_layouts

from shardsmith import InputError, load_config, plan
from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.trainers.exporting import export_config
from shardsmith.trainers.external import launch_of

JOB = """--num-layers 8 --hidden-size 256 --num-attention-heads 8 --seq-length 128 --max-position-embeddings 128
--micro-batch-size 1 --global-batch-size 64 --train-iters 10 --lr 1e-3 --tokenizer-type NullTokenizer
--vocab-size 127"""
NATIVE = {
    "model": {"layers": 4, "hidden": 256, "heads": 8, "kv_heads": 2, "vocab": 512},
    "data": {"seq_len": 128},
    "train": {"global_batch": 8, "steps": 10},
    "cluster": {"devices_per_node": 8},
}


def job(flags="", *settings, script="pretrain_gpt.py"):
    words = f"torchrun --nproc_per_node 8 {script} {JOB} {flags}".split()
    return load_config("cluster.hardware=h100-80gb", *settings, "--", *words)


def offered(config):
    return draw_layouts(config, random.Random(0), 200)


def test_an_older_null_tokenizer_adds_a_token(tmp_path):
    (tmp_path / "megatron/training/tokenizer").mkdir(parents=True)
    (tmp_path / "megatron/training/arguments.py").write_text("'--context-parallel-size'")
    (tmp_path / "megatron/training/tokenizer/tokenizer.py").write_text("self._vocab_size_without_eod = size")
    grouped = "--group-query-attention --num-query-groups 2"
    new, old = job(grouped), job(grouped, f"backend.workdir={tmp_path}")
    assert [one.model.vocab for one in (new, old, job("--deepspeed"))] == [127, 128, 128]
    assert [max(layout.tp for layout in offered(one)) for one in (new, old)] == [8, 2]
    words = launch_of(job("--mock-data", f"backend.workdir={tmp_path}"), Layout(dp=8), tmp_path, is_trial=True).words
    assert words[words.index("--vocab-size") + 1] == "127"


@pytest.mark.parametrize(
    ("flags", "dense"),
    [
        ("--deepspeed", [0, 2, 4, 6]),
        ("--deepspeed --expert-interval 1", []),
        ("--moe-layer-freq 4", [1, 2, 3, 5, 6, 7]),
        ("--moe-layer-freq ([0]*1+[1,0]*2+3*[1])", [0, 2, 4]),
    ],
)
def test_experts_are_only_in_the_layers_that_have_them(flags, dense):
    assert list(Shape.of(job(f"--num-experts 4 {flags}")).dense_layers) == dense


def test_megatron_deepspeed_is_offered_only_what_it_runs(tmp_path):
    layouts = offered(config := job("--deepspeed --num-experts 4"))
    assert not any(one.zero == 3 or one.cp > 1 or one.sequence_parallel for one in layouts)
    assert {one.recompute for one in layouts if one.schedule == "zero_bubble"} == {"none", "selective"}
    assert any(one.cp > 1 for one in offered(job("--deepspeed --use-flash-attn-v2")))
    assert "--recompute-method" in launch_of(config, Layout(dp=8, recompute="full"), tmp_path).words

    rotary = job("--deepspeed --use-rotary-position-embeddings")
    assert {one.pp for one in offered(rotary)} == {1}
    assert "--no-pipeline-parallel" in launch_of(rotary, Layout(dp=8), tmp_path).words


def test_other_kinds_of_model_are_not_planned_as_a_gpt():
    with pytest.raises(InputError, match="bert makes it another kind of model"):
        plan(job(script="pretrain_bert.py"))
    assert plan(job("", "backend.waive=[bert]", script="pretrain_bert.py")).best


def test_a_flag_that_is_left_out_is_named(tmp_path, caplog):
    config = job("--tensor-model-parallel-size 2 --sequence-parallel --tp-comm-overlap", "layout.tp=1")
    (text,) = export_config(config, "megatron", tmp_path / "a.sh").values()
    assert "--tp-comm-overlap" not in text
    assert "do not go with this layout: --tp-comm-overlap" in caplog.text


def test_other_dialects_keep_the_tokenizer_and_their_own_rules(tmp_path):
    (text,) = export_config(load_config(NATIVE, "data.tokenizer=org/name"), "neox", tmp_path / "a.yml").values()
    assert {"vocab_file: org/name", "rotary_emb_base: 10000"} <= set(text.splitlines())
    with pytest.raises(InputError, match="experts need zero 0 or 1"):
        export_config(load_config(NATIVE, "model.experts=4", "model.top_k=1", "layout.zero=2"), "neox", tmp_path)
    with pytest.raises(InputError, match=r"tp must divide model\.kv_heads"):
        export_config(load_config(NATIVE, "layout.tp=4"), "flagscale", tmp_path)


def test_a_log_gives_its_last_table_and_the_steps_after_it(tmp_path):
    def table(tp):
        rows = {"num_layers": 8, "hidden_size": 256, "num_attention_heads": 8, "seq_length": 128, "world_size": 16}
        rows |= {"global_batch_size": 64, "micro_batch_size": 2, "train_iters": 9, "vocab_size": 512, "swiglu": True}
        rows |= {"tensor_model_parallel_size": tp, "add_bias_linear": False, "kv_lora_rank": 32, "num_experts": None}
        lines = [f"  {name} {'.' * (48 - len(name))} {value}" for name, value in rows.items()]
        return [f"{'-' * 24} arguments {'-' * 24}", *lines, f"{'-' * 20} end of arguments {'-' * 21}"]

    def steps(*times):
        return [f"iteration 1/ 9 | elapsed time per iteration (ms): {ms} | global batch size: 64 |" for ms in times]

    lines = [*table(1), *steps(1, 1, 1), "x" * 2**21, *table(2), *steps(9000, 250, 200, 300)]
    (log := tmp_path / "slurm-1.out").write_text("".join(f" 0: {line}\r\n" for line in lines))
    config = load_config(log, "cluster.hardware=h100-80gb")
    assert (config.layout.tp, config.num_devices, config.model.mlp_bias, config.backend.lacking) == (2, 16, False, {})
    assert plan(config).own["measured_step_seconds"] == 0.25
    assert "measured_step_seconds" not in plan(load_config(log, "cluster.hardware=h100-80gb", "model.layers=4")).own


def log_of(tmp_path, *after, **rows):
    sizes = {"num_layers": 8, "hidden_size": 256, "num_attention_heads": 8, "seq_length": 128, "world_size": 8}
    sizes |= {"global_batch_size": 64, "micro_batch_size": 2, "train_iters": 9, "vocab_size": 512}
    table = [f"  {name} ........ {value}" for name, value in (sizes | rows).items()]
    lines = [f"{'-' * 24} arguments {'-' * 24}", *table, f"{'-' * 20} end of arguments {'-' * 21}", *after]
    (log := tmp_path / "job.log").write_text("\n".join(lines))
    return log


def test_a_log_gives_the_settings_of_its_own_optimizer_and_of_its_warm_up(tmp_path):
    rows = {"muon_momentum": 0.8, "muon_scale_mode": "shape_scaling", "lr": 1e-3, "lr_warmup_init": 1e-5}
    muon = load_config(log_of(tmp_path, optimizer="muon", **rows)).optimizer
    assert (muon.momentum, muon.adjust_lr, muon.warmup_lr) == (0.8, "original", 1e-5)
    assert "muon" not in " ".join(load_config(log_of(tmp_path, optimizer="adam", **rows)).backend.args)


def test_a_log_is_exported_as_a_command_that_megatron_takes(tmp_path, caplog):
    rows = {"layernorm_epsilon": 1e-6, "pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    (text,) = export_config(load_config(log_of(tmp_path, **rows)), "megatron", tmp_path / "a.sh").values()
    assert {"pretrain_gpt.py", "--norm-epsilon", "--num-virtual-stages-per-pipeline-rank"} <= set(text.split())
    assert "--virtual-pipeline-model-parallel-size" not in text
    assert "cannot say" not in caplog.text


def test_a_log_gives_the_stage_that_ran(tmp_path):
    engine = "[INFO] [config.py:958:print]   zero_optimization_stage ...... 2"
    assert load_config(log_of(tmp_path, engine, deepspeed=True, zero_stage=1.0)).layout.zero == 2
    assert load_config(log_of(tmp_path, use_torch_fsdp2=True, torch_fsdp2_reshard_after_forward=False)).layout.zero == 2


def test_a_log_names_what_our_model_lacks(tmp_path):
    assert "qk_l2_norm" in load_config(log_of(tmp_path, qk_l2_norm=True)).backend.lacking
    with pytest.raises(InputError, match="log of a BERT model"):
        load_config(log_of(tmp_path, "building BERT model ..."))


def test_the_log_of_one_rank_says_what_is_missing(tmp_path):
    assert any("join their logs" in remark for remark in load_config(log_of(tmp_path))._imported.remarks)
    (last := tmp_path / "rank-7.log").write_text(" iteration 1/ 9 | elapsed time per iteration (ms): 88.0 |\n")
    with pytest.raises(InputError, match="join their logs"):
        load_config(last)


def test_a_pipeline_layout_without_a_value_is_named():
    with pytest.raises(InputError, match="--pipeline-model-parallel-layout"):
        job("--pipeline-model-parallel-size 2 --pipeline-model-parallel-layout")


@pytest.mark.parametrize("placing", ["", "--pipeline-model-parallel-layout Et*3|t*5L"])
def test_another_number_of_layers_is_placed_anew(placing, tmp_path):
    config = job(f"--pipeline-model-parallel-size 2 {placing}", "model.layers=9")
    (text,) = export_config(config, "megatron", tmp_path / "a.sh").values()
    assert "--pipeline-model-parallel-layout" not in text
    assert "--decoder-last-pipeline-num-layers 4" in text


def test_a_new_deepspeed_json_repeats_the_flags(tmp_path):
    _, engine = export_config(job("--deepspeed --zero-stage 1"), "megatron", tmp_path / "a.sh").values()
    assert json.loads(engine)["zero_optimization"] == {"stage": 1}
    assert json.loads(engine)["train_micro_batch_size_per_gpu"] == 1


def test_an_export_neither_tunes_again_nor_hides_a_launchers_old_size(tmp_path, caplog):
    flags = " ".join(JOB.split())
    (script := tmp_path / "a.sh").write_text(f"srun --nodes 2 --ntasks 16 shardsmith tune -- python gpt.py {flags}")
    (text,) = export_config(load_config(script, "cluster.nodes=4"), "megatron", tmp_path / "b.sh").values()
    assert text.startswith("srun --nodes 2 --ntasks 16 python gpt.py")
    assert "Change that to cluster.nodes = 4" in caplog.text
