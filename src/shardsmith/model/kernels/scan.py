"""The recurrence of the gated delta net and of Mamba-2, as one operator with a gradient.

Each head has a state S of (key_dim, value_dim), which is zero where a document begins. For every token:

    S = exp(log_decay) x S
    write = beta x (value - key @ S)    under the delta rule, and otherwise beta x value
    S = S + outer(key, write)
    output = query @ S

Both implementations take `SCAN_CHUNK` tokens at a time, so that the work is matmuls. Neither saves a state: the
backward pass makes those between the chunks again. `fused_scan.py` has Triton's kernels, and `chunked_scan.py` plain
PyTorch. The compiler sees neither, since it would unroll the loop over chunks, and cannot trace the other.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from shardsmith.architecture.kernels import SCAN_CHUNK, suits_fused_scan
from shardsmith.devices.kernels import kernels_for
from shardsmith.model.kernels import chunked_scan
from shardsmith.model.kernels.compiling import opaque


def _implementation(key: Tensor) -> ModuleType:
    """Choose the module whose `forward` and `backward` compute a scan over these keys."""
    if kernels_for(key).linear_attention and suits_fused_scan(key.shape[-1], key.element_size()):
        from shardsmith.model.kernels import fused_scan  # which imports an optional package

        return fused_scan
    return chunked_scan


def _like_results(query: Tensor, key: Tensor, value: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    uses_delta_rule = others[-1]
    return value.new_empty(value.shape), value.new_empty(*value.shape[:3], SCAN_CHUNK if uses_delta_rule else 0)


def _like_gradients(grad: Tensor, inverses: Tensor, *operands: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in operands[:5]]


@opaque(like=_like_results)
def _scan_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    uses_delta_rule: bool,
) -> tuple[Tensor, Tensor]:
    """Return the output, and the delta rule's inverse matrices, with a row of `SCAN_CHUNK` for each token and head."""
    return _implementation(key).forward(query, key, value, log_decay, beta, offsets, uses_delta_rule)


@opaque(like=_like_gradients)
def _scan_backward(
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
    return _implementation(key).backward(grad, inverses, query, key, value, log_decay, beta, offsets, uses_delta_rule)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor,
        offsets: Tensor | None,
        uses_delta_rule: bool,
    ) -> Tensor:
        output, inverses = _scan_forward(query, key, value, log_decay, beta, offsets, uses_delta_rule)
        ctx.save_for_backward(inverses, query, key, value, log_decay, beta, offsets)
        ctx.uses_delta_rule = uses_delta_rule
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        arguments: tuple[Any, ...] = (grad, *ctx.saved_tensors, ctx.uses_delta_rule)
        return *_scan_backward(*arguments), None, None


def scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    uses_delta_rule: bool,
) -> Tensor:
    """Run the recurrence over whole sequences, and return an output that is shaped like `value`.

    `query` and `key` are (batch, seq, key heads, key_dim), and neighbouring heads share a key head. `value` is (batch,
    seq, heads, value_dim). `log_decay` and `beta` are (batch, seq, heads), in fp32. `offsets` is (batch, seq), and says
    how many tokens of its own document come before each token. With None, a sequence is one document.
    """
    return _Scan.apply(query, key, value, log_decay, beta, offsets, uses_delta_rule)
