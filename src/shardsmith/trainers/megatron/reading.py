"""From Megatron's flags, and the DeepSpeed JSON that may go with them, to native settings."""

from pathlib import Path

from shardsmith.config.documents import read_text
from shardsmith.data.file_list import read_file_list
from shardsmith.trainers.common import corpus
from shardsmith.trainers.common.keys import Keys, Unresolved, natural, several, text
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.deepspeed import reading as deepspeed
from shardsmith.trainers.megatron import tables
from shardsmith.trainers.megatron.constraints import fsdp_stage, scheduled_batches
from shardsmith.trainers.megatron.documents import read_documents
from shardsmith.trainers.megatron.editions import Edition, edition_of
from shardsmith.trainers.megatron.experts import read_expert_tp
from shardsmith.trainers.megatron.model import read_model
from shardsmith.trainers.megatron.operations import read_operations, read_optimizer
from shardsmith.trainers.megatron.precision import read_fp8, read_optimizer_state
from shardsmith.trainers.megatron.recomputation import read_recomputation
from shardsmith.trainers.megatron.schedule import read_schedule
from shardsmith.trainers.megatron.stages import read_schedule_of_stages, read_split


def read(keys: Keys, engine: Keys | None, reading: Reading, edition: Edition | None = None) -> None:
    """Without an `edition`, the one that the files and the native settings point to."""
    places = (reading.later.get(key, reading.values.get(key)) for key in ("backend.workdir", "backend.entrypoint"))
    edition = edition or edition_of(bool(keys.find("deepspeed")), reading.imported.dialect == "flagscale", *places)
    for batch in scheduled_batches(keys.values)[-1:]:
        reading.assume("train.global_batch", batch)
    reading.take(keys, tables.SETTINGS | tables.SIZES)
    reading.assume("backend.kind", "megatron")
    is_fused = any(name.startswith("use_flash_attn") for name in keys.values)
    is_unfused = keys.values.get("transformer_impl") == "local" or keys.values.get("attention_backend") == "unfused"
    reading.assume("backend.flash_attention", is_fused or not (is_unfused or edition.is_deepspeeds))
    read_model(keys, reading, edition)
    read_optimizer(keys, reading)
    read_operations(keys, reading)
    _read_precision(keys, reading)
    _read_layout(keys, reading)
    _read_data(keys, reading, edition)
    corpus.read_validation(keys, reading)
    corpus.read_starting_point(keys, reading)
    if engine is not None:
        deepspeed.read_engine(engine, reading, "wins")
        if "zero_optimization.stage" not in engine:
            reading.state("layout.zero", 0, f"{reading.imported.engine_origin} (no stage)", "wins")
        deepspeed.read_optimizer(engine, reading, "yields")
    read_levers(keys, reading, edition)
    reading.settle_batch()
    read_schedule(keys, reading)
    if engine is not None:
        for name in engine.matching(r"scheduler\..*")[:1]:
            reading.warn(f"{engine.where(name)} is not used. As upstream, the schedule goes by the flags.")
        deepspeed.finish(engine, reading)
    reading.assume("layout.offload", "none")
    reading.note_all(keys, tables.LACKING, changes_learning=True)
    reading.note_all(keys, tables.NOT_HONOURED)
    reading.account_for_the_rest(keys, tables.IRRELEVANT)


def read_levers(keys: Keys, reading: Reading, edition: Edition) -> None:
    """After the sizes, the schedule and the precision."""
    read_fp8(keys, reading)
    read_optimizer_state(keys, reading)
    read_expert_tp(keys, reading, edition)
    read_split(keys, reading)
    keys.find("cpu_optimizer", "cpu_torch_adam")  # they go with the JSON's offloading


def _read_precision(keys: Keys, reading: Reading) -> None:
    for precision in filter(keys.is_on, ("fp16", "bf16")):
        reading.state("train.precision", precision, keys.where(precision))
    reading.assume("train.precision", "fp32")
    reading.assume("run.keep_last", None, even_none=True)


def _read_layout(keys: Keys, reading: Reading) -> None:
    is_split = keys.is_on("sequence_parallel") and (reading.final("layout.tp") or 1) > 1
    reading.put("layout.sequence_parallel", is_split, keys, "sequence_parallel")
    read_schedule_of_stages(keys, reading)
    read_recomputation(keys, reading)
    is_sharded = keys.is_on("use_distributed_optimizer") or "deepspeed" in keys
    keys.find("use_megatron_fsdp", "use_custom_fsdp", "use_torch_fsdp2", "data_parallel_sharding_strategy")
    of_fsdp = fsdp_stage(keys.values)
    stage = keys.get(natural, "zero_stage", default=int(is_sharded)) if of_fsdp is None else of_fsdp
    reading.put("layout.zero", stage, keys, "zero_stage", "use_distributed_optimizer")


def _read_file_list(keys: Keys, name: str) -> list[str]:
    """ALCF's lines of weight, prefix and corpus, or Megatron-LM's words."""
    path = Path(keys.get(text, name))
    if name == "data_args_path":
        return read_text(path).split()
    return [word for prefix, weight, _ in read_file_list(path) for word in (str(weight), prefix)]


def _read_data(keys: Keys, reading: Reading, edition: Edition) -> None:
    read_documents(keys, reading, edition)
    corpus.read_vocabulary(keys, reading)
    if keys.values.get("tokenizer_type") == "NullTokenizer" and "vocab_size" in keys:
        reading.values["model.vocab"] += edition.null_tokens
    source = keys.find("data_path", "train_data_path", "data_file_list", "data_args_path")
    if source == "train_data_path":
        reading.values["data.split"] = [1.0]
    if source is None or isinstance(keys.values[source], Unresolved):
        return
    if source.endswith("data_path"):
        words = keys.get(several(text), source)
    elif Path(keys.get(text, source)).is_file():
        words = _read_file_list(keys, source)
    else:
        reading.remark(f"{keys.where(source)} names a list of data that is not there.")
        return
    if len(words) % 2 == 0 and all(map(corpus.is_weight, words[::2])):
        corpus.put_paths(keys, source, words[1::2], [float(weight) for weight in words[::2]], reading)
    else:
        corpus.put_paths(keys, source, words, None, reading)
