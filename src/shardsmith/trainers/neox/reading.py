"""Reads GPT-NeoX's files into native settings."""

import math
import re
from collections.abc import Mapping
from typing import Any

from shardsmith.config.imported import NOT_A_GPT
from shardsmith.config.values import MAX_LAYERS
from shardsmith.trainers.common import corpus
from shardsmith.trainers.common.hosts import read_sizes
from shardsmith.trainers.common.keys import Keys, anything, count, natural, number, one_of, several, text, word
from shardsmith.trainers.common.reading import PlainKey, Reading
from shardsmith.trainers.deepspeed import reading as deepspeed
from shardsmith.trainers.deepspeed import tables as deepspeed_tables
from shardsmith.trainers.neox import tables

GATED_WIDTH_FACTOR = 3  # NeoX makes a gated MLP this many times narrower than `intermediate_size`
_GATED_ACTIVATIONS = ("swiglu", "geglu", "reglu", "glu", "bilinear")
_NARROW_MLP_RATIO = 1.5  # a gated MLP of less than this many times the hidden size is probably not what was meant
_LAYERS_WITHOUT_ATTENTION = {"rwkv", "mamba", "gmlp", "amlp"}
_PLACEHOLDER_HEAD_DIM = 64  # for a model of such layers, whose heads mean nothing
_USUAL_DEVICES_PER_NODE = 8


def keys_of(settings: Mapping[str, Any], origins: Mapping[str, str]) -> Keys:
    """Flatten NeoX's settings into keys to read. Its `autotuning_config` is DeepSpeed's `autotuning` block."""
    renamed = {"autotuning_config": "autotuning"}
    settings = {renamed.get(name, name): value for name, value in settings.items()}
    origins = {renamed.get(name, name): origin for name, origin in origins.items()}
    return deepspeed.as_keys(settings, origins)


def read(settings: Mapping[str, Any], origins: Mapping[str, str], reading: Reading) -> None:
    """Read the united settings of NeoX's files. `origins` names the file of each top-level key."""
    keys = keys_of(settings, origins)
    reading.assume("backend.kind", "neox")
    reading.assume("run.keep_last", None, even_none=True)
    read_model(keys, reading)
    _read_data(keys, reading)
    _read_training(keys, reading)
    _read_schedule(keys, reading)
    _read_layout(keys, reading)
    _read_cluster(keys, reading)
    reading.settle_batch()
    if keys.is_on("use_wandb"):
        reading.take_if_usable(keys, tables.WANDB)
    reading.note_all(keys, tables.LACKING, changes_learning=True)
    reading.note_all(keys, tables.NOT_HONOURED)
    deepspeed.finish(keys, reading, tables.IRRELEVANT)


def read_model(keys: Keys, reading: Reading) -> None:
    """Read the table of plain keys, and all the rest of the model's architecture."""
    reading.take(keys, tables.SETTINGS)
    norm = keys.get(word, tables.NORM, default="layernorm")
    positions = keys.get(word, tables.POSITIONS, default="learned")
    _read_norm(keys, reading, norm)
    _read_positions(keys, reading, positions)
    reading.assume("model.attention_out_bias", reading.values["model.qkv_bias"])
    reading.assume("model.tied_embeddings", not keys.is_on(tables.UNTIED_EMBEDDINGS))
    reading.assume("model.qk_norm", False)
    _read_attention(keys, reading)
    _read_mlp(keys, reading)
    _read_initialisation(keys, reading)
    reading.name_family()


def _read_norm(keys: Keys, reading: Reading, neox_norm: str) -> None:
    """Read the type of norm and its epsilon. A norm that our model lacks is read as LayerNorm."""
    norm = "rms" if neox_norm.endswith("rmsnorm") else "layer"
    if norm == "layer":
        if neox_norm not in ("layernorm", "te_layernorm"):
            reading.lack(keys, tables.NORM, "our model has LayerNorm and RMSNorm", "model.norm")
        if not keys.is_on("use_bias_in_norms", default=True):
            reading.lack(keys, "use_bias_in_norms", "our LayerNorm has a bias", "model.norm")
    reading.put("model.norm", norm, keys, tables.NORM)
    reading.take(keys, {"model.norm_eps": tables.NORM_EPS[norm]})


def _read_positions(keys: Keys, reading: Reading, positions: str) -> None:
    """Read how positions are encoded. An encoding that our model lacks is read as rotary."""
    is_known = positions in ("learned", "rotary", "none")
    if not is_known:
        reading.lack(keys, tables.POSITIONS, "our model has learned or rotary positions, or none", "model.positions")
    reading.put("model.positions", positions if is_known else "rotary", keys, tables.POSITIONS)
    if positions == "learned" and (max_positions := keys.get(count, tables.MAX_POSITIONS)):
        if "data.seq_len" in reading.later:  # the table of positions grows to fit an overriding length
            max_positions = max(max_positions, reading.final("data.seq_len") or 0)
        reading.put("model.max_positions", max_positions, keys, tables.MAX_POSITIONS)


def _read_attention(keys: Keys, reading: Reading) -> None:
    """Read the types of layer that `attention_config` names, and the sliding window.

    That key lists patterns of layers, each with how often it repeats, such as `[[["global", "flash"], 12]]`. Only the
    set of types is taken from it, and not their order.
    """
    attention_config = keys.get(anything, "attention_config", default="global")
    layer_types = set(re.findall(r"[a-z_]+", str(attention_config)))  # also has `all`, which is a count of layers
    reading.assume("backend.flash_attention", "flash" in layer_types)
    if layer_types & _LAYERS_WITHOUT_ATTENTION:
        reading.lack(keys, "attention_config", NOT_A_GPT)
        hidden = reading.final("model.hidden") or 0
        heads = reading.final("model.heads") or 1
        if hidden % heads:
            reading.assume("model.head_dim", _PLACEHOLDER_HEAD_DIM)
    elif layer_types - {"global", "flash", "all"}:
        reading.lack(keys, "attention_config", "our model has full and sliding attention")
    _read_window(keys, reading, layer_types)


def _read_window(keys: Keys, reading: Reading, layer_types: set[str]) -> None:
    """Read the sliding window, which NeoX applies only in the layers that have flash attention."""
    earlier_keys = keys.get(natural, tables.WINDOW)
    if earlier_keys is None:
        return
    if "flash" not in layer_types:
        reading.note(keys, tables.WINDOW, "as upstream, it counts only in layers with flash attention")
    elif layer_types - {"flash", "all"}:
        reason = "it holds only in the flash layers; set model.window and model.full_attention_layers"
        reading.lack(keys, tables.WINDOW, reason, "model.window")
    else:
        reading.put("model.window", earlier_keys + 1, keys, tables.WINDOW)  # NeoX does not count a query's own key


def _read_mlp(keys: Keys, reading: Reading) -> None:
    """Read the MLP's activation, width, biases and experts. Older files ask for SwiGLU with `mlp_type: llama`."""
    is_old_llama = keys.get(word, "mlp_type") == "llama"
    activation = keys.get(word, "activation", default="gelu")
    is_gated = is_old_llama or activation in _GATED_ACTIVATIONS
    supported = ("silu", "swish", "swiglu") if is_old_llama else ("gelu", "swiglu")
    if activation not in supported:
        reading.lack(keys, "activation", "our model has GELU, SwiGLU, and GeGLU only with tanh", "model.activation")
    gelu = "gelu_tanh" if keys.is_on("bias_gelu_fusion") else "gelu"  # the fused kernel approximates with tanh
    reading.assume("model.activation", "swiglu" if is_gated else gelu)
    _read_mlp_width(keys, reading, is_gated=is_gated, is_old_llama=is_old_llama)

    experts = keys.get(natural, tables.EXPERTS, "num_experts", default=1)
    has_biases = keys.is_on(tables.MLP_BIAS, default=not is_old_llama)
    reading.assume("model.mlp_bias", has_biases and experts <= 1)
    _read_experts(keys, reading, experts)


def _read_mlp_width(keys: Keys, reading: Reading, is_gated: bool, is_old_llama: bool) -> None:
    """Work out `model.ffn_hidden` as NeoX does, from `intermediate_size` or else from `expansion_factor`.

    `is_old_llama` says that the file has `mlp_type: llama`. Such an MLP has the whole stated width, while any other
    gated MLP has a third of it.
    """
    hidden = reading.final("model.hidden") or 0
    stated_width = keys.get(count, "intermediate_size")
    if stated_width:
        width = stated_width
        default_multiple = 1
    else:
        expansion = keys.get(number, "expansion_factor", default=8 / 3 if is_old_llama else 4)
        width = int(expansion * hidden)
        default_multiple = 256 if is_old_llama else 1

    is_narrowed = is_gated and not is_old_llama
    if is_narrowed:
        width //= GATED_WIDTH_FACTOR
    multiple = keys.get(count, "mlp_multiple_of", default=default_multiple)
    width = (width + multiple - 1) // multiple * multiple  # rounded up
    reading.put("model.ffn_hidden", width or None, keys, "intermediate_size", "expansion_factor")
    if is_narrowed and width < _NARROW_MLP_RATIO * hidden and "model.ffn_hidden" not in reading.later:
        reading.warn(
            f"NeoX gives a gated MLP a third of intermediate_size, here only {width:,}. "
            "If the file is from before September 2024, it meant all of it: set model.ffn_hidden."
        )


def _read_experts(keys: Keys, reading: Reading, experts: int) -> None:
    """Read the routing, and which layers have experts. To NeoX, a single expert means a dense model."""
    if experts > 1:
        reading.assume("model.experts", experts)
        reading.assume("model.top_k", keys.get(count, tables.TOP_K, default=1))
        interval = keys.get(count, "moe_expert_interval", default=1)
        layers = min(reading.final("model.layers") or 0, MAX_LAYERS)
        dense_layers = [layer for layer in range(layers) if layer % interval]
        reading.assume("model.dense_layers", dense_layers or None)
        reading.lack(keys, tables.EXPERTS, "NeoX routes tokens to its experts in another way than our model")
    else:
        reading.assume("model.experts", 0)
        reading.assume("model.top_k", 0)
    # Matching a key marks it as known, so that it is not reported.
    keys.matching("moe_.* | expert_interval | use_tutel | create_moe_param_group | enable_expert_tensor_parallelism")


def std_by_init_method(hidden: int, layers: int, std: float) -> dict[str, float]:
    """Return the standard deviation of each of NeoX's normal initialisations, for an `init_method_std` of `std`."""
    return {
        "normal": std,
        "scaled_normal": std / math.sqrt(2 * layers),
        "small_init": math.sqrt(2 / (5 * hidden)),
        "wang_init": 2 / layers / math.sqrt(hidden),
    }


def _read_initialisation(keys: Keys, reading: Reading) -> None:
    """Read the standard deviations of the weights in general, and of those that write to the residual stream."""
    std_of = std_by_init_method(
        hidden=reading.final("model.hidden") or 1,
        layers=reading.final("model.layers") or 1,
        std=keys.get(number, "init_method_std", default=0.02),
    )

    def read_method(name: str, default: str) -> str:
        method = keys.get(word, name, default=default)
        if method in std_of:
            return method
        reading.lack(keys, name, "an initialisation that our model lacks", "model.init_std")
        return default

    method = read_method("init_method", default="normal")
    residual_method = read_method("output_layer_init_method", default="scaled_normal")
    reading.assume("model.init_std", std_of[method])
    if (method, residual_method) != ("normal", "scaled_normal"):  # that pair is our model's default too
        reading.assume("model.residual_init_std", std_of[residual_method])


def _read_data(keys: Keys, reading: Reading) -> None:
    """Read the tokenizer, the datasets, the validation, and the checkpoints to start from and to keep."""
    tokenizer_type = keys.get(word, "tokenizer_type")
    # Nothing here tells the vocabulary's size. `read_vocabulary` recognises well-known tokenizers by the words in their
    # type, so the type is given the name of the likeliest one.
    if tokenizer_type == "hftokenizer" and not keys.find("vocab_file", "padded_vocab_size"):
        keys.values["tokenizer_type"] = "HFTokenizer, usually GPT-NeoX-20B's"
    corpus.read_vocabulary(keys, reading, "GPT2BPETokenizer")
    _read_paths(keys, reading)
    for name, usual in (("train_impl", "normal"), ("dataset_impl", "gpt2"), ("pack_impl", "packed")):
        if keys.get(word, name, default=usual) != usual:
            reading.lack(keys, name, "our trainer pretrains on packed text")
    corpus.read_validation(keys, reading)
    corpus.read_starting_point(keys, reading)
    keep_steps = keys.get(several(natural), tables.KEEP_STEPS, default=[])
    reading.assume("run.keep_steps", [step for step in keep_steps if step > 0])


def _read_paths(keys: Keys, reading: Reading) -> None:
    """Read the training datasets and their weights. Without weights, NeoX draws from each dataset equally."""
    paths_key = keys.find("train_data_paths", "data_path")
    if not paths_key:
        return
    weights = keys.get(several(number), "train_data_weights")
    paths = keys.get(several(text), paths_key)
    if keys.is_on("weight_by_num_documents"):
        weights = None  # our trainer then weights them by size
    elif not weights:
        weights = [1.0] * len(paths)
    corpus.put_paths(keys, paths_key, paths, weights, reading)
    if paths_key == "train_data_paths" and "data.paths" not in reading.later:  # NeoX splits only `data_path`
        reading.values["data.split"] = [1.0]


def _read_training(keys: Keys, reading: Reading) -> None:
    """Read the precision, the batch and the optimizer. DeepSpeed's keys win over NeoX's `clip_grad` and `lr`."""
    if precision := keys.get(one_of("fp16", "bfloat16", "bf16", "fp32"), "precision"):
        reading.state("train.precision", precision.replace("bfloat16", "bf16"), keys.where("precision"))
    deepspeed.read_engine(keys, reading)
    reading.take(keys, {"train.clip_grad": PlainKey(number, "clip_grad")}, "yields")
    deepspeed.read_optimizer(keys, reading)
    reading.take(keys, {"optimizer.lr": PlainKey(number, "lr")}, "yields")
    reading.take(keys, deepspeed_tables.OPTIMIZER)  # the defaults hold even without an `optimizer` section


def _read_schedule(keys: Keys, reading: Reading) -> None:
    """Read the learning rate's schedule. NeoX states the warm-up as a fraction of the schedule's length."""
    schedule = keys.get(word, tables.SCHEDULE, default="linear")
    if schedule not in ("constant", "linear", "cosine"):
        reading.lack(keys, tables.SCHEDULE, "a schedule that our trainer lacks", "optimizer.schedule")
        schedule = "cosine"
    reading.put("optimizer.schedule", schedule, keys, tables.SCHEDULE)
    reading.take(keys, {"optimizer.decay_steps": tables.DECAY_STEPS})
    warmup_fraction = keys.get(number, tables.WARMUP_FRACTION, default=0.01)
    if not 0 <= warmup_fraction <= 1:
        raise keys.blame(tables.WARMUP_FRACTION, "should be a fraction of the run, and not a number of steps.")
    schedule_steps = reading.final("optimizer.decay_steps") or reading.final("train.steps") or 0
    reading.put("optimizer.warmup_steps", round(warmup_fraction * schedule_steps), keys, tables.WARMUP_FRACTION)


def _read_layout(keys: Keys, reading: Reading) -> None:
    """Read the model's parallelism and its recomputation. The micro batch and the ZeRO stage are DeepSpeed's keys."""
    reading.take(keys, {"layout.tp": tables.TP})
    reading.put("layout.pp", keys.get(natural, tables.PP) or 1, keys, tables.PP)
    reading.assume("layout.sequence_parallel", keys.is_on(tables.SEQUENCE_PARALLEL) and reading.final("layout.tp") != 1)
    reading.assume("layout.recompute", "full" if keys.is_on(tables.RECOMPUTE) else "none")
    reading.recompute_in("uniform", keys.get(count, tables.RECOMPUTE_LAYERS, default=1))
    reading.assume("layout.cp", 1)
    reading.assume("layout.ep", 1)
    reading.schedule_as("1f1b", 1)


def _read_cluster(keys: Keys, reading: Reading) -> None:
    """Read the numbers of nodes and devices. `global_num_gpus` decides the total, whatever the hostfile says."""
    nodes = _positive_count(keys, tables.NODES)
    devices_per_node = _positive_count(keys, tables.DEVICES_PER_NODE)
    hostfile = keys.get(text, "hostfile")
    if devices := keys.get(count, "global_num_gpus"):
        devices_per_node = devices_per_node or _likely_devices_per_node(devices, nodes)
        nodes = max(1, devices // max(1, devices_per_node))
        hostfile = None
    if name := keys.find("global_num_gpus", tables.DEVICES_PER_NODE, tables.NODES, "hostfile"):
        read_sizes(reading, keys.where(name), hostfile, nodes, devices_per_node)


def _positive_count(keys: Keys, name: str) -> int | None:
    """Return a count of nodes or devices, or None where the key is left open, which files also do with -1."""
    value = int(keys.get(number, name, default=0))
    return value if value > 0 else None


def _likely_devices_per_node(devices: int, nodes: int | None) -> int:
    """Work out a node's devices from the total, or guess them where the number of nodes is not known."""
    if nodes:
        return devices // nodes
    if devices > _USUAL_DEVICES_PER_NODE:
        return math.gcd(devices, _USUAL_DEVICES_PER_NODE)
    return devices
