"""The output layer and cross-entropy as one function, a chunk of tokens at a time.

Each chunk's gradients are computed while its logits exist, so the logits are never all held, and never computed twice.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.config.kernels import loss_chunk_tokens
from shardsmith.model.kernels.matmul import product_dtype
from shardsmith.model.kernels.pointwise import scramble

# Where the weight is only some of the vocabulary's rows: each token's log-sum-exp over them -> over all rows.
CombineVocabulary = Callable[[Tensor], Tensor]

_ALIGNMENT = 8  # tensor cores need rows of a multiple of 16 bytes


def _loss_and_logit_gradient(
    logits: Tensor, labels: Tensor, weights: Tensor, combine: CombineVocabulary | None
) -> tuple[Tensor, Tensor]:
    """Overwrites `logits`. A label outside its columns belongs to another part of the vocabulary."""
    is_here = (labels >= 0) & (labels < logits.shape[1])
    columns = labels.clamp(0, logits.shape[1] - 1)[:, None]
    wide = logits.float()
    label_logits, largest = wide.gather(1, columns)[:, 0], wide.amax(1, keepdim=True)
    shifted = wide.sub_(largest).exp_()
    log_sum = shifted.sum(1).log_().add_(largest[:, 0])
    if combine is not None:
        log_sum = combine(log_sum)
    loss = torch.where(is_here, (log_sum - label_logits) * weights, 0).sum()
    gradient = shifted.mul_(((largest[:, 0] - log_sum).exp_() * weights)[:, None])
    at_label = -(weights * is_here)[:, None]
    if torch.compiler.is_compiling():  # a comparison fuses with the cast, where a scatter would store fp32 first
        gradient += torch.where(torch.arange(logits.shape[1], device=logits.device) == columns, at_label, 0)
    else:
        gradient.scatter_add_(1, columns, at_label)
    return loss, gradient.to(logits.dtype)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        weights: Tensor,
        combine: CombineVocabulary | None,
        training: bool,
        compiled: bool,
    ) -> Tensor:
        vocab, dtype = len(weight), product_dtype(hidden)
        padding = 0 if hidden.is_cpu else -vocab % _ALIGNMENT
        table = functional.pad(weight, (0, 0, 0, padding)) if padding else weight.to(dtype)
        if padding:
            labels = labels.masked_fill(labels >= vocab, -1)
        softmax = torch.compile(_loss_and_logit_gradient, dynamic=False) if compiled else _loss_and_logit_gradient
        total = torch.zeros((), device=hidden.device)
        if training:
            grad_hidden, grad_weight = torch.empty_like(hidden), torch.zeros_like(table, dtype=torch.float32)
        chunk_tokens = loss_chunk_tokens(len(hidden), hidden.is_cpu)
        for start in range(0, len(hidden), chunk_tokens):
            rows = slice(start, start + chunk_tokens)
            x = hidden[rows].to(dtype)
            logits = x @ table.T  # (chunk, vocab)
            if padding:
                logits[:, vocab:] = -torch.inf
            loss, grad_logits = softmax(logits, labels[rows], weights[rows], combine)
            del logits
            total += loss
            if training:
                grad_hidden[rows] = grad_logits @ table
                if dtype == torch.float32:
                    grad_weight.addmm_(grad_logits.T, x)
                else:
                    grad_weight += grad_logits.T @ x
            del grad_logits
        if training:
            ctx.gradients = grad_hidden, grad_weight[:vocab].to(weight.dtype)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients
        return grad_hidden.mul_(grad), grad_weight.mul_(grad), None, None, None, None, None


def output_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    weights: Tensor,
    combine: CombineVocabulary | None = None,
    compiled: bool = False,
) -> Tensor:
    """The weighted sum of the tokens' cross-entropies.

    hidden: (tokens, width); weight: (vocab, width); labels and weights: (tokens,).
    """
    return _ChunkedLoss.apply(hidden, weight, labels, weights, combine, torch.is_grad_enabled(), compiled)


@torch.no_grad()
def draw_labels(hidden: Tensor, weight: Tensor, keys: Tensor, first_id: int = 0) -> tuple[Tensor, Tensor]:
    """A draw from each token's softmax: the id whose logit plus Gumbel noise is largest. Returns that sum and the id.

    The noise follows from the token's key and the id, so the parts of a vocabulary can draw apart and then compare.
    Unlike a draw along the cumulative sum, rounding hardly ever changes its result.
    """
    table = weight.to(product_dtype(hidden))
    ids = scramble(torch.arange(first_id, first_id + len(weight), dtype=torch.int32, device=hidden.device))
    chunk_tokens = max(1, loss_chunk_tokens(len(hidden), hidden.is_cpu) // 8)  # to need less memory than the loss
    best = []
    for x, of_chunk in zip(hidden.split(chunk_tokens), keys.split(chunk_tokens), strict=True):
        uniform = (scramble(of_chunk[:, None] + ids) & 0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31)
        noise = uniform.neg_().log1p_().neg_().log_().neg_()  # the upper tail comes from the precise, small floats
        best.append(noise.add_(x.to(table.dtype) @ table.T).max(1))
    return torch.cat([one.values for one in best]), torch.cat([one.indices for one in best]) + first_id
