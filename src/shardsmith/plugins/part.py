"""Makes a part of a layer out of a plain `nn.Module`: a spec that describes it, and a module that runs it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Self

import torch
from torch import Tensor, nn

from shardsmith.architecture.shape import Shape
from shardsmith.architecture.specs import ByOperator, Cost, Load, Part, Tensors, TensorSpec, Violation
from shardsmith.config.layout import Layout
from shardsmith.data.shuffling import derive_key
from shardsmith.model.context import Context
from shardsmith.model.hooks import ContextRanks, PartModule, TensorRanks, Wrapper
from shardsmith.model.kernels.selective_checkpoint import SAVE_MATMUL
from shardsmith.model.layers import SavedResult
from shardsmith.model.weights import Regions
from shardsmith.plugins.blueprint import Blueprint, Sizes, call_module
from shardsmith.plugins.checks import check_module
from shardsmith.plugins.tracing import trace
from shardsmith.registry import PluginSettings

_FUSED_TRAFFIC = 0.5  # of the bytes that separate kernels move, if all were fused that can be; a guess

# The initial values of the layer that was built last, by their names in the model and the seed, until each is taken.
_drawn: dict[tuple[str, int], Tensor] = {}


@dataclass(frozen=True)
class _Initializer:
    """Gives a tensor the values that the module's own constructor draws, from a seed for each layer."""

    blueprint: Blueprint
    own_name: str  # inside the module

    def __call__(self, name: str, seed: int) -> Tensor:
        if (name, seed) not in _drawn:
            prefix = name.removesuffix(self.own_name)
            _drawn.clear()
            for own_name, tensor in self.blueprint.initial_tensors(derive_key(seed, prefix)).items():
                _drawn[prefix + own_name, seed] = torch.atleast_1d(tensor)
        return _drawn.pop((name, seed))


@dataclass(frozen=True)
class PlainSpec(Part):
    """A plug-in's mixer or MLP. Its tensors come from building it, and its costs from tracing it."""

    blueprint: Blueprint
    skips_fp8: bool

    @property
    def title(self) -> str:
        return self.blueprint.title

    @cached_property
    def tensors(self) -> Tensors:
        blueprint = self.blueprint
        tensors = {}
        for name, shape in blueprint.shapes.items():
            if name in blueprint.constant_names:
                continue
            is_state = name in blueprint.state_names
            tensors[name] = TensorSpec(
                shape=shape or (1,),
                split=None if is_state else blueprint.split_dims.get(name),
                is_partial=name not in blueprint.split_dims,
                is_table=name not in blueprint.linear_layers,
                is_state=is_state,
                initializer=_Initializer(blueprint, name),
            )
        return tensors

    @property
    def takes_fp8(self) -> bool:
        return self.skips_fp8

    @property
    def separates_documents(self) -> bool:
        return self.blueprint.takes_document_starts

    @property
    def core_flops(self) -> int:
        return round(self.cost(Load()).core_flops)

    def _num_parts(self, tp: int, cp: int) -> int:
        """Count the slices of its tensors. An MLP needs none under cp, since it has each rank's own tokens."""
        return tp * cp if self.blueprint.is_mixer else tp

    def violations(self, layout: Layout) -> Iterator[Violation]:
        num_parts = self._num_parts(layout.tp, layout.cp)
        max_parts = self.blueprint.max_parts
        if num_parts == 1:
            return
        if not self.blueprint.split_dims:
            key = "tp" if layout.tp > 1 else "cp"
            yield Violation(key, f"{self.title} declares no splits, so {key} must be 1")
        elif max_parts % layout.tp:
            yield Violation("tp", f"tp must divide the {max_parts} slices that {self.title} can be split into")
        elif max_parts % num_parts:
            yield Violation("cp", f"tp x cp must divide the {max_parts} slices that {self.title} can be split into")

    def check(self, layout: Layout, device: torch.device, dtype: torch.dtype) -> None:
        check_module(self.blueprint, self._num_parts(layout.tp, layout.cp), device, dtype)

    def cost(self, load: Load) -> Cost:
        is_mixer = self.blueprint.is_mixer
        sizes = self.blueprint.sizes
        tokens = load.tokens * load.cp if is_mixer else load.tokens  # that it sees, once they are gathered
        traced = trace(self.blueprint, self._num_parts(load.tp, load.cp), load.element_bytes, tokens / sizes.seq_len)
        input_bytes = tokens * sizes.hidden * load.element_bytes

        # It saves a gathered copy of its input, in place of the scattered one that the layer counts.
        saved_bytes = traced.saved_bytes + max(0, input_bytes - load.stream_bytes)
        with_output_bytes = saved_bytes + load.stream_bytes
        return Cost(
            matmuls=traced.matmuls,
            traffic_bytes=traced.traffic_bytes * _FUSED_TRAFFIC,
            saved_bytes=saved_bytes,
            scratch_bytes=2 * traced.largest_bytes,  # the gradients of one operator's input and output
            checkpointed_bytes=ByOperator(pointwise=with_output_bytes, mlp=with_output_bytes),
            core_saved_bytes=saved_bytes if is_mixer else 0,
            is_all_core=True,
            core_flops=traced.core_flops,
            context_bytes=input_bytes if is_mixer and load.cp > 1 else 0,
        )


def describe_module(
    shape: Shape,
    settings: PluginSettings,
    *,
    name: str,
    module_class: type[nn.Module],
    is_mixer: bool,
    takes_settings: bool,
    skips_fp8: bool,
) -> PlainSpec:
    """Describe a plug-in's module as it would be in a model of this shape."""
    blueprint = Blueprint(
        name=name,
        module_class=module_class,
        is_mixer=is_mixer,
        sizes=Sizes(**{size: getattr(shape, size) for size in Sizes._fields}),
        settings=settings if takes_settings else None,
        settings_json=settings.model_dump_json(),
    )
    return _spec_of(blueprint, skips_fp8)


@cache
def _spec_of(blueprint: Blueprint, skips_fp8: bool) -> PlainSpec:
    """Return one spec for all equal blueprints, so that the module is built only once to look at."""
    return PlainSpec(blueprint, skips_fp8)


@cache
def _constants(blueprint: Blueprint, device: torch.device) -> dict[str, Tensor]:
    if not blueprint.constant_names:
        return {}
    tensors = blueprint.initial_tensors(seed=0)
    return {name: tensors[name].to(device) for name in blueprint.constant_names}


class PlainPart(PartModule):
    """Holds the tensors of a plug-in's module, which looks them up here, and shares its work out among ranks."""

    inner: nn.Module

    def __init__(self, spec: PlainSpec, regions: Regions) -> None:
        super().__init__()
        self._blueprint = spec.blueprint
        self._attributes = {name: f"tensor_{number}" for number, name in enumerate(regions)}
        for name, region in regions.items():
            if region.spec.is_state:
                self.declare_state(self._attributes[name], region)
            else:
                self.declare(self._attributes[name], [region])
        self._constants: dict[str, Tensor] = {}
        self._tensor_rank = 0
        self._tensor_size = 1
        self._context_ranks: ContextRanks | None = None
        # It is no submodule, so that nothing which walks the model's tree meets its borrowed tensors.
        vars(self)["inner"] = spec.blueprint.bound_to(self._look_up)

    def train(self, mode: bool = True) -> Self:
        self.inner.train(mode)
        return super().train(mode)

    def _look_up(self, name: str) -> Tensor:
        """Return this rank's slice of one of the module's tensors."""
        blueprint = self._blueprint
        attribute = self._attributes.get(name)
        tensor = self._constants[name] if attribute is None else getattr(self, attribute)
        if not blueprint.shapes[name]:
            tensor = tensor.view(())
        is_narrowed = attribute in self.regions and name in blueprint.split_dims  # tp has done so, for a parameter
        if not is_narrowed:
            tensor = blueprint.slice_of(name, tensor, self._tensor_rank, self._tensor_size)
        if self._context_ranks is not None:
            tensor = blueprint.slice_of(name, tensor, self._context_ranks.rank, self._context_ranks.size)
        return tensor

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not self._blueprint.is_mixer:
            return call_module(self._blueprint, self.inner, x)
        sequences = x.view(context.batch, -1, x.shape[-1])
        if self._context_ranks is not None:
            sequences = self._context_ranks.gather_sequences(sequences)
        output = call_module(self._blueprint, self.inner, sequences, context.document_starts)
        if self._context_ranks is not None:
            output = self._context_ranks.sum_and_scatter(output)
        return output.reshape(x.shape).contiguous()

    def split_tensors(self, ranks: TensorRanks) -> nn.Module:
        self._tensor_rank = ranks.rank
        self._tensor_size = ranks.size
        return ranks.summed(self)

    def split_context(self, ranks: ContextRanks) -> None:
        """A mixer gathers whole sequences, and computes its term of their outputs from a smaller slice."""
        if self._blueprint.is_mixer:
            self._context_ranks = ranks

    def recompute_core(self, recomputed: Wrapper) -> nn.Module:
        return recomputed(self) if self._blueprint.is_mixer else self

    def save_results(self, splits_context: bool) -> nn.Module:
        """Mark the whole module as one call, since its own matmuls are not marked."""
        return SavedResult(self, SAVE_MATMUL)

    def after_allocation(self, device: torch.device) -> None:
        self._constants = _constants(self._blueprint, device)
