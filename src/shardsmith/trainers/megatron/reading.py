"""From Megatron's flags, and the DeepSpeed JSON that may go with them, to native settings."""

from pathlib import Path

from shardsmith.config.documents import read_text
from shardsmith.data.file_list import read_file_list
from shardsmith.trainers.common import corpus
from shardsmith.trainers.common.keys import Keys, Unresolved, natural, several, text
from shardsmith.trainers.common.reading import Reading
from shardsmith.trainers.deepspeed import reading as deepspeed
from shardsmith.trainers.megatron import tables
from shardsmith.trainers.megatron.arguments import (
    FSDP_FLAGS,
    fsdp_stage,
    has_unfused_attention,
    scheduled_batches,
    uses_flash_attention,
)
from shardsmith.trainers.megatron.documents import read_documents
from shardsmith.trainers.megatron.editions import Edition, edition_of
from shardsmith.trainers.megatron.experts import read_expert_tp
from shardsmith.trainers.megatron.model import read_model
from shardsmith.trainers.megatron.operations import read_operations
from shardsmith.trainers.megatron.optimizers import read_optimizer
from shardsmith.trainers.megatron.precision import read_fp8, read_optimizer_state
from shardsmith.trainers.megatron.recomputation import read_recomputation
from shardsmith.trainers.megatron.schedule import read_schedule
from shardsmith.trainers.megatron.stages import read_pipeline_schedule, read_split


def read(keys: Keys, engine: Keys | None, reading: Reading, edition: Edition | None = None) -> None:
    """Read a job's flags, and its DeepSpeed JSON `engine` if it has one, accounting for every key.

    Without an `edition`, the one is taken that the files and the native settings point to.
    """
    edition = edition or _implied_edition(keys, reading)
    if batches := scheduled_batches(keys.values):
        reading.assume("train.global_batch", batches[-1])
    reading.take(keys, tables.SETTINGS | tables.SIZES)
    reading.assume("backend.kind", "megatron")
    is_fused_by_default = not has_unfused_attention(keys.values) and not edition.is_deepspeed
    reading.assume("backend.flash_attention", uses_flash_attention(keys.values) or is_fused_by_default)

    read_model(keys, reading, edition)
    read_optimizer(keys, reading)
    read_operations(keys, reading)
    _read_precision(keys, reading)
    reading.assume("run.keep_last", None, even_none=True)  # Megatron keeps every checkpoint
    _read_layout(keys, reading)
    _read_data(keys, reading, edition)
    corpus.read_validation(keys, reading)
    corpus.read_starting_point(keys, reading)
    if engine is not None:
        _read_engine(engine, reading)
    read_memory_options(keys, reading, edition)
    reading.settle_batch()
    read_schedule(keys, reading)
    if engine is not None:
        _finish_engine(engine, reading)
    reading.assume("layout.offload", "none")

    reading.note_all(keys, tables.LACKING, changes_learning=True)
    reading.note_all(keys, tables.NOT_HONOURED)
    reading.account_for_the_rest(keys, tables.IRRELEVANT)


def _implied_edition(keys: Keys, reading: Reading) -> Edition:
    settings = {**reading.values, **reading.later}
    return edition_of(
        uses_deepspeed=bool(keys.find("deepspeed")),
        is_flagscale=reading.imported.dialect == "flagscale",
        workdir=settings.get("backend.workdir"),
        entrypoint=settings.get("backend.entrypoint"),
    )


def _read_engine(engine: Keys, reading: Reading) -> None:
    """Read DeepSpeed's JSON, which wins over the flags in all but the optimizer."""
    deepspeed.read_engine(engine, reading, "wins")
    if "zero_optimization.stage" not in engine:
        reading.state("layout.zero", 0, f"{reading.imported.engine_origin} (no stage)", "wins")
    deepspeed.read_optimizer(engine, reading, "yields")


def _finish_engine(engine: Keys, reading: Reading) -> None:
    """Account for the keys of DeepSpeed's JSON that were not read."""
    if names := engine.matching(r"scheduler\..*"):
        reading.warn(f"{engine.where(names[0])} is not used. As upstream, the schedule goes by the flags.")
    deepspeed.finish(engine, reading)


def read_memory_options(keys: Keys, reading: Reading, edition: Edition) -> None:
    """Read FP8, the optimizer's state, expert_tp and the stage split.

    The layout's sizes, the pipeline's schedule and the precision must have been read.
    """
    read_fp8(keys, reading)
    read_optimizer_state(keys, reading)
    read_expert_tp(keys, reading, edition)
    read_split(keys, reading)
    keys.find("cpu_optimizer", "cpu_torch_adam")  # they go with the JSON's offloading


def _read_precision(keys: Keys, reading: Reading) -> None:
    for precision in ("fp16", "bf16"):
        if keys.is_on(precision):
            reading.state("train.precision", precision, keys.where(precision))
    reading.assume("train.precision", "fp32")


def _read_layout(keys: Keys, reading: Reading) -> None:
    """Read sequence parallelism, the pipeline's schedule, recomputation and the ZeRO stage."""
    is_sequence_parallel = keys.is_on("sequence_parallel") and (reading.final("layout.tp") or 1) > 1
    reading.put("layout.sequence_parallel", is_sequence_parallel, keys, "sequence_parallel")
    read_pipeline_schedule(keys, reading)
    read_recomputation(keys, reading)

    is_sharded = keys.is_on("use_distributed_optimizer") or "deepspeed" in keys
    keys.find(*FSDP_FLAGS, "data_parallel_sharding_strategy")
    stage = fsdp_stage(keys.values)
    if stage is None:
        stage = keys.get(natural, "zero_stage", default=int(is_sharded))
    reading.put("layout.zero", stage, keys, "zero_stage", "use_distributed_optimizer")


def _words_in_file_list(keys: Keys, name: str) -> list[str]:
    """Return a file's data as the words of `--data-path`.

    Megatron-LM's file holds those words, and ALCF's has lines of a weight, a prefix and a corpus.
    """
    path = Path(keys.get(text, name))
    if name == "data_args_path":
        return read_text(path).split()
    words = []
    for prefix, weight, _ in read_file_list(path):
        words += [str(weight), prefix]
    return words


def _read_data(keys: Keys, reading: Reading, edition: Edition) -> None:
    """Read the handling of documents, the vocabulary, and the data's paths with their weights."""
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
        words = _words_in_file_list(keys, source)
    else:
        reading.remark(f"{keys.where(source)} names a list of data that is not there.")
        return

    is_weighted = len(words) % 2 == 0 and all(map(corpus.is_weight, words[::2]))  # a weight before each path
    if is_weighted:
        corpus.put_paths(keys, source, words[1::2], [float(weight) for weight in words[::2]], reading)
    else:
        corpus.put_paths(keys, source, words, None, reading)
