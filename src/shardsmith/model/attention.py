"""Attention, plain and latent. Each is projections around a core that has no matrix of weights."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from shardsmith.architecture.attention import LATENT_NORM, AttentionSpec, LatentAttentionSpec
from shardsmith.model.kernels.attention import attention
from shardsmith.model.kernels.compiling import not_kept
from shardsmith.model.kernels.pointwise import rotate
from shardsmith.model.layers import Context, Linear, Norm, Rotation, norm_if_there
from shardsmith.model.weights import Regions, Weighted


class AttentionCore(Weighted):
    sinks: nn.Parameter | None

    def __init__(self, spec: AttentionSpec, regions: Regions) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = spec.heads, spec.kv_heads, spec.head_dim
        self.dropout, self.rotary_pairs = spec.attention_dropout, spec.rotary.dim // 2 if spec.rotary else 0
        self.query_factor = spec.attention_scale and spec.attention_scale * spec.head_dim**0.5  # over the kernels' own
        self.kernel: Callable[..., Tensor] = attention
        self.declare("sinks", [regions["sinks"]] if spec.attention_sinks else [])

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        return self.kernel(query, key, value, context.mask, self.dropout if self.training else 0.0, self.sinks)

    def scaled(self, query: Tensor) -> Tensor:
        return query * self.query_factor if self.query_factor else query


class PlainCore(AttentionCore):
    def __init__(self, spec: AttentionSpec, regions: Regions) -> None:
        super().__init__(spec, regions)
        self.query_norm, self.key_norm = (norm_if_there(regions, f"{x}_norm", spec.norms) for x in ("query", "key"))
        self.norms_all_heads = spec.qk_norm and spec.qk_norm_over == "width"

    def forward(self, qkv: Tensor, context: Context) -> Tensor:
        heads = qkv.view(context.batch, -1, self.heads + 2 * self.kv_heads, self.head_dim)
        # The compiler does not see that the values, as a view, keep all of `qkv`, unless the kernel sends them away.
        split = partial(not_kept, self._split) if self.kernel is attention else self._split
        query, key, value = split(heads, context.rotation)
        return self.attend(query, key, value, context).reshape(len(qkv), -1)

    def _split(self, heads: Tensor, rotation: Rotation) -> tuple[Tensor, Tensor, Tensor]:
        query, key, value = heads.split([self.heads, self.kv_heads, self.kv_heads], 2)
        if self.norms_all_heads:
            query, key = self.query_norm(query.flatten(2)).view_as(query), self.key_norm(key.flatten(2)).view_as(key)
        else:
            query, key = self.query_norm(query), self.key_norm(key)
        if rotation is not None:
            query, key = (rotate(x, *rotation, self.rotary_pairs) for x in (query, key))
        return self.scaled(query), key, value


class LatentCore(AttentionCore):
    def __init__(self, spec: LatentAttentionSpec, regions: Regions) -> None:
        super().__init__(spec, regions)
        self.rotary_dim, self.value_dim = spec.rotary_head_dim, spec.value_head_dim
        self.is_interleaved = spec.rotary_interleaved

    def forward(self, query: Tensor, key_value: Tensor, shared_key: Tensor, context: Context) -> Tensor:
        rows, own_dim = len(query), self.head_dim - self.rotary_dim
        query, key_value = (x.view(context.batch, rows // context.batch, self.heads, -1) for x in (query, key_value))
        own_key, value = key_value.split([own_dim, self.value_dim], -1)
        shared_key = self._turned(shared_key.view(context.batch, -1, 1, self.rotary_dim), context.rotation)
        own_query, turning = query.split([own_dim, self.rotary_dim], -1)
        query = self.scaled(torch.cat([own_query, self._turned(turning, context.rotation)], -1))
        key = torch.cat([own_key, shared_key.expand(-1, -1, self.heads, -1)], -1)
        # As a view, the values would keep the keys' own channels a second time.
        return self.attend(query, key, value.contiguous(), context).reshape(rows, -1)

    def _turned(self, x: Tensor, rotation: Rotation) -> Tensor:
        if rotation is None:
            return x
        if self.is_interleaved:  # queries and keys are reordered alike, which leaves their scores as they are
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return rotate(x, *rotation, self.rotary_pairs)


class Attention(nn.Module):
    def __init__(self, spec: AttentionSpec, regions: Regions) -> None:
        super().__init__()
        self.qkv = Linear(regions, "query", "key", "value")
        self.core: nn.Module = PlainCore(spec, regions)
        self.out = Linear(regions, "out")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.out(self.core(self.qkv(x), context))


class LatentAttention(nn.Module):
    def __init__(self, spec: LatentAttentionSpec, regions: Regions) -> None:
        super().__init__()
        self.widths = [spec.q_lora_rank or 0, spec.kv_lora_rank, spec.rotary_head_dim]
        self.down = Linear(regions, "query_down", "key_value_down")
        self.query_norm = Norm(regions, "query_norm", LATENT_NORM) if spec.q_lora_rank else None
        self.key_value_norm = Norm(regions, "key_value_norm", LATENT_NORM)
        self.query, self.key_value = Linear(regions, "query", "query_up"), Linear(regions, "key_value_up")
        self.core: nn.Module = LatentCore(spec, regions)
        self.out = Linear(regions, "out")
        self.to_all_heads: Callable[[Tensor], Tensor] = lambda key: key  # where other ranks have some of them

    def forward(self, x: Tensor, context: Context) -> Tensor:
        narrow_query, narrow, shared_key = self.down(x).split(self.widths, -1)
        query = self.query(x if self.query_norm is None else self.query_norm(narrow_query))
        key_value = self.key_value(self.key_value_norm(narrow))
        return self.out(self.core(query, key_value, self.to_all_heads(shared_key.contiguous()), context))
