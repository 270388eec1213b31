"""Megatron's flags for experts and their router, both ways."""

from collections.abc import Mapping
from typing import Any

from shardsmith.architecture.shape import Shape
from shardsmith.config.layout import Layout
from shardsmith.trainers.common.keys import Keys, count, natural, number, several, switch, word
from shardsmith.trainers.common.reading import Groups, Plain, Reading, untold
from shardsmith.trainers.megatron.editions import Edition
from shardsmith.trainers.megatron.patterns import as_pattern, num_layers, read_pattern

_BALANCING, _SCORES = "moe_router_load_balancing_type", "moe_router_score_function"
EXPERT_TP, _DEEPSPEEDS_TP = "expert_tensor_parallel_size", "enable_expert_tensor_parallelism"
_SHARED = {
    "model.shared_ffn_hidden": Plain(natural, "moe_shared_expert_intermediate_size"),
    "model.shared_gate": Plain(switch, "moe_shared_expert_gate"),
}
_BIAS = {
    "model.balance_bias": Plain(switch, "moe_router_enable_expert_bias"),
    "model.balance_bias_rate": Plain(number, "moe_router_bias_update_rate"),
}


def _ranks_groups_alike(top_k: int, top_groups: int, is_of_scores: bool) -> bool:
    """Megatron adds up a group's top_k / top_groups best, and with a softmax after the choice, those are logits."""
    return is_of_scores and top_k // top_groups == 2


def read_experts(keys: Keys, reading: Reading, edition: Edition, has_biases: bool) -> bool:
    counts = keys.get(several(natural), "num_experts", default=[0])
    experts = max(counts) if max(counts) > 1 else 0
    reading.put("model.experts", experts, keys, "num_experts")
    if not experts or reading.later.get("model.experts") == 0:
        keys.matching("moe_.* | topk | expert_interval | disable_moe_token_dropping | mlp_type")
        reading.assume("model.top_k", 0)
        return False
    is_deepspeed = edition.is_deepspeeds or bool(keys.find("topk", "expert_interval"))
    reading.take(keys, _SHARED | _BIAS)
    reading.assume("model.router_bias", has_biases and not is_deepspeed)
    _read_router(keys, reading, is_deepspeed)
    _read_balancing(keys, reading, is_deepspeed, _read_layers(keys, reading, is_deepspeed))
    if len(set(counts)) > 1:
        reading.lack(keys, "num_experts", "our layers with experts all have the same number")
    keys.matching("moe_train_capacity_factor" + " | mlp_type" * (keys.values.get("mlp_type") == "standard"))
    if not keys.is_on("disable_moe_token_dropping") and is_deepspeed:
        reading.lack(keys, "moe_train_capacity_factor", "our router drops no token")
    return True


def _read_router(keys: Keys, reading: Reading, is_deepspeed: bool) -> None:
    top_k = keys.get(count, "moe_router_topk", "topk", default=1 if is_deepspeed else 2)
    reading.put("model.top_k", top_k, keys, "moe_router_topk", "topk")
    if (scores := keys.get(word, _SCORES, default="softmax")) not in ("softmax", "sigmoid"):
        reading.lack(keys, _SCORES, "our router has softmax and sigmoid", "model.router")
    reading.put("model.router", "softmax" if scores == "softmax" else "sigmoid", keys, _SCORES)
    is_raw = keys.is_on("moe_router_pre_softmax") or (is_deepspeed and top_k == 1)
    reading.assume("model.normalize_top_k", not is_raw if scores == "softmax" else top_k > 1)
    reading.put("model.routed_scale", keys.get(number, name := "moe_router_topk_scaling_factor") or None, keys, name)
    groups, chosen = keys.get(natural, "moe_router_num_groups"), keys.get(natural, name := "moe_router_group_topk")
    if groups and chosen and chosen < groups:
        reading.put("model.expert_groups", groups, keys, "moe_router_num_groups")
        reading.put("model.top_groups", chosen, keys, name)
        if not _ranks_groups_alike(top_k, chosen, is_raw or scores != "softmax"):
            reading.lack(keys, name, "our router ranks a group by its two best scores")


def _read_layers(keys: Keys, reading: Reading, is_deepspeed: bool) -> int:
    """Returns how many have experts, those of multi-token prediction included."""
    layers = num_layers(reading)
    is_routed = [not is_deepspeed or index % 2 == 1 for index in range(layers)]
    if name := keys.find("moe_layer_freq", "expert_interval"):  # DeepSpeed counts from 1
        is_routed = read_pattern(keys, name, layers, lambda index, every: (index + is_deepspeed) % every == 0)
    dense = [index for index, one in enumerate(is_routed) if not one]
    reading.put("model.dense_layers", dense or None, keys, "moe_layer_freq", "expert_interval")
    return layers - len(dense) + (reading.final("model.prediction_layers") or 0) * (layers - 1 not in dense)


def _read_balancing(keys: Keys, reading: Reading, is_deepspeed: bool, expert_layers: int) -> None:
    kinds = keys.get(several(word), _BALANCING, default=["aux_loss"])
    weights = keys.get(several(number), "moe_aux_loss_coeff", "moe_loss_coeff", default=[0.1 * is_deepspeed])
    weight = sum(one for kind, one in zip(kinds, weights, strict=False) if kind != "none")
    reading.assume("model.balance_loss", weight * expert_layers)  # upstream adds the layers' terms; ours is their mean
    if set(kinds) - {"aux_loss", "seq_aux_loss", "none"}:
        reading.lack(keys, _BALANCING, "our router balances with an auxiliary loss per sequence, or with a bias")
    elif weight and "aux_loss" in kinds:
        reading.note(keys, _BALANCING, "our balancing loss is per sequence, and aux_loss is per micro batch")


def read_expert_tp(keys: Keys, reading: Reading, edition: Edition) -> None:
    tp, is_split = reading.final("layout.tp") or 1, keys.is_on(_DEEPSPEEDS_TP)
    parts = keys.get(count, EXPERT_TP, default=1 if edition.is_deepspeeds and not is_split else tp)
    if not reading.final("model.experts") or parts == tp:
        return
    if tp % parts:
        reading.note(keys, EXPERT_TP, "ours divides tp, so it is planned as tp, and only the job's own mesh keeps it")
    elif reading.is_for("megatron") or reading.values.get("layout.sequence_parallel"):
        reading.put("layout.expert_tp", parts, keys, EXPERT_TP)


def keeps_odd_expert_tp(layout: Layout, given: Mapping[str, Any]) -> bool:
    """Whether the user's size is one that no layout can say, and this is the mesh that it came with."""
    own = [str(given.get(f"{kind}_model_parallel_size", 1)) for kind in ("tensor", "pipeline", "expert")]
    parts = int(size) if (size := str(given.get(EXPERT_TP))).isdecimal() else 1
    is_own = own == [str(layout.tp), str(layout.pp), str(layout.ep)] and not layout.expert_tp
    return is_own and layout.tp % (parts or 1) > 0


def expert_tp_flags(layout: Layout, shape: Shape, given: Mapping[str, Any], edition: Edition) -> dict[str, Any]:
    if edition.is_deepspeeds:
        return {_DEEPSPEEDS_TP: layout.expert_parts > 1} if shape.experts and layout.tp > 1 else {}
    if keeps_odd_expert_tp(layout, given) or (not shape.experts and given.get(EXPERT_TP) == "1"):
        return {}
    return {EXPERT_TP: layout.expert_parts if EXPERT_TP in given or layout.expert_parts < layout.tp else None}


def _width_flags(shape: Shape, on_deepspeed: bool) -> dict[str, Any]:
    flags: dict[str, Any] = dict.fromkeys(["moe_ffn_hidden_size", "moe_layer_freq", "expert_interval"])
    flags |= {"ffn_hidden_size": shape.ffn_hidden, "num_experts": shape.experts or None}
    if not shape.experts:
        return flags
    if on_deepspeed:
        first = next(index for index in range(shape.layers) if index not in shape.dense_layers)
        return flags | {"topk": shape.top_k, "expert_interval": first + 1}
    if shape.dense_layers:
        flags |= {"ffn_hidden_size": shape.dense_ffn_hidden, "moe_ffn_hidden_size": shape.ffn_hidden}
        flags["moe_layer_freq"] = as_pattern(shape.dense_layers, shape.layers, 0)
    return flags | {"moe_router_topk": shape.top_k}


def _balancing_kind(shape: Shape, given: dict[str, Any], edition: Edition) -> dict[str, Any]:
    """Our balancing loss is per sequence. A job that already has such a loss keeps its own kind."""
    kind = given.get(_BALANCING)
    if isinstance(kind, str) and kind != "none":
        return {_BALANCING: kind}
    has_default_kind = kind is None and "num_experts" in given and "moe_aux_loss_coeff" in given
    if not shape.experts or (has_default_kind and shape.router != "sigmoid"):
        return {_BALANCING: None}
    if edition.has_sequence_balancing:
        return {_BALANCING: "seq_aux_loss"}
    if not shape.balance_loss:
        return {_BALANCING: None}
    problem = "cannot be told to this Megatron, which has no balancing loss per sequence. Set it to 0, or upgrade that."
    return untold("model.balance_loss", shape.balance_loss, problem)


def expert_groups(shape: Shape, given: dict[str, Any], edition: Edition) -> Groups:
    """What Megatron would refuse or take in another sense is left out, and so is named when the flags are read back."""
    on_deepspeed = edition.is_deepspeeds
    width, weight = _width_flags(shape, on_deepspeed), shape.experts and shape.balance_loss / shape.expert_layers
    weight_flag = {"moe_loss_coeff" if on_deepspeed else "moe_aux_loss_coeff": weight if shape.experts else None}
    if on_deepspeed:
        return {"width": width, "router": weight_flag | {"disable_moe_token_dropping": bool(shape.experts)}}
    is_sigmoid = shape.router == "sigmoid"
    # With one expert to a token, it takes the softmax first: rescaled, that weight would always be 1.
    is_raw = bool(shape.experts) and not is_sigmoid and (not shape.normalize_top_k or shape.top_k == 1)
    is_grouped = shape.top_groups < shape.expert_groups
    is_grouped &= _ranks_groups_alike(shape.top_k, shape.top_groups, is_raw or is_sigmoid)

    def flags_of(table: dict[str, Plain], is_on: object) -> dict[str, Any]:
        return {one.name: getattr(shape, key.removeprefix("model.")) if is_on else None for key, one in table.items()}

    return {
        "width": width,
        "balancing": weight_flag | _balancing_kind(shape, given, edition),
        "scores": {_SCORES: "sigmoid" if is_sigmoid else None, "moe_router_pre_softmax": is_raw},
        "routed scale": {"moe_router_topk_scaling_factor": None if shape.routed_scale == 1 else shape.routed_scale},
        "groups": {
            "moe_router_num_groups": shape.expert_groups if is_grouped else None,
            "moe_router_group_topk": shape.top_groups if is_grouped else None,
        },
        "balance bias": flags_of(_BIAS, shape.balance_bias and is_sigmoid),
        "shared experts": flags_of(_SHARED, shape.shared_ffn_hidden and not shape.attention_out_bias),
    }
