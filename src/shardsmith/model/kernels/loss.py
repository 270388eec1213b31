"""The output layer and cross-entropy as one function, a chunk of tokens at a time.

Each chunk's gradients are computed while its logits exist, so the logits are never saved, and never computed twice.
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
from shardsmith.model.kernels.pointwise import add_into_fp32, scramble

# Where a rank has only a part of the vocabulary, this turns each token's log-sum-exp over that part into the
# log-sum-exp over the whole vocabulary. Both are (tokens, 1).
CombineVocabulary = Callable[[Tensor], Tensor]

_VOCAB_ALIGNMENT = 8  # tensor cores need rows of a multiple of 16 bytes
_CPU_BLOCK_LOGITS = 2**18  # in fp32, this many fit a core's own cache; measured
_ACCELERATOR_BLOCKS = 4  # an accelerator widens a chunk's logits to fp32 in this many blocks
_DRAWS_PER_LOSS_CHUNK = 16  # labels are drawn in chunks this much smaller, to need less memory than the loss


def _locate_labels(labels: Tensor, vocab: int) -> tuple[Tensor, Tensor]:
    """Return each label's column of the logits, and whether the label is among them. Both are (tokens, 1).

    A label outside the columns belongs to another rank's part of the vocabulary, and gets the nearest column.
    """
    columns = labels.clamp(0, vocab - 1)
    return columns[:, None], (columns == labels)[:, None]


def _with_z_loss(softmax_term: Tensor, log_sum: Tensor, z_loss: float) -> Tensor:
    """Scale the softmax's term of the logits' gradient, or any factor of that term, to include the z-loss.

    The gradient of z_loss x log_sum^2 is the softmax times 2 x z_loss x log_sum, so it only scales that term.
    """
    if not z_loss:
        return softmax_term
    return softmax_term * (1 + 2 * z_loss * log_sum)


def _cross_entropy_to_compile(
    logits: Tensor, labels: Tensor, token_weights: Tensor, combine: CombineVocabulary | None, z_loss: float
) -> tuple[Tensor, Tensor]:
    """Return a chunk's weighted loss and the gradient of its logits, as formulas for the compiler to fuse.

    logits: (tokens, vocab); labels and token_weights: (tokens,).
    """
    columns, is_local = _locate_labels(labels, logits.shape[1])
    fp32_logits = logits.float()
    token_weights = token_weights[:, None]
    log_sum = fp32_logits.logsumexp(1, keepdim=True)  # (tokens, 1)
    if combine is not None:
        log_sum = combine(log_sum)

    # A comparison fuses with the cast, where a scatter would store fp32 first.
    is_label = (torch.arange(logits.shape[1], device=logits.device) == columns) & is_local
    probabilities = (fp32_logits - log_sum).exp()
    gradient = (_with_z_loss(probabilities, log_sum, z_loss) - is_label.float()) * token_weights

    token_losses = log_sum - logits.gather(1, columns).float()
    loss = torch.where(is_local, token_losses * token_weights, 0).sum()
    return loss, gradient.to(logits.dtype)


@cache
def _compiled_cross_entropy() -> Callable[..., tuple[Tensor, Tensor]]:
    return torch.compile(_cross_entropy_to_compile, dynamic=False)


def _block_rows(logits: Tensor) -> int:
    """Return how many rows of a chunk's logits are widened to fp32 at a time."""
    if on_cpu(logits):
        return max(1, _CPU_BLOCK_LOGITS // logits.shape[1])
    return -(-len(logits) // _ACCELERATOR_BLOCKS)


def _cross_entropy_in_place(
    logits: Tensor, labels: Tensor, token_weights: Tensor, combine: CombineVocabulary | None, z_loss: float
) -> tuple[Tensor, Tensor]:
    """Return a chunk's weighted loss and the gradient of its logits, for running eagerly.

    logits: (tokens, vocab); labels and token_weights: (tokens,). The gradient, (softmax - one-hot label) x weight,
    overwrites the logits, and only a block of rows is ever in fp32.
    """
    columns, is_local = _locate_labels(labels, logits.shape[1])
    label_logits = logits.gather(1, columns).float()
    token_weights = token_weights[:, None]

    # Replace the logits with their weighted softmax. A row's log-sum-exp is its largest logit less the log of its
    # largest probability, so only those two are noted. Each is (tokens, 1).
    max_logits, max_probabilities = torch.empty(2, len(logits), 1, device=logits.device)
    rows = _block_rows(logits)
    blocks = [x.split(rows) for x in (logits, token_weights, max_logits, max_probabilities)]
    for block, block_weights, max_logit, max_probability in zip(*blocks, strict=True):
        fp32_block = block.float()
        torch.amax(fp32_block, 1, keepdim=True, out=max_logit)
        torch.softmax(fp32_block, 1, out=fp32_block)
        torch.amax(fp32_block, 1, keepdim=True, out=max_probability)
        if z_loss and combine is None:
            block_weights = _with_z_loss(block_weights, max_logit - max_probability.log(), z_loss)
        block.copy_(fp32_block.mul_(block_weights))

    local_log_sum = max_logits - max_probabilities.log()
    if combine is None:
        log_sum = local_log_sum
    else:
        # That softmax was over this rank's part of the vocabulary. Scale it by the part's share of the whole.
        log_sum = combine(local_log_sum)
        local_share = (local_log_sum - log_sum).exp_()
        local_share = _with_z_loss(local_share, log_sum, z_loss)
        local_share = local_share.to(logits.dtype)
        logits.mul_(local_share)
        del local_share

    # Compute the gradient in the labels' columns afresh, in fp32. A scatter would copy all the logits to write it.
    log_likelihood = label_logits - log_sum
    label_gradient = _with_z_loss(log_likelihood.exp(), log_sum, z_loss) - is_local.float()
    label_gradient = label_gradient * token_weights
    label_gradient = label_gradient.to(logits.dtype)
    logits[torch.arange(len(logits), device=logits.device)[:, None], columns] = label_gradient

    loss = -torch.where(is_local, log_likelihood * token_weights, 0).sum()
    return loss, logits


def _add_weight_gradient(total: Tensor | None, grad_logits: Tensor, x: Tensor, is_only_chunk: bool) -> Tensor:
    """Add one chunk's term to the gradient of the output layer's weight, and return the new total.

    total: (vocab, width), or None for the first chunk; grad_logits: (chunk, vocab); x: (chunk, width). A sum of
    several terms is in fp32.
    """
    if is_only_chunk:
        return grad_logits.T @ x

    if x.dtype == torch.float32:
        if total is None:
            return grad_logits.T @ x
        return total.addmm_(grad_logits.T, x)

    if kernels_for(x).matmul_into_fp32:
        if total is None:
            return torch.mm(grad_logits.T, x, out_dtype=torch.float32)
        return torch.addmm(total, grad_logits.T, x, out_dtype=torch.float32, out=total)

    if total is None:
        return (grad_logits.T @ x).float()
    add_into_fp32(total, grad_logits.T @ x)
    return total


class _ChunkedLoss(torch.autograd.Function):
    """Computes the loss and both of its gradients in the forward pass. The backward pass only scales those."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        token_weights: Tensor,
        combine: CombineVocabulary | None,
        needs_gradients: bool,
        compiled: bool,
        z_loss: float,
    ) -> Tensor:
        vocab = len(weight)
        dtype = matmul_dtype(hidden)
        padding = 0 if on_cpu(hidden) else -vocab % _VOCAB_ALIGNMENT
        if padding:
            matrix = functional.pad(weight, (0, 0, 0, padding))
            labels = labels.masked_fill(labels >= vocab, -1)  # another rank's label must not fall into the padding
        else:
            matrix = weight.to(dtype)
        cross_entropy = _compiled_cross_entropy() if compiled else _cross_entropy_in_place

        total_loss = torch.zeros((), device=hidden.device)
        grad_weight = None
        grad_hidden = torch.empty_like(hidden) if needs_gradients else hidden  # without gradients it is not used
        chunk_tokens = loss_chunk_tokens(len(hidden), hidden.shape[1], on_cpu(hidden))
        for start in range(0, len(hidden), chunk_tokens):
            rows = slice(start, start + chunk_tokens)
            x = hidden[rows].to(dtype)
            logits = x @ matrix.T  # (chunk, vocab + padding)
            if padding:
                logits[:, vocab:] = -torch.inf
            loss, grad_logits = cross_entropy(logits, labels[rows], token_weights[rows], combine, z_loss)
            del logits
            total_loss += loss
            if needs_gradients:
                grad_hidden[rows] = grad_logits @ matrix
                grad_weight = _add_weight_gradient(grad_weight, grad_logits, x, is_only_chunk=len(x) == len(hidden))
            del grad_logits  # before the next chunk's logits are allocated

        if grad_weight is not None:
            ctx.gradients = (grad_hidden, grad_weight[:vocab].to(weight.dtype))
        return total_loss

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
    """Apply the output layer, and return the sum of the tokens' cross-entropies, each times its entry of `weights`.

    hidden: (tokens, width); weight: (vocab, width); labels and weights: (tokens,). The gradient is as if each token's
    loss had `z_loss` x log-sum-exp^2 added, but the returned value leaves that term out.
    """
    return _ChunkedLoss.apply(hidden, weight, labels, weights, combine, torch.is_grad_enabled(), compiled, z_loss)


def _gumbel_noise(token_keys: Tensor, id_keys: Tensor) -> Tensor:
    """Return noise that is a function of each pair of int32 keys: (tokens,) and (ids,) -> (tokens, ids), in fp32."""
    uniform = (scramble(token_keys[:, None] + id_keys) & 0x7FFFFFFF).float()  # 31 random bits
    uniform.add_(0.5).mul_(2.0**-31)  # between 0 and 1
    # -log(-log(1 - u)), in place. With 1 - u and not u, the upper tail comes from the precise, small floats.
    exponential = uniform.neg_().log1p_().neg_()
    return exponential.log_().neg_()


@torch.no_grad()
def draw_labels(hidden: Tensor, weight: Tensor, keys: Tensor, first_id: int = 0) -> tuple[Tensor, Tensor]:
    """Draw an id from each token's softmax: the id whose logit plus Gumbel noise is largest.

    hidden: (tokens, width); weight: (vocab, width), whose first row is `first_id`; keys: (tokens,). Returns the largest
    noisy logits and their ids, both (tokens,).

    The noise follows from the token's key and the id, so the parts of a vocabulary can draw apart and then compare.
    Unlike in a draw along the cumulative sum, rounding hardly ever changes the result.
    """
    matrix = weight.to(matmul_dtype(hidden))
    id_keys = scramble(torch.arange(first_id, first_id + len(weight), dtype=torch.int32, device=hidden.device))
    loss_tokens = loss_chunk_tokens(len(hidden), hidden.shape[1], on_cpu(hidden))
    chunk_tokens = max(1, loss_tokens // _DRAWS_PER_LOSS_CHUNK)

    maxima = []
    for x, token_keys in zip(hidden.split(chunk_tokens), keys.split(chunk_tokens), strict=True):
        noisy_logits = _gumbel_noise(token_keys, id_keys)
        noisy_logits.add_(x.to(matrix.dtype) @ matrix.T)
        maxima.append(noisy_logits.max(1))
    best_logits = torch.cat([maximum.values for maximum in maxima])
    best_ids = torch.cat([maximum.indices for maximum in maxima]) + first_id
    return best_logits, best_ids
