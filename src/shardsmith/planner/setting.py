"""Everything but the layout that decides a step's time and memory."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from operator import mul
from typing import Any, NamedTuple

from shardsmith.architecture.attention import AttentionSpec
from shardsmith.architecture.kernels import (
    ASYNC_TP_ROWS,
    MaskForm,
    is_compiled,
    keeps_attention_probabilities,
    mask_form,
    pads_values,
)
from shardsmith.architecture.layer import LayerSpec
from shardsmith.architecture.rules import ANY_TRAINER, TrainerRules, Workload
from shardsmith.architecture.shape import Shape
from shardsmith.architecture.specs import Cost, Load
from shardsmith.architecture.stages import stage_layers
from shardsmith.config.layout import Layout, Stages
from shardsmith.config.settings import Config
from shardsmith.config.values import Fp8Recipe, Precision
from shardsmith.planner.hardware import Hardware
from shardsmith.planner.traits import OWN, Traits

_FUSED_LOGITS = 0.4  # a compiled loss makes no fp32 copies of them

Mix = tuple[tuple[int, float], ...]  # of some layers: each kind's place in `Setting.kinds`, and its share of them


def mean(values: list[Any], mix: Mix) -> Any:
    """Of a value for each kind in the mix: a number, or a named tuple of such values."""
    if len(mix) == 1:
        return values[0]
    return _weighted(values, [share for _, share in mix])


def _weighted(values: Sequence[Any], shares: list[float]) -> Any:
    if isinstance(values[0], tuple):
        return type(values[0])(*[_weighted(column, shares) for column in zip(*values, strict=True)])
    return sum(map(mul, values, shares))


class Split(NamedTuple):
    """The layout keys that a layer can tell."""

    micro_batch: int
    tp: int
    cp: int
    ep: int
    sequence_parallel: bool
    expert_tp: int
    ep_nodes: int
    async_tp: bool

    @classmethod
    def of(cls, layout: Layout) -> "Split":
        return cls(
            micro_batch=layout.micro_batch,
            tp=layout.tp,
            cp=layout.cp,
            ep=layout.ep,
            sequence_parallel=layout.sequence_parallel,
            expert_tp=layout.expert_parts,
            ep_nodes=layout.ep_nodes,
            async_tp=layout.async_tp,
        )


def sharding_of(layout: Layout) -> Layout:
    """With only the keys that decide where a layer's weights lie, so that thousands of layouts share an answer."""
    zero = 1 if layout.zero == 2 else layout.zero
    return Layout(*layout[:5], zero=zero, shard_size=layout.shard_size, expert_tp=layout.expert_tp)


class PipelineRank(NamedTuple):
    position: int
    layers: int  # over all of its stages
    stage_sizes: tuple[int, ...]  # in layers, sorted; one that holds only the embedding or the output layer has 0
    is_first: bool
    is_last: bool
    mix: Mix  # its layers are costed as that many of their mean
    alike: int = 1  # the ranks that it stands for
    latest: int = 0  # the position of the last of those


class Parameters(NamedTuple):
    """Counts on one rank, before ZeRO shards them."""

    dense_layer: float  # of its mean layer, without its experts
    experts_layer: float
    table: float  # the embedding, or the output layer
    positions: float
    ties_tables: bool
    looks_ahead: bool  # the last stage needs the embedding

    def ends(self, rank: PipelineRank) -> float:
        embeds = rank.is_first or (rank.is_last and self.looks_ahead)
        tables = 1 if self.ties_tables and embeds and rank.is_last else embeds + rank.is_last
        return tables * self.table + rank.is_first * self.positions

    def total(self, rank: PipelineRank) -> float:
        return rank.layers * (self.dense_layer + self.experts_layer) + self.ends(rank)

    def sharded(self, rank: PipelineRank, layout: Layout) -> float:
        """Those that the rank updates."""
        dense = rank.layers * self.dense_layer + self.ends(rank)
        return dense / layout.num_shards + rank.layers * self.experts_layer / layout.expert_shards


@dataclass
class Setting:
    work: Workload
    profile: Hardware
    traits: Traits
    precision: Precision
    flash_attention: bool = True
    memory_limit_gib: float | None = None
    compile: bool | None = None
    document_tokens: int | None = None  # the length of a typical token's document, where attention stays inside those
    ns_steps: int = 0  # Muon's Newton-Schulz iterations; 0 under another optimizer
    fp8: Fp8Recipe | None = None
    moment_bytes: int = 4
    num_moments: int = 2  # for each weight

    @classmethod
    def of(
        cls, config: Config, hardware: Hardware, rules: TrainerRules = ANY_TRAINER, traits: Traits = OWN
    ) -> "Setting":
        backend = config.backend
        data, train = config.data, config.train
        documents = min(data.document_tokens or data.seq_len, data.seq_len) if data.mask_documents else None
        options = backend.flash_attention, config.cluster.memory_limit_gib, train.compile, documents
        return cls(
            Workload.of(config, rules)._replace(on_cpu=hardware.device == "cpu"),
            hardware,
            traits,
            train.precision,
            *options,
            config.optimizer.newton_schulz_steps,
            train.fp8,
            2 if config.optimizer.state_precision == "bf16" else 4,
            config.optimizer.num_moments,
        )

    def __post_init__(self) -> None:
        self.shape: Shape = self.work.shape
        self.hardware = self.profile.suited_to(self.precision, self.work.devices_per_node)
        self.on_cpu = self.hardware.device == "cpu"
        self.element_bytes = 4 if self.precision == "fp32" else 2
        self.is_compiled = self.traits.is_ours and is_compiled(self.compile, self.on_cpu)
        self.is_fused = self.is_compiled if self.traits.is_ours else bool(self.compile)
        self.logit_bytes = self.traits.logit_bytes * (_FUSED_LOGITS if self.is_fused else 1)
        self.widens = self.hardware.widens_16_bit and self.precision != "fp32"
        self.gradient_bytes = max(self.traits.gradient_bytes, self.element_bytes)
        self.kinds = list(self.shape.layer_kinds)
        self._layer_kinds = [self.kinds.index(layer) for layer in self.shape.all_specs]
        # Thousands of layouts share a few answers.
        self._parameters = cache(self._count_parameters)
        self.load, self.costs = cache(self._load), cache(self._costs)
        self.pipeline_ranks = cache(self._pipeline_ranks)
        self.distinct_ranks = cache(self._distinct_ranks)

    def gathers_keys(self, split: Split) -> bool:
        """Whether context parallelism does, in place of trading positions for heads."""
        return not self.shape.exchanges_heads(split.tp, split.cp)

    def mask_form(self, split: Split, spec: AttentionSpec) -> MaskForm | None:
        """Of our trainer's attention; None where it is plainly causal."""
        is_masked = self.document_tokens or self.gathers_keys(split) or spec.window or spec.attention_sinks
        if not self.traits.is_ours or not is_masked:
            return None
        has_flex = self.hardware.device in ("cuda", "xpu") and "bf16" in self.hardware.tflops
        return mask_form(self.on_cpu, has_flex, spec.head_dim, spec.attention_dropout, spec.attention_sinks)

    def pads_values(self, split: Split) -> bool:
        """Whether latent attention's values are padded to the width of its keys."""
        if not self.traits.is_ours:
            return not self.traits.by_module
        for spec in self.shape.attentions:
            is_tiled = self.on_cpu and (self.element_bytes < 4 or self.keeps_probabilities)
            if spec.is_latent and self.mask_form(split, spec) is None and not is_tiled:
                widths = spec.head_dim, spec.value_dim
                return pads_values(*widths, self.element_bytes, self.on_cpu, self.hardware.cudnn_attention)
        return False

    @property
    def loops_over_experts(self) -> bool:
        """Whether our trainer launches FP8's matmuls expert by expert, for want of a grouped kernel."""
        is_grouped = self.fp8 in self.hardware.grouped_fp8_recipes
        return bool(self.traits.is_ours and self.fp8 and self.shape.experts and not self.on_cpu and not is_grouped)

    def lone_parameters(self, layout: Layout, mix: Mix) -> "Parameters":
        """Return those of `parameters` that our trainer keeps without FSDP, since no other rank holds them."""
        parameters = self.parameters(layout, mix)
        if self.traits.is_ours and layout.has_lone_weights:
            return parameters
        experts = parameters.experts_layer if self.traits.is_ours and layout.has_lone_experts else 0
        return Parameters(0, experts, table=0, positions=0, ties_tables=False, looks_ahead=False)

    def hides_scattered_traffic(self, split: Split) -> bool:
        """Whether sequence parallelism's gathers and scatters travel behind their own matmuls."""
        if not self.traits.is_ours:
            return self.traits.pipelines_tensor and split.sequence_parallel and not self.on_cpu
        is_linked = self.hardware.async_tensor_parallel and self.work.devices_per_node % split.tp == 0
        rows = split.micro_batch * self.shape.seq_len // split.cp // split.tp
        return split.sequence_parallel and split.async_tp and is_linked and rows >= ASYNC_TP_ROWS and not self.fp8

    @property
    def keeps_probabilities(self) -> bool:
        keeps = keeps_attention_probabilities(self.shape.seq_len, self.element_bytes)
        return keeps and self.on_cpu and not self.is_compiled

    def _costs(self, split: Split, kind: int) -> tuple[Cost, ...]:
        return self.kinds[kind].costs(self.load(split))

    def _load(self, split: Split) -> Load:
        tokens = split.micro_batch * self.shape.seq_len / split.cp
        stream_tokens = tokens / split.tp if split.sequence_parallel else tokens
        return Load(
            tokens=tokens,
            stream_bytes=stream_tokens * self.shape.hidden * self.element_bytes,
            element_bytes=self.element_bytes,
            tp=split.tp,
            cp=split.cp,
            ep=split.ep,
            expert_tp=split.expert_tp,
            is_compiled=self.is_compiled,
            fuses_gate=self.traits.fuses_gate or self.is_fused,
            emulates_16_bit=self.widens,
            uses_transformer_engine=self.traits.by_module,
            ep_nodes=split.ep_nodes,
            pads_values=self.pads_values(split),
        )

    def parameters(self, layout: Layout, mix: Mix) -> Parameters:
        return self._parameters(layout.tp, layout.ep, layout.expert_parts, mix)

    def _count_parameters(self, tp: int, ep: int, expert_tp: int, mix: Mix) -> Parameters:
        def held(layer: LayerSpec, of_experts: bool) -> float:
            """Biases and gains are so small that they count as unsplit."""
            parts = expert_tp if of_experts else tp
            tensors = [(one, count) for one, count in layer.tensor_counts.items() if one.is_expert == of_experts]
            return sum(n * math.prod(one.shape) / one.num_parts(parts if one.shape[1:] else 1) for one, n in tensors)

        dense, experts = (mean([held(self.kinds[kind], which) for kind, _ in mix], mix) for which in (False, True))
        sizes = {name: math.prod(one.shape) / one.num_parts(tp) for name, one in self.shape.end_tensors.items()}
        table, positions = sizes["embedding.weight"], sizes.get("position_embedding.weight", 0)
        return Parameters(
            dense, experts / ep, table, positions, self.shape.tied_embeddings, bool(self.shape.prediction_layers)
        )

    def _pipeline_ranks(self, keys: Stages) -> list[PipelineRank]:
        pp, stages, ranks = keys.pp, stage_layers(self.shape, keys, self.traits.balances_stages), []
        stages = (*stages[:-1], range(stages[-1].start, len(self._layer_kinds)))  # with multi-token prediction
        for rank in range(pp):
            sizes = tuple(sorted(len(layers) for layers in stages[rank::pp]))
            kinds = [self._layer_kinds[index] for layers in stages[rank::pp] for index in layers] or [0]
            mix = tuple((kind, count / len(kinds)) for kind, count in sorted(Counter(kinds).items()))
            ranks.append(PipelineRank(rank, sum(sizes), sizes, rank == 0, rank == pp - 1, mix))
        return ranks

    def _distinct_ranks(self, keys: Stages) -> list[PipelineRank]:
        """Of ranks with the same work, the earliest, since it has the most activations in flight."""
        alike: dict[tuple[tuple[int, ...], bool, bool, Mix], list[PipelineRank]] = {}
        for rank in self.pipeline_ranks(keys):
            alike.setdefault((rank.stage_sizes, rank.is_first, rank.is_last, rank.mix), []).append(rank)
        return [ranks[0]._replace(alike=len(ranks), latest=ranks[-1].position) for ranks in alike.values()]


def recomputed_layers(layout: Layout, rank: PipelineRank) -> int:
    """Of a rank's layers, those that run their whole forward pass twice."""
    if layout.recompute != "full":
        return 0
    if layout.recompute_method == "block":
        return sum(min(size, layout.recompute_layers) for size in rank.stage_sizes)
    return rank.layers
