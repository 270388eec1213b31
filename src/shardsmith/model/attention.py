"""Attention, plain and latent. Each is projections around a core that has no matrix of weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shardsmith.architecture.attention import LATENT_NORM, AttentionSpec, LatentAttentionSpec
from shardsmith.model.context import Context, Rotation
from shardsmith.model.hooks import ContextRanks, PartModule, TensorRanks, Wrapper
from shardsmith.model.kernels.attention import attention
from shardsmith.model.kernels.compiling import always_recomputed, recomputed_in_backward
from shardsmith.model.kernels.pointwise import rotate
from shardsmith.model.kernels.selective_checkpoint import SAVE_ALWAYS, SAVE_MATMUL, saving_result
from shardsmith.model.layers import Linear, Norm, SavedResult, optional_norm
from shardsmith.model.weights import Regions


class AttentionCore(PartModule):
    """What lies between attention's projections. Its heads are those of this rank.

    A sink is a learned score, one for each head, that takes a share of the softmax and contributes no value.
    """

    sinks: nn.Parameter | None

    def __init__(self, spec: AttentionSpec, regions: Regions) -> None:
        super().__init__()
        self.heads = spec.heads
        self.kv_heads = spec.kv_heads
        self.head_dim = spec.head_dim
        self.dropout = spec.attention_dropout
        self.rotary_pairs = spec.rotary.dim // 2 if spec.rotary else 0
        self.query_factor = None
        if spec.attention_scale:  # the kernels scale by 1 / sqrt(head_dim) themselves
            self.query_factor = spec.attention_scale * spec.head_dim**0.5
        self.kernel: Callable[..., Tensor] = attention
        self.declare("sinks", [regions["sinks"]] if spec.attention_sinks else [])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """Run the kernel on tensors of (batch, seq, heads, channels)."""
        return self.kernel(query, key, value, context.mask, self.dropout if self.training else 0.0, self.sinks)

    def scaled(self, query: Tensor, query_scale: Tensor | None) -> Tensor:
        """Apply the model's own scale of the scores, and any that depends on the query's position."""
        if query_scale is not None:
            query = query * query_scale
        return query * self.query_factor if self.query_factor else query

    def split_tensors(self, ranks: TensorRanks) -> nn.Module:
        self.heads //= ranks.size
        self.kv_heads = max(self.kv_heads // ranks.size, 1)  # with more ranks than that, neighbours hold copies
        return self

    def split_context(self, ranks: ContextRanks) -> None:
        self.kernel = ranks.attention

    def save_results(self, splits_context: bool) -> nn.Module:
        # Under context parallelism, the kernels of `parallel/context.py` mark their own calls.
        if not splits_context:
            self.kernel = partial(saving_result, SAVE_ALWAYS, self.kernel)
        return self


def _gated(output: Tensor, gate: Tensor) -> Tensor:
    return output * gate.sigmoid()


class PlainCore(AttentionCore):
    """Normalises and rotates the queries and the keys, and attends."""

    def __init__(self, spec: AttentionSpec, regions: Regions) -> None:
        super().__init__(spec, regions)
        self.query_norm = optional_norm(regions, "query_norm", spec.norms)
        self.key_norm = optional_norm(regions, "key_norm", spec.norms)
        self.norms_all_heads = spec.qk_norm and spec.qk_norm_over == "width"
        self.has_gate = spec.attention_gate

    def forward(self, qkv: Tensor, context: Context) -> Tensor:
        """Turn (tokens, (heads + 2 x kv_heads) x head_dim) into (tokens, heads x head_dim).

        With a gate, each row ends with another heads x head_dim channels, which are the gate's logits.
        """
        if not self.has_gate:
            return self._attended(qkv, context)
        gate_width = self.heads * self.head_dim
        qkv, gate = qkv.split([qkv.shape[1] - gate_width, gate_width], 1)
        return always_recomputed(_gated, self._attended(qkv, context), gate)

    def _attended(self, qkv: Tensor, context: Context) -> Tensor:
        heads = qkv.view(context.batch, -1, self.heads + 2 * self.kv_heads, self.head_dim)
        # The values are a view of `qkv`, so saving them keeps all of it alive, which the compiler does not see. It is
        # therefore told to derive all three from `qkv` again. That is not needed where the kernel has been replaced, as
        # by one that sends the values to other ranks.
        split = partial(recomputed_in_backward, self._split) if self.kernel is attention else self._split
        query, key, value = split(heads, context.rotation, context.query_scale)
        return self.attend(query, key, value, context).reshape(len(qkv), -1)

    def _split(self, heads: Tensor, rotation: Rotation, query_scale: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = heads.split([self.heads, self.kv_heads, self.kv_heads], 2)
        if self.norms_all_heads:
            query = self.query_norm(query.flatten(2)).view_as(query)
            key = self.key_norm(key.flatten(2)).view_as(key)
        else:
            query = self.query_norm(query)
            key = self.key_norm(key)
        if rotation is not None:
            query, key = (rotate(x, *rotation, self.rotary_pairs) for x in (query, key))
        return self.scaled(query, query_scale), key, value


class LatentCore(AttentionCore):
    """Each head's key has channels of its own, and then rotated ones that all heads share."""

    def __init__(self, spec: LatentAttentionSpec, regions: Regions) -> None:
        super().__init__(spec, regions)
        self.rotary_dim = spec.rotary_head_dim
        self.value_dim = spec.value_head_dim
        self.is_interleaved = spec.rotary_interleaved

    def forward(self, query: Tensor, key_value: Tensor, shared_key: Tensor, context: Context) -> Tensor:
        """Put each head's query and key together, attend, and return (tokens, heads x value_dim).

        query: (tokens, heads x head_dim); key_value: (tokens, heads x (unrotated channels + value_dim)); shared_key:
        (tokens, rotary_dim).
        """
        rows = len(query)
        unrotated_dim = self.head_dim - self.rotary_dim
        query = query.view(context.batch, rows // context.batch, self.heads, -1)
        key_value = key_value.view(context.batch, rows // context.batch, self.heads, -1)

        own_key, value = key_value.split([unrotated_dim, self.value_dim], -1)
        shared_key = self._rotated(shared_key.view(context.batch, -1, 1, self.rotary_dim), context.rotation)
        unrotated_query, rotary_query = query.split([unrotated_dim, self.rotary_dim], -1)
        query = torch.cat([unrotated_query, self._rotated(rotary_query, context.rotation)], -1)
        query = self.scaled(query, context.query_scale)
        key = torch.cat([own_key, shared_key.expand(-1, -1, self.heads, -1)], -1)
        # As a view, the values would keep the keys' own channels a second time.
        return self.attend(query, key, value.contiguous(), context).reshape(rows, -1)

    def _rotated(self, x: Tensor, rotation: Rotation) -> Tensor:
        if rotation is None:
            return x
        if self.is_interleaved:  # queries and keys are reordered alike, which leaves their scores as they are
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return rotate(x, *rotation, self.rotary_pairs)


class _ProjectedAttention(PartModule):
    """How recomputation applies to both kinds of attention."""

    core: nn.Module

    def recompute_core(self, recomputed: Wrapper) -> nn.Module:
        self.core = recomputed(self.core)
        return self

    def save_results(self, splits_context: bool) -> nn.Module:
        if splits_context:  # as a whole, or its operands would be kept both before and after they travel
            return SavedResult(self, SAVE_MATMUL)
        return self


class Attention(_ProjectedAttention):
    """Causal softmax attention, with one fused projection for queries, keys, values and any gate."""

    def __init__(self, spec: AttentionSpec, regions: Regions) -> None:
        super().__init__()
        self.qkv = Linear(regions, "query", "key", "value", "gate")
        self.core = PlainCore(spec, regions)
        self.out = Linear(regions, "out")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.out(self.core(self.qkv(x), context))


class LatentAttention(_ProjectedAttention):
    """DeepSeek's attention, which projects down to a few latent channels and from those up to all heads."""

    def __init__(self, spec: LatentAttentionSpec, regions: Regions) -> None:
        super().__init__()
        self.latent_widths = [spec.q_lora_rank or 0, spec.kv_lora_rank, spec.rotary_head_dim]
        self.down = Linear(regions, "query_down", "key_value_down")
        self.query_norm = Norm(regions, "query_norm", LATENT_NORM) if spec.q_lora_rank else None
        self.key_value_norm = Norm(regions, "key_value_norm", LATENT_NORM)
        self.query = Linear(regions, "query", "query_up")
        self.key_value = Linear(regions, "key_value_up")
        self.core = LatentCore(spec, regions)
        self.out = Linear(regions, "out")
        # All heads use the shared key. Under tensor parallelism other ranks have some of the heads, so `split_tensors`
        # replaces this with a function that gives it all tokens, and sums its gradient over ranks.
        self.to_all_heads: Callable[[Tensor], Tensor] = lambda key: key

    def forward(self, x: Tensor, context: Context) -> Tensor:
        latent_query, latent_key_value, shared_key = self.down(x).split(self.latent_widths, -1)
        query = self.query(x if self.query_norm is None else self.query_norm(latent_query))
        key_value = self.key_value(self.key_value_norm(latent_key_value))
        return self.out(self.core(query, key_value, self.to_all_heads(shared_key.contiguous()), context))

    def split_tensors(self, ranks: TensorRanks) -> nn.Module:
        self.to_all_heads = ranks.enter
        return self
