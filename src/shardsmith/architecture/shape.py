"""A model's settings with every default worked out, and what follows from them: layers, parameters and FLOPs."""

import json
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import fields, replace
from functools import cache, cached_property
from itertools import cycle, islice
from typing import Any, Self, TypeVar, cast

from shardsmith.architecture.attention import AttentionSpec, LatentAttentionSpec
from shardsmith.architecture.layer import Branch, LayerSpec
from shardsmith.architecture.parts import GATED, ExpertsSpec, MlpSpec
from shardsmith.architecture.recurrent import GatedDeltaNetSpec, Mamba2Spec
from shardsmith.architecture.specs import NormSpec, Part, RotarySpec, Tensors, TensorSpec, within
from shardsmith.config.effects import REQUIRED, WEIGHTS, prerequisites, setting
from shardsmith.config.families import FAMILIES
from shardsmith.config.layer_types import ATTENTION, GATED_DELTA_NET, MAMBA2, MLP, NONE, LayerType, names_in
from shardsmith.config.model import LAYER_LISTS, ModelSettings, layers_in
from shardsmith.config.settings import Config
from shardsmith.errors import InputError
from shardsmith.registry import PARTS

Spec = TypeVar("Spec")

# These settings only lead to others, or to the initial weights, so a shape leaves them out.
_NOT_OF_THE_SHAPE = ("family", "from_hf", "load_weights", "shared_experts")
_GATED_WIDTH_MULTIPLE = 64
_PREREQUISITES = prerequisites(ModelSettings)
_ROTARY_KEYS = ("rotary_base", "rotary_fraction", "rotary_scaling", "unrotated_layers", "window_rotary_base")
_ATTENTION_KEYS = (
    *_ROTARY_KEYS,
    "window",
    "attention_sinks",
    "attention_gate",
    "attention_scale",
    "kv_lora_rank",
    "qkv_bias",
    "attention_out_bias",
    "qk_norm",
)


class Shape(ModelSettings):
    """The settings of a model at one sequence length, in a single form: equal models have equal shapes.

    Only the fields whose defaults depend on others are declared again here, since they are now always set.
    """

    seq_len: int = setting(REQUIRED, WEIGHTS)
    kv_heads: int = setting(REQUIRED, WEIGHTS)
    head_dim: int = setting(REQUIRED, WEIGHTS)
    ffn_hidden: int = setting(REQUIRED, WEIGHTS)
    vocab: int = setting(REQUIRED, WEIGHTS)
    max_positions: int = setting(REQUIRED, WEIGHTS)
    attention_dropout: float = setting(0.0, WEIGHTS)
    shared_ffn_hidden: int = setting(0, WEIGHTS)

    @classmethod
    def of(cls, config: Config) -> Self:
        """Work out the shape of a config's model, and refuse settings that one of its parts cannot honour."""
        model = config.model
        seq_len = config.data.seq_len
        if model.vocab is None:
            raise config.blame("model.vocab", "is needed here. Set it, or name a data.tokenizer.")
        if model.positions == "learned" and (model.max_positions or seq_len) < seq_len:
            raise config.blame("model.max_positions", f"is below data.seq_len = {seq_len}. Raise it.")
        shape = cls.of_model(model, seq_len)
        if shape.layer_types:
            shape._check_parts(config)
        return shape

    @classmethod
    def of_model(cls, model: ModelSettings, seq_len: int) -> Self:
        """Work out the shape of a `model` section at a sequence length, without the checks that `of` adds.

        A key that means nothing without another, such as `router` without `experts`, is reset to its default if that
        other is off. So two ways to write one model give equal shapes.
        """
        values = {key: value for key, value in model if key not in _NOT_OF_THE_SHAPE}
        values |= _derived_values(model, seq_len)
        for key, needed in _PREREQUISITES.items():
            if not _is_on(needed, values):
                values[key] = cls.model_fields[key].default
        return cls.unchecked(**values)

    @classmethod
    def unchecked(cls, **values: Any) -> Self:
        """Make a shape of values that are already worked out. It validates nothing, and so is quick."""
        return cast(Self, cls.model_construct(**values))

    def changed(self, **values: Any) -> Self:
        """Return a copy with these values. Nothing is validated, and no value that follows from them is updated."""
        return self.unchecked(**self.settings() | values)

    def settings(self) -> dict[str, Any]:
        """Return its values by their keys in the `model` section, and its `seq_len`."""
        return {key: getattr(self, key) for key in type(self).model_fields if key not in _NOT_OF_THE_SHAPE}

    def plain(self) -> dict[str, Any]:
        """Return its settings as JSON holds them."""
        values = {key: _as_json(value) for key, value in self.settings().items()}
        if scaling := self.rotary_scaling:  # stored identities have `truncate` only where it is not the default
            values["rotary_scaling"] = scaling.model_dump(exclude={"truncate"} if scaling.truncate else None)
        return values

    @classmethod
    def defaults(cls) -> dict[str, Any]:
        """Return the defaults as in `plain`. A key that a stored checkpoint or journal lacks had this value then."""
        optional = {key: field for key, field in cls.model_fields.items() if not field.is_required()}
        return {key: _as_json(field.default) for key, field in optional.items() if key not in _NOT_OF_THE_SHAPE}

    @cached_property
    def _identity(self) -> tuple[Any, ...]:
        # `parts` is a dict, which cannot be hashed, so its JSON stands for it.
        values = self.settings() | {"parts": json.dumps(self.parts, sort_keys=True)}
        return tuple(values.values())

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Shape) and self._identity == other._identity

    def _check_parts(self, config: Config) -> None:
        if self.experts and not self.expert_layers:
            raise config.blame("model.experts", "has no effect, since model.layer_types leaves no layer with experts.")
        for layer in self.layer_kinds:
            for _, part, is_mixer in layer.branches:
                if is_mixer and config.data.mask_documents and not part.separates_documents:
                    problem = f"cannot be honoured by {part.title}, which does not take the documents' starts."
                    raise config.blame("data.mask_documents", f"{problem} Add `document_starts` to its forward.")
                if is_mixer and config.data.has_conversations and not part.separates_documents:
                    problem = f"Conversations must be kept apart, and {part.title} does not take the documents' starts."
                    raise InputError(f"{problem} Add `document_starts` to its forward.")
                if config.train.fp8 and not part.takes_fp8:
                    raise config.blame("train.fp8", f"cannot be honoured by {part.title}, which does not declare it.")

    @property
    def gated(self) -> bool:
        return self.activation in GATED

    @property
    def residual_std(self) -> float:
        """The initial std of weights that write to the residual stream. It keeps the stream's variance as in GPT-2."""
        return self.residual_init_std or self.init_std / (2 * self.layers) ** 0.5

    @property
    def rotary_dim(self) -> int:
        """The channels of a head that rotary positions turn."""
        if self.kv_lora_rank:
            return self.rotary_head_dim
        return int(self.head_dim * self.rotary_fraction) if self.positions == "rotary" else 0

    @property
    def norms(self) -> NormSpec:
        return NormSpec(kind=self.norm, eps=self.norm_eps, offset=float(self.zero_centered_norm))

    def spec(self, spec_class: type[Spec], **given: Any) -> Spec:
        """Build a dataclass. Its fields that are not `given` get this shape's values of the same names.

        For example, `shape.spec(MlpSpec, ffn_hidden=1024)` takes `hidden`, `activation` and the rest from the shape.
        """
        names = [field.name for field in fields(spec_class) if field.name not in given]  # type: ignore[arg-type]
        return spec_class(**{name: getattr(self, name) for name in names}, **given)

    def attention_spec(self, is_unrotated: bool = False, is_full: bool = False) -> AttentionSpec:
        """Describe the attention of a layer, which may be one of `unrotated_layers` or of `full_attention_layers`."""
        rotary = RotarySpec(
            base=self.rotary_base,
            dim=self.rotary_dim,
            width=self.rotary_dim if self.kv_lora_rank else self.head_dim,
            scaling=self.rotary_scaling,
            seq_len=self.seq_len,
        )
        if self.window_rotary_base and not is_full:
            rotary = rotary._replace(base=self.window_rotary_base, scaling=None)
        sees_everything = is_full or (self.window or self.seq_len) >= self.seq_len
        return self.spec(
            LatentAttentionSpec if self.kv_lora_rank else AttentionSpec,
            rotary=None if is_unrotated or not self.rotary_dim else rotary,
            window=None if sees_everything else self.window,
        )

    def _mlp_spec(self, is_dense: bool) -> Part:
        if self.experts and not is_dense:
            return self.spec(ExpertsSpec, expert=self.spec(MlpSpec), layers=self.expert_layers)
        return self.spec(MlpSpec, ffn_hidden=self.dense_ffn_hidden or self.ffn_hidden)

    def _mixer_spec(self, name: str) -> Part:
        """Describe a mixer other than attention."""
        if name == GATED_DELTA_NET:
            return self.spec(
                GatedDeltaNetSpec,
                heads=self.delta_heads,
                key_heads=self.delta_key_heads,
                key_dim=self.delta_key_dim,
                value_dim=self.delta_value_dim,
                conv_kernel=self.delta_conv_kernel,
                has_conv_bias=False,
                has_bias=False,
            )
        if name == MAMBA2:
            return self.spec(
                Mamba2Spec,
                heads=self.mamba_heads,
                key_heads=self.mamba_groups,
                key_dim=self.mamba_state_dim,
                value_dim=self.mamba_head_dim,
                conv_kernel=self.mamba_conv_kernel,
                has_conv_bias=self.mamba_conv_bias,
                has_bias=self.mamba_bias,
            )
        return self._plugin_spec(name)

    def _plugin_spec(self, name: str) -> Part:
        kind = PARTS[name]
        part: Part = kind.describe(self, kind.settings.model_validate(self.parts.get(name, {})))
        return part

    def _layer_spec(self, layer_type: LayerType, is_dense: bool, is_unrotated: bool, is_full: bool) -> LayerSpec:
        branches = []
        if layer_type.mixer == ATTENTION:
            branches.append(Branch("attention", self.attention_spec(is_unrotated, is_full), is_mixer=True))
        elif layer_type.mixer != NONE:
            branches.append(Branch("mixer", self._mixer_spec(layer_type.mixer), is_mixer=True))
        if layer_type.mlp == MLP:
            branches.append(Branch("mlp", self._mlp_spec(is_dense), is_mixer=False))
        elif layer_type.mlp != NONE:
            branches.append(Branch("mlp", self._plugin_spec(layer_type.mlp), is_mixer=False))
        return self.spec(LayerSpec, branches=tuple(branches), is_mtp=False)

    @cached_property
    def _types(self) -> list[LayerType]:
        return list(map(LayerType.parse, self.layer_types)) or [LayerType()] * self.layers

    @cached_property
    def layer_specs(self) -> list[LayerSpec]:
        """The model's layers in order. Those that are alike are one object."""
        dense = set(self.dense_layers)
        unrotated = set(self.unrotated_layers)
        full = set(self.full_attention_layers)
        spec_of = cache(self._layer_spec)
        return [
            spec_of(layer_type, index in dense, index in unrotated, index in full)
            for index, layer_type in enumerate(self._types)
        ]

    @cached_property
    def all_specs(self) -> list[LayerSpec]:
        """The model's layers, and then those of multi-token prediction, which go on the last stage."""
        return self.layer_specs + [replace(self.layer_specs[-1], is_mtp=True)] * self.prediction_layers

    @cached_property
    def expert_layers(self) -> int:
        """The number of layers with experts, counting those of multi-token prediction."""
        if not self.experts:
            return 0
        dense = set(self.dense_layers)
        has_experts = [layer_type.mlp == MLP and index not in dense for index, layer_type in enumerate(self._types)]
        return sum(has_experts) + (self.prediction_layers if has_experts[-1] else 0)

    @cached_property
    def layer_kinds(self) -> Counter[LayerSpec]:
        """The different layers among `all_specs`, with how many there are of each."""
        return Counter(self.all_specs)

    @cached_property
    def distinct_parts(self) -> list[Part]:
        """The different parts of all layers, the mixers first."""
        branches = (branch for layer in self.layer_kinds for branch in layer.branches)
        return list(dict.fromkeys(branch.part for branch in sorted(branches, key=lambda branch: not branch.is_mixer)))

    @cached_property
    def attentions(self) -> list[AttentionSpec]:
        """The softmax attention of each kind of layer that has one."""
        return [layer.softmax_attention for layer in self.layer_kinds if layer.softmax_attention]

    @cached_property
    def _common_heads(self) -> int:
        return math.gcd(*(attention.heads for attention in self.attentions))

    def exchanges_heads(self, tp: int, cp: int) -> bool:
        """Say whether context parallelism can trade positions for heads, as Ulysses does. Otherwise it gathers keys.

        To trade, an all-to-all gives each rank the whole sequence for some of the heads. That needs cp to divide the
        heads that a tensor parallel rank has, in every layer.
        """
        return self._common_heads // tp % cp == 0

    @property
    def end_tensors(self) -> Tensors:
        """The tensors before and after the layers."""
        table = TensorSpec((self.vocab, self.hidden), self.init_std, split=0)
        tensors = {"embedding.weight": table} | self.norms.tensors("final_norm", self.hidden)
        if self.positions == "learned":
            tensors["position_embedding.weight"] = TensorSpec((self.max_positions, self.hidden), self.init_std)
        if not self.tied_embeddings:
            tensors["output.weight"] = table
        return tensors

    @property
    def tensors(self) -> Tensors:
        """All of the model's tensors, by the names that checkpoints give them."""
        tensors = self.end_tensors
        for index, layer in enumerate(self.all_specs):
            tensors |= within(f"layers.{index}", layer.tensors)
        return tensors

    @property
    def num_parameters(self) -> int:
        """The parameters as models are published: without the layers of multi-token prediction."""
        in_layers = sum(count * _parameters(layer.tensors) for layer, count in Counter(self.layer_specs).items())
        return _parameters(self.end_tensors) + in_layers

    @property
    def num_active_parameters(self) -> int:
        """The parameters without the routed experts that a token is not sent to. Both tables count, as is usual."""
        if not self.experts:
            return self.num_parameters
        in_experts = 0
        for layer, count in Counter(self.layer_specs).items():
            in_experts += count * _parameters({name: spec for name, spec in layer.tensors.items() if spec.is_expert})
        return self.num_parameters - in_experts // self.experts * (self.experts - self.top_k)

    @property
    def logit_flops(self) -> int:
        """The FLOPs of one token's forward pass through the output layer, once for each token that it predicts."""
        return 2 * self.hidden * self.vocab * (1 + self.prediction_layers)

    def step_flops(self, batch: int) -> int:
        """Count the model FLOPs that MFU goes by: both passes over `batch` sequences, without recomputation."""
        forward_per_token = sum(layer.flops for layer in self.all_specs) + self.logit_flops
        return 3 * batch * self.seq_len * forward_per_token  # the backward pass takes twice the forward pass's


def _parameters(tensors: Tensors) -> int:
    return sum(math.prod(tensor.shape) for tensor in tensors.values() if not tensor.is_state)


def _is_on(needed: str, values: Mapping[str, Any]) -> bool:
    """Tell whether a model has what a setting `needs`: another key that is set, or a mixer in its `layer_types`."""
    if needed in values:
        return bool(values[needed])
    return needed in names_in(values["layer_types"])


def _as_json(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value


def _derived_values(model: ModelSettings, seq_len: int) -> dict[str, Any]:
    """Work out the settings whose defaults depend on others, and spell out those that stand for several layers."""
    head_dim = model.head_dim or model.hidden // model.heads
    usual_width = 4 * model.hidden
    if model.activation in GATED:  # three matrices in place of two, with as many parameters
        usual_width = -(-8 * model.hidden // (3 * _GATED_WIDTH_MULTIPLE)) * _GATED_WIDTH_MULTIPLE
    ffn_hidden = model.ffn_hidden or usual_width
    values: dict[str, Any] = {
        "seq_len": seq_len,
        "kv_heads": model.kv_heads or model.heads,
        "head_dim": head_dim,
        "value_head_dim": model.value_head_dim or head_dim - model.rotary_head_dim,
        "ffn_hidden": ffn_hidden,
        "dense_ffn_hidden": model.dense_ffn_hidden or ffn_hidden,
        "max_positions": model.max_positions or seq_len,
        "attention_dropout": model.dropout if model.attention_dropout is None else model.attention_dropout,
    }
    values |= model.recurrent_sizes()
    if model.shared_ffn_hidden is None:
        values["shared_ffn_hidden"] = model.shared_experts * ffn_hidden
    for key in LAYER_LISTS:
        values[key] = layers_in(getattr(model, key), model.layers)
    if len(values["full_attention_layers"]) == model.layers:
        values["window"] = None

    # `layer_types` is a pattern that repeats over the layers. It is spelled out, or emptied if all layers are usual.
    pattern = list(map(LayerType.parse, model.layer_types[: model.layers]))
    is_usual = all(layer_type == LayerType() for layer_type in pattern)
    values["layer_types"] = () if is_usual else tuple(map(str, islice(cycle(pattern), model.layers)))
    values["parts"] = {name: given for name, given in model.parts.items() if any(name in one for one in pattern)}
    return values


def idle_settings(model: ModelSettings, shape: Shape) -> dict[str, str]:
    """Find the keys that the user set to no effect, because a key that they need is off.

    Return each with what it needs, as in {"router": "model.experts"}. A key that has its default, or the value in the
    family's preset, is not reported.
    """
    preset = FAMILIES[model.family].preset
    idle = {}
    for key, needed in _unmet_needs(model, shape).items():
        harmless = (ModelSettings.model_fields[key].default, Shape.model_fields[key].default, preset.get(key))
        if getattr(model, key) not in harmless:
            idle[key] = needed
    return idle


def _unmet_needs(model: ModelSettings, shape: Shape) -> dict[str, str]:
    """Map each key that can have no effect on this model to what it needs, in words."""
    needs = _PREREQUISITES | {"shared_experts": "shared_ffn_hidden" if shape.experts else "experts"}
    unmet = {}
    for key, needed in needs.items():
        if _is_on(needed, dict(shape)) or _is_on(needed, dict(model)):
            continue
        unmet[key] = f"model.{needed}" if needed in ModelSettings.model_fields else f"{needed} in model.layer_types"
    if shape.parts:  # a plug-in's part may read any key
        return unmet
    if shape.positions != "rotary":
        unmet |= dict.fromkeys(_ROTARY_KEYS, "model.positions=rotary")
    if shape.layer_types and ATTENTION not in names_in(shape.layer_types):
        unmet |= dict.fromkeys(_ATTENTION_KEYS, f"{ATTENTION} in model.layer_types")
    return unmet
