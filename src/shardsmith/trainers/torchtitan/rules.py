"""The layouts that torchtitan runs, given the rest of a job."""

from collections.abc import Iterator

from shardsmith.architecture.rules import Violation, Workload
from shardsmith.config.layout import Layout
from shardsmith.trainers.torchtitan import tables
from shardsmith.trainers.torchtitan.job import TitanJob
from shardsmith.trainers.torchtitan.layouts import layers_per_stage, recompute_period


def mesh_violations(job: TitanJob, layout: Layout, work: Workload) -> Iterator[Violation]:
    shape, flavour, model = work.shape, job.flavour or {}, f"{job['model.name']} {job['model.flavor']}"
    uses_deepep = job["parallelism.expert_parallel_comm_backend"] == "deepep"
    if shape.kv_heads % layout.tp or shape.ffn_hidden % layout.expert_parts:
        yield Violation("tp", "in torchtitan, tp must divide model.kv_heads and model.ffn_hidden")
    if layout.ep == 1 and layout.expert_parts < layout.tp:
        yield Violation("expert_tp", "in torchtitan, tp splits the experts unless ep is above 1")
    elif layout.expert_parts not in (1, layout.tp):
        yield Violation("expert_tp", "in torchtitan, expert_tp is 1 or tp")
    elif min(layout.ep, layout.expert_parts) > 1 and (job.is_function or uses_deepep):
        yield Violation("ep", "in torchtitan with DeepEP, or from 0.3 on, ep with tp needs expert_tp = 1")
    if shape.seq_len % (2 * layout.tp * layout.cp):
        yield Violation("cp" if layout.cp > 1 else "tp", "in torchtitan, 2 x tp x cp must divide data.seq_len")
    if layout.pp > 1 and (shape.tied_embeddings or not flavour.get("has_pipeline", True)):
        yield Violation("pp", f"torchtitan has no pipeline for {model}")
    kernels = ["sdpa", *["flex"] * (job.is_function or job["model.name"] == "llama3")]
    if layout.cp > 1 and flavour.get("attention", "sdpa") not in kernels:
        yield Violation("cp", f"torchtitan has no context parallelism for the attention of {model}")
    if job["optimizer.early_step_in_backward"] and layout.pp * layout.ep > 1:
        yield Violation("pp" if layout.pp > 1 else "ep", "optimizer.early_step_in_backward goes with neither pp nor ep")
    if uses_deepep and layout.ep == 1:
        yield Violation("ep", "parallelism.expert_parallel_comm_backend = deepep needs ep above 1")
    converters = str(job["model.converters"])
    is_tensorwise = "float8" in converters and "rowwise" not in str(job["quantize.linear.float8.recipe_name"])
    if layout.tp > 1 and shape.kv_lora_rank and is_tensorwise:
        yield Violation("tp", f"torchtitan has no tp for {model} with tensorwise float8")
    if layout.tp > 1 and "linear.mx" in converters and job["compile.enable"]:
        yield Violation("tp", "torchtitan has no tp for a compiled model with mxfp8")
    if layout.pp * layout.cp > 1 and "grouped_mm.float8" in converters:
        yield Violation("pp" if layout.pp > 1 else "cp", "torchtitan's float8 experts go with neither pp nor cp")
    is_mixed = job[tables.PRECISION] != job["training.dtype"]
    if is_mixed and not job.is_function and layout.dp * layout.cp == 1 < layout.num_devices:
        yield Violation("dp", "with tp or pp but no FSDP, torchtitan 0.2 would compute in fp32, not in bf16")


def schedule_violations(job: TitanJob, layout: Layout, work: Workload) -> Iterator[Violation]:
    count, layers = work.common_micro_batches(layout), work.shape.layers
    if count < layout.pp or (layout.virtual_stages > 1 and count % layout.pp):
        wanted = "a multiple of" if layout.virtual_stages > 1 else "at least"
        yield Violation(
            "micro_batch", f"in torchtitan, {layout.schedule} needs {wanted} pp = {layout.pp} micro batches"
        )
    if layout.schedule == "zero_bubble" and layout.virtual_stages == 1:
        yield Violation("virtual_stages", "in torchtitan, zero_bubble needs two or more")
    if layout.schedule == "zero_bubble" and job["compile.enable"]:
        yield Violation("schedule", "in torchtitan, zero_bubble does not go with compile.enable")
    if layout.schedule == "zero_bubble" and layout.recompute == "selective":
        yield Violation(
            "recompute", "zero_bubble goes back through a layer twice, which torchtitan's selective refuses"
        )
    if layout.virtual_stages > 2 and not layout.stage_split and not layers_per_stage(layers, layout.num_stages):
        yield Violation("virtual_stages", f"no {tables.STAGE_LAYERS} makes {layout.num_stages} stages")


def violations(job: TitanJob, layout: Layout, work: Workload) -> Iterator[Violation]:
    if layout.tp > 1 and not layout.sequence_parallel and not job.is_function:
        yield Violation("sequence_parallel", "in torchtitan 0.2, tp always comes with it")
    if layout.dp * layout.cp > 1:
        yield from _sharding_violations(job, layout)
    if layout.recompute_method == "uniform" and layout.recompute_layers > 1:
        yield Violation("recompute_layers", "torchtitan recomputes each layer by itself")
    if layout.recompute_method == "block" and job.is_function:
        yield Violation("recompute_method", "from 0.3 on, torchtitan recomputes all layers or none")
    elif layout.recompute_method == "block" and not recompute_period(layout, work.shape.layers):
        yield Violation("recompute_layers", "torchtitan recomputes every Nth layer, which cannot make that many")


def _sharding_violations(job: TitanJob, layout: Layout) -> Iterator[Violation]:
    if layout.zero == (2 if layout.pp > 1 else 1):
        yield Violation("zero", "FSDP that keeps its weights gathered is zero 1 with a pipeline, and zero 2 without")
    key = "shard_size" if layout.zero else "zero"
    for_experts = layout.num_shards * layout.tp // layout.expert_parts
    if layout.num_shards % layout.cp or for_experts % layout.ep or layout.shard_size == 1:
        yield Violation(key, "torchtitan must shard over two or more ranks, and a multiple of cp and of ep")
    if layout.zero == 0 and not job.is_function:
        if layout.num_devices > layout.dp:
            yield Violation("zero", "in torchtitan 0.2, zero 0 is DDP, which goes with no other parallelism")
        if job["training.enable_cpu_offload"]:
            yield Violation("zero", "training.enable_cpu_offload needs FSDP")
