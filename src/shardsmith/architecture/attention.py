"""Attention, plain and latent. The fields mean what they do in `Shape`, for one layer."""

from dataclasses import dataclass

from shardsmith.architecture.specs import (
    ByOperator,
    Cost,
    Load,
    Matmul,
    NormSpec,
    Part,
    RotarySpec,
    Tensors,
    TensorSpec,
    linear_tensors,
)

LATENT_NORM = NormSpec("rms", 1e-6)  # whatever the model's other norms are, as in transformers


@dataclass(frozen=True)
class AttentionSpec(Part):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    seq_len: int
    rotary: RotarySpec | None
    window: int | None  # None also where it holds a whole sequence
    attention_sinks: bool
    attention_scale: float | None
    attention_dropout: float
    qkv_bias: bool
    attention_out_bias: bool
    qk_norm: bool
    qk_norm_over: str
    norms: NormSpec
    init_std: float
    residual_std: float

    @property
    def tensors(self) -> Tensors:
        query = TensorSpec((self.heads * self.head_dim, self.hidden), self.init_std, split=0)
        key = query._replace(shape=(self.kv_heads * self.head_dim, self.hidden), max_parts=self.kv_heads)
        tensors, norm = self._after_the_core(self.head_dim), self.norms._replace(kind="rms")
        for name, weight in (("query", query), ("key", key), ("value", key)):
            tensors |= linear_tensors(name, weight, self.qkv_bias)
        for name, weight in (("query_norm", query), ("key_norm", key)) if self.qk_norm else ():
            if self.qk_norm_over == "width":
                tensors |= norm.tensors(name, weight.shape[0], split=0, max_parts=weight.max_parts)
            else:
                tensors |= norm.tensors(name, self.head_dim, is_partial=True)
        return tensors

    def _after_the_core(self, value_dim: int) -> Tensors:
        out = TensorSpec((self.hidden, self.heads * value_dim), self.residual_std, split=1)
        sinks = {"sinks": TensorSpec((self.heads,), split=0)} if self.attention_sinks else {}
        return linear_tensors("out", out, self.attention_out_bias) | sinks

    def widths(self, tp: int) -> tuple[float, float]:
        """Of the queries on one rank, and of its keys and values, of which it holds at least one head each."""
        return self.heads * self.head_dim / tp, 2 * max(self.kv_heads / tp, 1) * self.head_dim

    def cost(self, load: Load) -> Cost:
        tokens, (query, key_value) = load.tokens, self.widths(load.tp)
        qkv, mixed = tokens * (query + key_value) * load.element, tokens * query * load.element
        matmuls = Matmul(tokens, self.hidden, query + key_value), Matmul(tokens, query, self.hidden)
        traffic, results = 2 * qkv * (bool(self.rotary) + self.qk_norm), ByOperator(qkv + mixed, qkv + mixed, mixed)
        return Cost(matmuls, traffic, qkv + mixed, deferred=2 * load.stream + qkv + mixed, results=results)

    @property
    def span(self) -> int:
        """Twice the keys that a query sees, on average."""
        return self.seq_len if self.window is None else 2 * self.window - self.window**2 // self.seq_len

    @property
    def core_flops(self) -> int:
        """By convention, the causal mask halves nothing."""
        return 4 * self.span * self.heads * self.head_dim


@dataclass(frozen=True)
class LatentAttentionSpec(AttentionSpec):
    """The narrowing matmuls work on the stream, and tp does not split them. Flash attention needs values as wide as
    the keys, so for that kernel they are padded."""

    kv_lora_rank: int
    q_lora_rank: int | None
    rotary_head_dim: int
    value_head_dim: int
    rotary_interleaved: bool

    @property
    def _narrow(self) -> int:
        return (self.q_lora_rank or 0) + self.kv_lora_rank + self.rotary_head_dim

    @property
    def _per_key(self) -> int:
        return self.head_dim - self.rotary_head_dim + self.value_head_dim

    @property
    def tensors(self) -> Tensors:
        down = TensorSpec((self.kv_lora_rank + self.rotary_head_dim, self.hidden), self.init_std)
        query = TensorSpec((self.heads * self.head_dim, self.q_lora_rank or self.hidden), self.init_std, split=0)
        tensors = self._after_the_core(self.value_head_dim)
        tensors |= linear_tensors("query_up" if self.q_lora_rank else "query", query)
        up = query._replace(shape=(self.heads * self._per_key, self.kv_lora_rank))
        tensors |= linear_tensors("key_value_up", up)
        tensors |= linear_tensors("key_value_down", down, self.qkv_bias)
        tensors |= LATENT_NORM.tensors("key_value_norm", self.kv_lora_rank)
        if self.q_lora_rank:
            tensors |= linear_tensors("query_down", down._replace(shape=(self.q_lora_rank, self.hidden)), self.qkv_bias)
            tensors |= LATENT_NORM.tensors("query_norm", self.q_lora_rank)
        return tensors

    def cost(self, load: Load) -> Cost:
        tokens, rows, heads = load.tokens, load.stream_rows(self.hidden), self.heads / load.tp
        matmuls = (
            Matmul(rows, self.hidden, self._narrow),
            Matmul(tokens, self.q_lora_rank or self.hidden, heads * self.head_dim),
            Matmul(tokens, self.kv_lora_rank, heads * self._per_key),
            Matmul(tokens, heads * self.value_head_dim, self.hidden),
        )
        channel, narrow = tokens * heads * load.element, rows * self._narrow * load.element
        padded = self.head_dim if load.pads_values else self.value_head_dim
        qkv, values = (2 * self.head_dim + padded) * channel, self.value_head_dim * channel
        deferred = 2 * (load.stream + narrow) + (self.head_dim + self._per_key) * channel + values
        mixed = padded * channel
        projected = narrow + (self.head_dim + self._per_key) * channel * (not load.by_module)
        results = ByOperator(projected + mixed, projected + mixed, mixed)
        kept = 2 * narrow + qkv + values
        return Cost(matmuls, 2 * (qkv + narrow), kept, deferred=deferred, results=results)

    @property
    def core_flops(self) -> int:
        return 2 * self.span * self.heads * (self.head_dim + self.value_head_dim)
