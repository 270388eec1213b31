"""A model's settings with every default worked out, and what follows from them: layers, parameters and FLOPs."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import MISSING, dataclass, fields, replace
from functools import cache, cached_property
from typing import Any, TypeVar

from shardsmith.architecture.attention import AttentionSpec, LatentAttentionSpec
from shardsmith.architecture.parts import GATED, ExpertsSpec, MlpSpec
from shardsmith.architecture.specs import LayerSpec, NormSpec, RotarySpec, Tensors, TensorSpec, within
from shardsmith.config.families import FAMILIES
from shardsmith.config.model import LAYER_LISTS, ModelSettings, RotaryScaling, layers_in
from shardsmith.config.settings import Config

Spec = TypeVar("Spec")

# Settings that mean nothing unless another is set. They then keep their defaults, so that equal models compare equal.
_ONLY_WITH = {
    "experts": """dense_layers router router_bias balance_bias expert_groups top_groups routed_scale
        shared_ffn_hidden""",
    "dense_layers": "dense_ffn_hidden",
    "balance_bias": "balance_bias_rate",
    "shared_ffn_hidden": "shared_gate",
    "prediction_layers": "prediction_loss",
    "window": "full_attention_layers window_rotary_base",
    "kv_lora_rank": "q_lora_rank rotary_head_dim value_head_dim rotary_interleaved",
    "qk_norm": "qk_norm_over",
}


@dataclass(frozen=True)
class Shape:
    """The fields mean what they do in `ModelSettings`."""

    layers: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    ffn_hidden: int
    vocab: int
    seq_len: int
    max_positions: int
    tied_embeddings: bool = False
    dropout: float = 0.0
    attention_dropout: float = 0.0
    experts: int = 0
    dense_layers: tuple[int, ...] = ()
    dense_ffn_hidden: int | None = None  # where there are such layers
    top_k: int = 0
    normalize_top_k: bool = True
    balance_loss: float = 0.0
    balance_bias: bool = False
    balance_bias_rate: float = 0.001
    router: str = "softmax"
    router_bias: bool = False
    expert_groups: int = 1
    top_groups: int = 1
    routed_scale: float = 1.0
    shared_ffn_hidden: int = 0
    shared_gate: bool = False
    prediction_layers: int = 0
    prediction_loss: float = 0.3
    norm: str = "rms"
    norm_placement: str = "before"
    zero_centered_norm: bool = False
    scale_embeddings: bool = False
    norm_eps: float = 1e-5
    activation: str = "swiglu"
    positions: str = "rotary"
    rotary_base: float = 10000.0
    rotary_fraction: float = 1.0
    rotary_scaling: RotaryScaling | None = None
    unrotated_layers: tuple[int, ...] = ()
    window: int | None = None
    full_attention_layers: tuple[int, ...] = ()
    window_rotary_base: float | None = None
    attention_sinks: bool = False
    attention_scale: float | None = None
    kv_lora_rank: int | None = None
    q_lora_rank: int | None = None
    rotary_head_dim: int = 64
    value_head_dim: int | None = None
    rotary_interleaved: bool = True
    parallel_residual: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    qk_norm_over: str = "head"
    init_std: float = 0.02
    residual_init_std: float | None = None
    vary_layer: Callable[["Shape", int, LayerSpec], LayerSpec] | None = None  # the family's

    @classmethod
    def of(cls, config: Config) -> "Shape":
        model, seq_len = config.model, config.data.seq_len
        if model.vocab is None:
            raise config.blame("model.vocab", "is needed here. Set it, or name a data.tokenizer.")
        if model.positions == "learned" and (model.max_positions or seq_len) < seq_len:
            raise config.blame("model.max_positions", f"is below data.seq_len = {seq_len}. Raise it.")
        return cls.of_model(model, seq_len)

    @classmethod
    def of_model(cls, model: ModelSettings, seq_len: int) -> "Shape":
        gated_width = -(-8 * model.hidden // (3 * 64)) * 64
        derived = {
            "kv_heads": model.kv_heads or model.heads,
            "head_dim": model.head_dim or model.hidden // model.heads,
            "ffn_hidden": model.ffn_hidden or (gated_width if model.activation in GATED else 4 * model.hidden),
            "max_positions": model.max_positions or seq_len,
            "attention_dropout": model.dropout if model.attention_dropout is None else model.attention_dropout,
            "seq_len": seq_len,
            "vary_layer": FAMILIES[model.family].vary_layer,
        }
        values: dict[str, Any] = dict(model) | derived
        for key in LAYER_LISTS:
            values[key] = layers_in(values[key], model.layers)
        if len(values["full_attention_layers"]) == model.layers:
            values["window"] = None
        values["dense_ffn_hidden"] = model.dense_ffn_hidden or values["ffn_hidden"]
        values["value_head_dim"] = model.value_head_dim or values["head_dim"] - model.rotary_head_dim
        if model.shared_ffn_hidden is None:
            values["shared_ffn_hidden"] = model.shared_experts * values["ffn_hidden"]
        for needed, keys in _ONLY_WITH.items():
            values |= {} if values[needed] else {key: getattr(cls, key) for key in keys.split()}
        return cls(**{field.name: values[field.name] for field in fields(cls)})

    def plain(self) -> dict[str, Any]:
        """The settings, as JSON holds them."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "vary_layer"}
        values = {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}
        scaling = self.rotary_scaling  # a checkpoint of version 1 has it whole, but for `truncate`
        usual = {"truncate"} if scaling and scaling.truncate else None
        return values | {"rotary_scaling": scaling and scaling.model_dump(exclude=usual)}

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """As in `plain`. A key that came after a checkpoint or a journal was written had this value then."""
        values = {field.name: field.default for field in fields(cls) if field.default is not MISSING}
        return {key: list(value) if isinstance(value, tuple) else value for key, value in values.items()}

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    @property
    def residual_std(self) -> float:
        """Of layers that write to the residual stream, so that its variance does not grow with depth (as in GPT-2)."""
        return self.residual_init_std or self.init_std / (2 * self.layers) ** 0.5

    @property
    def rotary_dim(self) -> int:
        if self.kv_lora_rank:
            return self.rotary_head_dim
        return int(self.head_dim * self.rotary_fraction) if self.positions == "rotary" else 0

    @property
    def norms(self) -> NormSpec:
        return NormSpec(self.norm, self.norm_eps, float(self.zero_centered_norm))

    def spec(self, kind: type[Spec], **own: Any) -> Spec:
        """Fills the dataclass's other fields with this shape's values of the same names."""
        names = [field.name for field in fields(kind) if field.name not in own]  # type: ignore[arg-type]
        return kind(**{name: getattr(self, name) for name in names}, **own)

    def _layer_spec(self, is_dense: bool, is_unrotated: bool, is_full: bool) -> LayerSpec:
        width = self.rotary_dim if self.kv_lora_rank else self.head_dim
        rotary = RotarySpec(self.rotary_base, self.rotary_dim, width, self.rotary_scaling, self.seq_len)
        if self.window_rotary_base and not is_full:
            rotary = rotary._replace(base=self.window_rotary_base, scaling=None)
        attention = self.spec(
            LatentAttentionSpec if self.kv_lora_rank else AttentionSpec,
            rotary=None if is_unrotated or not self.rotary_dim else rotary,
            window=None if is_full or (self.window or self.seq_len) >= self.seq_len else self.window,
        )
        mlp = self.spec(MlpSpec, ffn_hidden=self.dense_ffn_hidden or self.ffn_hidden)
        if self.experts and not is_dense:
            mlp = self.spec(ExpertsSpec, layers=self.expert_layers)
        return self.spec(LayerSpec, attention=attention, mlp=mlp, looks_ahead=False)

    @cached_property
    def layer_specs(self) -> list[LayerSpec]:
        chosen = [set(some) for some in (self.dense_layers, self.unrotated_layers, self.full_attention_layers)]
        spec_of = cache(self._layer_spec)
        layers = [spec_of(*(index in some for some in chosen)) for index in range(self.layers)]
        return [self.vary_layer(self, *numbered) for numbered in enumerate(layers)] if self.vary_layer else layers

    @cached_property
    def all_specs(self) -> list[LayerSpec]:
        """With those of multi-token prediction, which go on the last stage."""
        return self.layer_specs + [replace(self.layer_specs[-1], looks_ahead=True)] * self.prediction_layers

    @property
    def expert_layers(self) -> int:
        ahead = self.prediction_layers * (self.layers - 1 not in self.dense_layers)
        return self.layers - len(self.dense_layers) + ahead if self.experts else 0

    @cached_property
    def layer_kinds(self) -> Counter[LayerSpec]:
        return Counter(self.all_specs)

    @cached_property
    def attentions(self) -> list[AttentionSpec]:
        return [layer.attention for layer in self.layer_kinds if isinstance(layer.attention, AttentionSpec)]

    @cached_property
    def _common_heads(self) -> int:
        return math.gcd(*(attention.heads for attention in self.attentions))

    def exchanges_heads(self, tp: int, cp: int) -> bool:
        """Whether context parallelism can be Ulysses. Otherwise it gathers keys and values."""
        return self._common_heads // tp % cp == 0

    @cached_property
    def max_tp(self) -> int:
        """With more ranks, one would hold nothing of the vocabulary or of some MLP."""
        tensors = (tensor for layer in self.layer_kinds for tensor in layer.mlp.tensors.values())
        return min([self.vocab, *(one.shape[one.split] for one in tensors if one.split is not None)])

    @property
    def end_tensors(self) -> Tensors:
        """Those before and after the layers."""
        table = TensorSpec((self.vocab, self.hidden), self.init_std, split=0)
        tensors = {"embedding.weight": table} | self.norms.tensors("final_norm", self.hidden)
        if self.positions == "learned":
            tensors["position_embedding.weight"] = TensorSpec((self.max_positions, self.hidden), self.init_std)
        return tensors if self.tied_embeddings else tensors | {"output.weight": table}

    @property
    def tensors(self) -> Tensors:
        """By the names that checkpoints give them."""
        tensors = self.end_tensors
        for index, layer in enumerate(self.all_specs):
            tensors |= within(f"layers.{index}", layer.tensors)
        return tensors

    @property
    def num_parameters(self) -> int:
        """As models are published: without the layers of multi-token prediction, which only training needs."""
        groups = [(self.end_tensors, 1), *((layer.tensors, n) for layer, n in Counter(self.layer_specs).items())]
        return sum(n * math.prod(one.shape) for tensors, n in groups for one in tensors.values() if not one.is_state)

    @property
    def logit_flops(self) -> int:
        """Forward, per token."""
        return 2 * self.hidden * self.vocab * (1 + self.prediction_layers)

    def step_flops(self, batch: int) -> int:
        """Of forward and backward over `batch` sequences, without recomputation: MFU's model FLOPs."""
        return 3 * batch * self.seq_len * (sum(layer.flops for layer in self.all_specs) + self.logit_flops)


def idle_settings(model: ModelSettings, shape: Shape) -> dict[str, str]:
    """The keys that are set over the family's and change nothing, each with the key that it needs."""
    needs = {key: needed for needed, keys in _ONLY_WITH.items() for key in keys.split()}
    needs |= {"shared_experts": "shared_ffn_hidden" if shape.experts else "experts"}
    preset = FAMILIES[model.family].preset
    return {
        key: needed
        for key, needed in needs.items()
        if not (getattr(shape, needed) or getattr(model, needed))
        and getattr(model, key)
        not in (ModelSettings.model_fields[key].default, getattr(Shape, key, 0), preset.get(key))
    }
