"""The output layer and cross-entropy as one function, a chunk of tokens at a time.

Each chunk's gradients are computed while its logits exist, so they are never kept, and never computed twice.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.architecture.kernels import loss_chunk_tokens
from shardsmith.devices.kernels import kernels_for, on_cpu
from shardsmith.model.kernels.matmul import matmul_dtype
from shardsmith.model.kernels.pointwise import add_widened, scramble

# Where the weight is only some of the vocabulary's rows: each token's log-sum-exp over them -> over all rows.
CombineVocabulary = Callable[[Tensor], Tensor]

_ALIGNMENT = 8  # tensor cores need rows of a multiple of 16 bytes
_CACHED_LOGITS = 2**18  # in fp32 they fit a core's own cache; measured


def _locate(labels: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """A label outside the columns belongs to another part of the vocabulary. Both results are (tokens, 1)."""
    columns = labels.clamp(0, vocab - 1)
    return columns[:, None], (columns == labels)[:, None]


def _with_z_loss(factor: Tensor, log_sum: Tensor, z_loss: float) -> Tensor:
    """The gradient of z_loss x log_sum^2 is the softmax times 2 x z_loss x log_sum, so it only scales that term."""
    return factor * (1 + 2 * z_loss * log_sum) if z_loss else factor


def _cross_entropy_to_compile(
    logits: Tensor, labels: Tensor, weights: Tensor, combine: CombineVocabulary | None, z_loss: float
) -> tuple[Tensor, Tensor]:
    """The loss, and the logits' gradient. A comparison fuses with the cast, where a scatter would store fp32 first."""
    columns, is_here = _locate(labels, logits.shape[1])
    wide, weights = logits.float(), weights[:, None]
    log_sum = wide.logsumexp(1, keepdim=True)
    if combine is not None:
        log_sum = combine(log_sum)
    is_label = (torch.arange(logits.shape[1], device=logits.device) == columns) & is_here
    gradient = (_with_z_loss((wide - log_sum).exp(), log_sum, z_loss) - is_label.float()) * weights
    loss = torch.where(is_here, (log_sum - logits.gather(1, columns).float()) * weights, 0).sum()
    return loss, gradient.to(logits.dtype)


def _cross_entropy_in_place(
    logits: Tensor, labels: Tensor, weights: Tensor, combine: CombineVocabulary | None, z_loss: float
) -> tuple[Tensor, Tensor]:
    """The same, for running eagerly: the gradient replaces the logits, and only a block of rows is ever in fp32."""
    columns, is_here = _locate(labels, logits.shape[1])
    label_logits, weights = logits.gather(1, columns).float(), weights[:, None]
    largest, likeliest = torch.empty(2, len(logits), 1, device=logits.device)
    rows = max(1, _CACHED_LOGITS // logits.shape[1]) if on_cpu(logits) else -(-len(logits) // 4)
    blocks = (x.split(rows) for x in (logits, weights, largest, likeliest))
    for block, its_weights, its_largest, its_likeliest in zip(*blocks, strict=True):
        wide = block.float()
        torch.amax(wide, 1, keepdim=True, out=its_largest)
        torch.amax(torch.softmax(wide, 1, out=wide), 1, keepdim=True, out=its_likeliest)
        if z_loss and combine is None:
            its_weights = _with_z_loss(its_weights, its_largest - its_likeliest.log(), z_loss)
        block.copy_(wide.mul_(its_weights))
    log_sum = own_log_sum = largest - likeliest.log()
    if combine is not None:
        log_sum = combine(own_log_sum)
        logits.mul_(_with_z_loss((own_log_sum - log_sum).exp_(), log_sum, z_loss).to(logits.dtype))
    log_likelihood = label_logits - log_sum
    at_labels = ((_with_z_loss(log_likelihood.exp(), log_sum, z_loss) - is_here.float()) * weights).to(logits.dtype)
    logits[torch.arange(len(logits), device=logits.device)[:, None], columns] = at_labels  # a scatter would copy all
    return -torch.where(is_here, log_likelihood * weights, 0).sum(), logits


@cache
def _compiled_cross_entropy() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_cross_entropy_to_compile, dynamic=False)


def _add_weight_gradient(total: Tensor | None, grad_logits: Tensor, x: Tensor, is_only_chunk: bool) -> Tensor:
    """Add one chunk's term to the table's gradient. A sum of several terms is in fp32."""
    if is_only_chunk:
        return grad_logits.T @ x
    if x.dtype == torch.float32:
        return grad_logits.T @ x if total is None else total.addmm_(grad_logits.T, x)
    if kernels_for(x).matmul_into_fp32:
        if total is None:
            return torch.mm(grad_logits.T, x, out_dtype=torch.float32)
        return torch.addmm(total, grad_logits.T, x, out_dtype=torch.float32, out=total)
    if total is None:
        return (grad_logits.T @ x).float()
    add_widened(total, grad_logits.T @ x)
    return total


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
        z_loss: float,
    ) -> Tensor:
        vocab, dtype = len(weight), matmul_dtype(hidden)
        padding = 0 if on_cpu(hidden) else -vocab % _ALIGNMENT
        table = functional.pad(weight, (0, 0, 0, padding)) if padding else weight.to(dtype)
        if padding:
            labels = labels.masked_fill(labels >= vocab, -1)
        cross_entropy = _compiled_cross_entropy() if compiled else _cross_entropy_in_place
        total, grad_weight = torch.zeros((), device=hidden.device), None
        grad_hidden = torch.empty_like(hidden) if training else hidden
        chunk_tokens = loss_chunk_tokens(len(hidden), hidden.shape[1], on_cpu(hidden))
        for start in range(0, len(hidden), chunk_tokens):
            rows = slice(start, start + chunk_tokens)
            x = hidden[rows].to(dtype)
            logits = x @ table.T  # (chunk, vocab)
            if padding:
                logits[:, vocab:] = -torch.inf
            loss, grad_logits = cross_entropy(logits, labels[rows], weights[rows], combine, z_loss)
            del logits
            total += loss
            if training:
                grad_hidden[rows] = grad_logits @ table
                grad_weight = _add_weight_gradient(grad_weight, grad_logits, x, is_only_chunk=len(x) == len(hidden))
            del grad_logits
        if grad_weight is not None:
            ctx.gradients = grad_hidden, grad_weight[:vocab].to(weight.dtype)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients
        return grad_hidden.mul_(grad), grad_weight.mul_(grad), None, None, None, None, None, None


def output_loss(
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    weights: Tensor,
    combine: CombineVocabulary | None = None,
    compiled: bool = False,
    z_loss: float = 0.0,
) -> Tensor:
    """The weighted sum of the tokens' cross-entropies. Its gradient is as if each had `z_loss` x log-sum-exp^2 added.

    hidden: (tokens, width); weight: (vocab, width); labels and weights: (tokens,).
    """
    return _ChunkedLoss.apply(hidden, weight, labels, weights, combine, torch.is_grad_enabled(), compiled, z_loss)


@torch.no_grad()
def draw_labels(hidden: Tensor, weight: Tensor, keys: Tensor, first_id: int = 0) -> tuple[Tensor, Tensor]:
    """A draw from each token's softmax: the id whose logit plus Gumbel noise is largest. Returns that sum and the id.

    The noise follows from the token's key and the id, so the parts of a vocabulary can draw apart and then compare.
    Unlike a draw along the cumulative sum, rounding hardly ever changes its result.
    """
    table = weight.to(matmul_dtype(hidden))
    ids = scramble(torch.arange(first_id, first_id + len(weight), dtype=torch.int32, device=hidden.device))
    chunk_tokens = max(
        1, loss_chunk_tokens(len(hidden), hidden.shape[1], on_cpu(hidden)) // 16
    )  # to need less memory than the loss
    best = []
    for x, of_chunk in zip(hidden.split(chunk_tokens), keys.split(chunk_tokens), strict=True):
        uniform = (scramble(of_chunk[:, None] + ids) & 0x7FFFFFFF).float().add_(0.5).mul_(2.0**-31)
        noise = uniform.neg_().log1p_().neg_().log_().neg_()  # the upper tail comes from the precise, small floats
        best.append(noise.add_(x.to(table.dtype) @ table.T).max(1))
    return torch.cat([one.values for one in best]), torch.cat([one.indices for one in best]) + first_id
