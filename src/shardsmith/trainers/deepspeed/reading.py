"""From DeepSpeed's JSON to native settings. Its keys are dotted paths here."""

from collections.abc import Mapping
from typing import Any

from shardsmith.config.values import flatten
from shardsmith.trainers.common.keys import Keys, anything, count, natural, number, one_of, several, word
from shardsmith.trainers.common.offloading import DEVICE, OLD_SWITCH, SECTION, offload_of
from shardsmith.trainers.common.reading import Plain, Rank, Reading
from shardsmith.trainers.deepspeed.autotuning import MICRO_BATCH, STAGE, read_mapped_flags, read_search

TOP_LEVEL = r"""
    train_(batch_size|micro_batch_size_per_gpu) | gradient_(accumulation_steps|clipping|predivide_factor) | optimizer
    | scheduler | fp16 | bf16 | bfloat16 | amp | zero_.* | autotuning | activation_checkpointing | steps_per_print
    | wall_clock_breakdown | prescale_gradients | flops_profiler | data_types | communication_data_type
"""
SETTINGS = {
    "train.global_batch": Plain(count, "train_batch_size"),
    "train.clip_grad": Plain(number, "gradient_clipping", 1.0),
    "train.loss_scale_window": Plain(count, "fp16.loss_scale_window", 1000),
}
OPTIMIZER = {
    "optimizer.lr": Plain(number, "optimizer.params.lr", 1e-3),
    "optimizer.betas": Plain(several(number, exactly=2), "optimizer.params.betas", [0.9, 0.999]),
    "optimizer.eps": Plain(number, "optimizer.params.eps", 1e-8),
    "optimizer.weight_decay": Plain(number, "optimizer.params.weight_decay", 0.0),
}
_ADAMS = ("adam", "adamw", "fusedadam", "cpu_adam", "cpu_torch_adam", "deepspeedcpuadam")
_SCHEDULES = {"warmuplr": "constant", "warmupdecaylr": "linear", "warmupcosinelr": "cosine"}
_LACKING = {
    r"(curriculum_learning|data_efficiency|progressive_layer_drop)\.enabled": "a schedule that our trainer lacks",
    r"(compression_training|quantize_training)\..*enabled | sparse_attention\.mode": "a method that our trainer lacks",
    r"optimizer\.params\.amsgrad": "our trainer has plain AdamW",
}
_NOT_HONOURED = {
    r"fp16\.loss_scale": "our trainer's loss scale is always dynamic",
    r"bf16\.bf16_(optimizer_states|master_weights_and_grads)": "it is planned in fp32; see optimizer.state_precision",
    r"zero_optimization\.(cpu_offload_params?|offload_param\.device)": "our trainer offloads only the optimizer",
    r"zero_optimization\.(zero_hpz_partition_size|mics_shard_size|zero_quantized_.*)": "see layout.shard_size",
    r"activation_checkpointing\.(partition_activations|cpu_checkpointing)": "our trainer keeps each input whole",
    r"(tensorboard|wandb|csv_monitor|comet)\.enabled": "see run.tensorboard and run.wandb_project",
    r"(amp|torch_autocast)\.enabled": "our trainer goes by train.precision",
    r"tensor_parallel\.autotp_size | sequence_parallel_size": "see layout.tp and layout.cp",
}
IRRELEVANT = r"""
    (zero_optimization|fp16|bf16|bfloat16|amp|torch_autocast|activation_checkpointing|flops_profiler|tensorboard|wandb
    |csv_monitor|comet|comms_logger|aio|checkpoint|data_types|elasticity|compile|timers|pipeline|tensor_parallel|nebula
    |hybrid_engine|eigenvalue|curriculum_learning|data_efficiency|progressive_layer_drop|compression_training
    |quantize_training|sparse_attention|optimizer|scheduler)(\..*)?
    | steps_per_print | wall_clock_breakdown | dump_state | memory_breakdown | prescale_gradients | sparse_gradients
    | gradient_predivide_factor | .*communication_data_type | zero_allow_untested_optimizer
    | zero_force_ds_cpu_optimizer
    | disable_allgather | fp32_allreduce | dataloader_drop_last | use_data_before_expert_parallel_? | graph_harvesting
    | _.* | comment
"""


def _stripped(name: str) -> str:
    return ".".join(part.strip() for part in name.split("."))


def as_keys(settings: Mapping[str, Any], origins: str | Mapping[str, str]) -> Keys:
    """`"auto"` is for the script to fill in, so it states nothing."""
    flat = {_stripped(name): None if value == "auto" else value for name, value in flatten(settings).items()}
    return Keys(flat, origins if isinstance(origins, str) else {_stripped(k): v for k, v in origins.items()})


def read(keys: Keys, reading: Reading) -> None:
    reading.assume("backend.kind", "deepspeed")
    read_engine(keys, reading)
    read_mapped_flags(keys, reading)
    read_optimizer(keys, reading)
    _read_scheduler(keys, reading)
    reading.put("layout.tp", keys.get(count, "autotuning.mp_size", default=1), keys, "autotuning.mp_size")
    reading.settle_batch()
    finish(keys, reading)


def read_engine(keys: Keys, reading: Reading, rank: Rank = "equal") -> None:
    """The batch, the precision and the stage. A list is a set of values to search, and is read with the search."""
    reading.take(keys, SETTINGS, rank)
    for key, name, kind in (("layout.micro_batch", MICRO_BATCH, count), ("layout.zero", STAGE, natural)):
        if not isinstance(keys.values.get(name), list) and keys.values.get(name) != "all":
            reading.put(key, keys.get(kind, name, default=0 if name == STAGE else None), keys, name, rank=rank)
    if isinstance(keys.values.get(name := "gradient_accumulation_steps"), list):
        reading.note(keys, name, "accumulation follows from the micro batch, since the global batch is kept")
    else:
        reading.accumulation = keys.get(count, name)
    switches = {"fp16.enabled": "fp16", "bf16.enabled": "bf16", "bfloat16.enabled": "bf16"}
    if keys.get(word, "fp16.type") == "bfloat16" and keys.is_on("fp16.enabled"):
        switches["fp16.enabled"] = "bf16"
        reading.warn(f"{keys.where('fp16.type')} is the old way to ask for bf16. Today's NeoX would take it as fp16.")
    for number_on, name in enumerate(filter(keys.is_on, switches)):
        reading.state("train.precision", switches[name], keys.where(name), "equal" if number_on else rank)
    if set(keys.left_open) & switches.keys() and "train.precision" not in {*reading.values, *reading.later}:
        reading.warn('The JSON leaves the precision to the script ("auto"), so fp32 is assumed. Set train.precision.')
    reading.assume("train.precision", "fp32")
    power = min(keys.get(natural, name := "fp16.initial_scale_power", default=16), 127)
    reading.put("train.loss_scale", 2.0**power, keys, name, rank=rank)


def read_optimizer(keys: Keys, reading: Reading, rank: Rank = "equal") -> None:
    """Without one, the script has its own."""
    if (kind := keys.get(word, "optimizer.type")) is None and "optimizer.params.lr" not in keys:
        return
    reading.take(keys, OPTIMIZER, rank)
    if rank == "yields":
        return
    if kind not in (*_ADAMS, None):
        reading.lack(
            keys, "optimizer.type", "of DeepSpeed's optimizers, only Adam and AdamW are read", "optimizer.name"
        )
    elif (
        not keys.is_on(name := "optimizer.params.adam_w_mode", default=True)
        and reading.values["optimizer.weight_decay"]
    ):
        reading.lack(keys, name, "our trainer's weight decay is decoupled", "optimizer.name")


def _read_scheduler(keys: Keys, reading: Reading) -> None:
    if (kind := keys.get(word, "scheduler.type")) not in _SCHEDULES:
        if kind:
            reading.lack(keys, "scheduler.type", "a schedule that our trainer lacks", "optimizer.schedule")
        elif "optimizer.lr" in reading.values:
            reading.assume("optimizer.schedule", "constant")
        return
    table = {
        "optimizer.warmup_steps": Plain(natural, "scheduler.params.warmup_num_steps", 1000),
        "optimizer.warmup_style": Plain(one_of("log", "linear"), "scheduler.params.warmup_type", "log"),
        "optimizer.decay_steps": Plain(count, "scheduler.params.total_num_steps"),
    }
    reading.take(keys, table)
    reading.assume("optimizer.schedule", _SCHEDULES[kind])
    reading.assume("train.steps", reading.values.get("optimizer.decay_steps"))
    if kind == "warmupcosinelr":
        peak = reading.later.get("optimizer.lr", reading.values.get("optimizer.lr"))
        for key, name, default in (("warmup_lr", "warmup_min_ratio", 0.0), ("min_lr", "cos_min_ratio", 1e-4)):
            ratio = keys.get(number, f"scheduler.params.{name}", default=default)
            reading.assume(f"optimizer.{key}", peak * ratio if isinstance(peak, float | int) else None)
        return
    if (peak := keys.get(number, name := "scheduler.params.warmup_max_lr")) is not None:
        reading.state("optimizer.lr", peak, keys.where(name), "wins")
    floor = keys.get(number, "scheduler.params.warmup_min_lr", default=0.0)
    reading.assume("optimizer.warmup_lr", floor)
    reading.assume("optimizer.min_lr", floor if kind == "warmupdecaylr" else None)


def _read_offload(keys: Keys, reading: Reading) -> None:
    offload = offload_of(keys.values, {"layout.zero": reading.values.get("layout.zero"), **reading.later})
    reading.put("layout.offload", offload, keys, DEVICE, OLD_SWITCH)
    if keys.values.get(DEVICE) == "nvme":
        reading.note(keys, DEVICE, "our trainer offloads to the host's memory, and it is planned so")
    if offload != "none" and keys.get(anything, name := f"{SECTION}.ratio") not in (None, 1):
        reading.note(keys, name, "our trainer offloads all of the state, and it is planned so")


def finish(keys: Keys, reading: Reading, also_irrelevant: str = "") -> None:
    """Needs the global batch."""
    read_search(keys, reading)
    _read_offload(keys, reading)
    reading.note_all(keys, _LACKING, changes_learning=True)
    reading.note_all(keys, _NOT_HONOURED)
    keys.matching(also_irrelevant)
    reading.account_for_the_rest(keys, IRRELEVANT)
