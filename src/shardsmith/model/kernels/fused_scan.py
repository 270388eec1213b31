"""The scan of `scan.py` on flash-linear-attention's Triton kernels.

That library's public functions break a compiled graph, so this calls the two passes that lie beneath each of them.

Its own way to keep documents apart takes their number and lengths on the host, which would make every layer wait for
the device and give its tensors changing sizes. Here a document's first token decays the state to nothing instead.
"""

import torch
from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd
from fla.ops.simple_gla.chunk import chunk_simple_gla_bwd, chunk_simple_gla_fwd
from fla.ops.utils import chunk_local_cumsum
from fla.ops.utils.constant import RCP_LN2
from torch import Tensor

from shardsmith.architecture.kernels import SCAN_CHUNK

# This leaves 1e-13 of the state, far below what fp32 resolves. The kernels add log decays up in fp32, so a larger
# magnitude would cost the other tokens' decays their precision.
_FORGETTING_LOG_DECAY = -30.0
_OPTIONS = {"scale": 1.0, "initial_state": None, "chunk_size": SCAN_CHUNK}


def _forgetting(log_decay: Tensor, offsets: Tensor | None) -> Tensor:
    """Return contiguous log decays that empty the state where a document begins."""
    if offsets is not None:
        log_decay = log_decay.masked_fill(offsets[..., None] == 0, _FORGETTING_LOG_DECAY)
    return log_decay.contiguous()


def _summed_in_chunks(log_decay: Tensor) -> Tensor:
    """Return the running sums inside each chunk, as logarithms to base 2, which is how the kernels take them."""
    return chunk_local_cumsum(log_decay, chunk_size=SCAN_CHUNK, scale=RCP_LN2)


def _for_every_head(x: Tensor, heads: int) -> Tensor:
    """Copy queries or keys for each head that shares them. Only the delta rule's kernels take them shared."""
    return x.repeat_interleave(heads // x.shape[2], 2).contiguous()


def _weighted(value: Tensor, beta: Tensor) -> Tensor:
    """Multiply by beta in fp32, with no fp32 result in memory."""
    return torch.mul(value, beta[..., None], out=value.new_empty(value.shape))


def forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    uses_delta_rule: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the delta rule's inverse matrices."""
    log_decay = _forgetting(log_decay, offsets)
    if uses_delta_rule:
        query, key, value, beta = (x.contiguous() for x in (query, key, value, beta))
        _, output, inverses, *_ = chunk_gated_delta_rule_fwd(
            q=query, k=key, v=value, g=log_decay, beta=beta, output_final_state=False, **_OPTIONS
        )
        return output, inverses
    query, key = (_for_every_head(x, value.shape[2]) for x in (query, key))
    output, _ = chunk_simple_gla_fwd(
        q=query, k=key, v=_weighted(value, beta), g=_summed_in_chunks(log_decay), **_OPTIONS
    )
    return output, value.new_empty(*value.shape[:3], 0)


def backward(
    grad: Tensor,
    inverses: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    uses_delta_rule: bool,
) -> list[Tensor]:
    """Return the gradients of the query, the key, the value, the log decay and beta."""
    options = _OPTIONS | {"g": _summed_in_chunks(_forgetting(log_decay, offsets)), "do": grad.contiguous(), "dht": None}
    if uses_delta_rule:
        query, key, value, beta = (x.contiguous() for x in (query, key, value, beta))
        grad_query, grad_key, grad_value, grad_beta, grad_log_decay, *_ = chunk_gated_delta_rule_bwd(
            q=query, k=key, v=value, beta=beta, A=inverses.contiguous(), **options
        )
    else:
        heads = value.shape[2]
        grad_query, grad_key, grad_write, grad_summed, _ = chunk_simple_gla_bwd(
            q=_for_every_head(query, heads),
            k=_for_every_head(key, heads),
            v=_weighted(value, beta),
            g_gamma=None,
            **options,
        )
        grad_query, grad_key = (x.unflatten(2, (key.shape[2], -1)).sum(3) for x in (grad_query, grad_key))
        grad_value = _weighted(grad_write, beta)
        grad_beta = (grad_write * value).sum(-1, dtype=torch.float32)
        grad_log_decay = chunk_local_cumsum(grad_summed, chunk_size=SCAN_CHUNK, reverse=True)
    if offsets is not None:
        grad_log_decay.masked_fill_(offsets[..., None] == 0, 0)
    return [grad_query, grad_key, grad_value, grad_log_decay, grad_beta]
