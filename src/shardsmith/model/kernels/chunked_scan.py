"""The scan of `scan.py` in plain PyTorch, one chunk at a time, in fp32.

Inside a chunk the recurrence is attention. With a row for each token, and S the state before the chunk:

    writes = beta x values                                              or, under the delta rule:
    writes = inverse(I + beta x lower(K K^T x decays)) @ (beta x (values - from_start x K @ S))
    outputs = from_start x Q @ S + (Q K^T x decays) @ writes
    S = from_start[last] x S + K^T @ (to_end x writes)

`decays[i, j]` is the share of token j's write that is left at token i, and is 0 for a later token or another document.
`from_start` is the share of S that is left at each token, and `to_end` that of each write at the chunk's last token.

A chunk's tensors are (batch, key heads, heads of a key head, tokens, channels). Queries and keys have 1 in the third
place, so they broadcast over the heads that share them. Working on one chunk at a time keeps them in a CPU's cache.
"""

from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.architecture.kernels import SCAN_CHUNK

# A share below e^-40 counts as 0. Products of smaller ones would be denormal numbers, on which a CPU is slow.
_LEAST_LOG_SHARE = -40.0


class _Operands(NamedTuple):
    """The scan's five tensors, or their gradients, as (batch, key heads, heads of a key head, seq, channels)."""

    query: Tensor
    key: Tensor
    value: Tensor
    log_decay: Tensor  # this and beta have one channel
    beta: Tensor

    @classmethod
    def viewing(cls, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor) -> "_Operands":
        """Make views of tensors that are laid out as `scan` takes them."""
        tensors = (query, key, value, log_decay[..., None], beta[..., None])
        return cls(*(_by_head(x, key.shape[2]) for x in tensors))


def _by_head(x: Tensor, key_heads: int) -> Tensor:
    """View (batch, seq, heads, channels) as (batch, key heads, heads of a key head, seq, channels)."""
    return x.unflatten(2, (key_heads, -1)).permute(0, 2, 3, 1, 4)


def _load(x: Tensor, tokens: slice) -> Tensor:
    """Return a chunk's rows, contiguous and in fp32.

    They must not be changed, since they may be the rows themselves.
    """
    return x[..., tokens, :].contiguous().float()


def _shares(log_shares: Tensor) -> Tensor:
    """Turn logarithms into shares, in place."""
    return functional.threshold_(log_shares, _LEAST_LOG_SHARE, -torch.inf).exp_()


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> Tensor:
    """Add `alpha x left @ right` to a contiguous `total` in place. The factors broadcast over its heads."""
    left, right = (x.expand((*total.shape[:3], -1, -1)).flatten(0, 2) for x in (left, right))
    total.flatten(0, 2).baddbmm_(left, right, alpha=alpha)
    return total


class _Chunk:
    """Some consecutive tokens of every sequence, with the factors that do not depend on the state."""

    def __init__(self, operands: _Operands, offsets: Tensor | None, tokens: slice) -> None:
        self.tokens = tokens
        self._operands = operands
        self.key = _load(operands.key, tokens)
        self.value = _load(operands.value, tokens)
        self.beta = _load(operands.beta, tokens)

        # The sums are exact in fp64, so that no document's decays round those of the next.
        summed = operands.log_decay[..., tokens, :].cumsum(-2, dtype=torch.float64)
        index = torch.arange(summed.shape[-2], device=summed.device)[:, None]
        self._is_unseen = index < index.T  # (tokens, tokens): whether token i does not see token j
        log_from_start = summed.float()
        if offsets is not None:
            # (batch, 1, 1, tokens, 1): where each token's document begins. It is negative before this chunk.
            begins = index - offsets[:, None, None, tokens, None]
            self._is_unseen = self._is_unseen | (begins > index.T)
            log_from_start.masked_fill_(begins >= 0, -torch.inf)
            summed = summed - summed.gather(-2, begins.clamp(min=0).expand_as(summed))
        self._summed = summed  # large sums differ by little, so they are subtracted before they are rounded
        self.from_start = _shares(log_from_start)
        log_to_end = (summed[..., -1:, :] - summed).float()
        self.to_end = _shares(log_to_end.masked_fill_(self._is_unseen[..., -1, :, None], -torch.inf))

    @cached_property
    def query(self) -> Tensor:
        return _load(self._operands.query, self.tokens)

    @cached_property
    def decays(self) -> Tensor:
        return _shares((self._summed - self._summed.mT).float().masked_fill_(self._is_unseen, -torch.inf))

    @cached_property
    def scores(self) -> Tensor:
        """How much of each token's write each query reads."""
        return (self.query @ self.key.mT) * self.decays

    @cached_property
    def overlaps(self) -> Tensor:
        """How much of each earlier token's write each key reads."""
        return (self.key @ self.key.mT).tril_(-1) * self.decays

    def inverse(self) -> Tensor:
        """Solve the delta rule's triangular system, in which each write corrects the earlier ones of the chunk."""
        system = self.beta * self.overlaps
        identity = torch.eye(system.shape[-1], device=system.device)
        # LAPACK reads and writes by columns, so the transposed system needs no copy.
        return torch.linalg.solve_triangular(system.mT, identity, upper=True, unitriangular=True).mT

    def errors(self, state: Tensor) -> Tensor:
        """Return what the values differ by from those that the state holds under their keys."""
        return torch.addcmul(self.value, self.from_start, self.key @ state, value=-1)

    def writes(self, state: Tensor, inverse: Tensor | None) -> Tensor:
        """Return what each token adds to the state under its key. `inverse` is None without the delta rule."""
        if inverse is None:
            return self.beta * self.value
        return inverse @ self.errors(state).mul_(self.beta)

    def outputs(self, state: Tensor, writes: Tensor) -> Tensor:
        return _add_product((self.query @ state).mul_(self.from_start), self.scores, writes)

    def next_state(self, state: Tensor, writes: Tensor) -> Tensor:
        return _add_product(state * self.from_start[..., -1:, :], self.key.mT, self.to_end * writes)

    def gradients(
        self, state: Tensor, writes: Tensor, inverse: Tensor | None, grad: Tensor, grad_next_state: Tensor
    ) -> tuple[_Operands, Tensor]:
        """Return the gradients of the chunk's operands and of its first state, from those of its two results.

        Every decay is the exponential of a running sum of `log_decay`, or of a difference of two. So a sum's gradient
        is that of each product in which it stands, times that product.
        """
        # Through the outputs.
        grad_reads = self.from_start * grad
        grad_query = grad_reads @ state.mT
        grad_summed = _row_dots(self.query, grad_query)
        grad_scores = grad @ writes.mT
        grad_log_decays = (grad_scores * self.scores).tril_(-1)  # the diagonal would cancel, and leave its rounding
        grad_products = grad_scores.mul_(self.decays).sum(2, keepdim=True)  # of Q K^T, which a key head has once
        grad_query = _add_product(grad_query.sum(2, keepdim=True), grad_products, self.key)

        # Through the next state.
        grad_key = (self.to_end * writes) @ grad_next_state.mT
        grad_log_to_end = _row_dots(self.key, grad_key)
        grad_log_to_end[..., -1, :] = 0  # likewise: the last token's write has not decayed
        grad_state = grad_next_state.mul(self.from_start[..., -1:, :])
        grad_summed -= grad_log_to_end
        grad_summed[..., -1:, :] += (grad_log_to_end.sum(-2) + (grad_state * state).sum((-2, -1))[..., None])[..., None]
        grad_state = _add_product(grad_state, self.query.mT, grad_reads)
        grad_writes = _add_product((self.key @ grad_next_state).mul_(self.to_end), self.scores.mT, grad)

        # Through the writes.
        if inverse is None:
            grad_beta = _row_dots(grad_writes, self.value)
            grad_value = grad_writes.mul_(self.beta)
            grad_key = grad_key.sum(2, keepdim=True)
        else:
            grad_weighted = inverse.mT @ grad_writes  # of beta x errors
            grad_system = (grad_weighted @ writes.mT).tril_(-1).neg_()
            by_overlaps = grad_system * self.overlaps
            grad_beta = _row_dots(grad_weighted, self.errors(state)) + by_overlaps.sum(-1, keepdim=True)
            grad_log_decays.addcmul_(by_overlaps, self.beta)
            grad_value = grad_weighted.mul_(self.beta)

            grad_held = self.from_start * grad_value  # negated, of the values that the state holds under the keys
            grad_state = _add_product(grad_state, self.key.mT, grad_held, alpha=-1)
            by_held = grad_held @ state.mT
            grad_summed -= _row_dots(self.key, by_held)
            grad_overlaps = grad_system.mul_(self.beta).mul_(self.decays).sum(2, keepdim=True)  # of K K^T
            grad_key = grad_key.sub_(by_held).sum(2, keepdim=True)
            grad_key = _add_product(grad_key, grad_overlaps + grad_overlaps.mT, self.key)
        grad_key = _add_product(grad_key, grad_products.mT, self.query)

        grad_summed += (grad_log_decays.sum(-1) - grad_log_decays.sum(-2))[..., None]
        grad_log_decay = grad_summed.flip(-2).cumsum(-2).flip(-2)
        return _Operands(grad_query, grad_key, grad_value, grad_log_decay, grad_beta), grad_state


def _chunks(seq_len: int) -> list[slice]:
    """Cut a sequence into chunks. The last may be shorter."""
    return [slice(start, min(start + SCAN_CHUNK, seq_len)) for start in range(0, seq_len, SCAN_CHUNK)]


def _empty_state(operands: _Operands) -> Tensor:
    value = operands.value
    return value.new_zeros(*value.shape[:3], operands.key.shape[-1], value.shape[-1], dtype=torch.float32)


def _square(inverses: Tensor, tokens: slice) -> Tensor:
    """Return the view of all chunks' inverse matrices that holds one chunk's."""
    return inverses[..., tokens, : tokens.stop - tokens.start]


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
    _, seq_len, key_heads, _ = key.shape
    operands = _Operands.viewing(query, key, value, log_decay, beta)
    output = value.new_empty(value.shape)
    inverses = value.new_empty(*value.shape[:3], SCAN_CHUNK if uses_delta_rule else 0)

    state = _empty_state(operands)
    for tokens in _chunks(seq_len):
        chunk = _Chunk(operands, offsets, tokens)
        inverse = None
        if uses_delta_rule:
            inverse = chunk.inverse()
            _square(_by_head(inverses, key_heads), tokens).copy_(inverse)
        writes = chunk.writes(state, inverse)
        _by_head(output, key_heads)[..., tokens, :] = chunk.outputs(state, writes)
        state = chunk.next_state(state, writes)
    return output, inverses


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
    _, seq_len, key_heads, _ = key.shape
    operands = _Operands.viewing(query, key, value, log_decay, beta)
    gradients = [x.new_empty(x.shape) for x in (query, key, value, log_decay, beta)]

    def inverse_of(tokens: slice) -> Tensor | None:
        return _square(_by_head(inverses, key_heads), tokens).contiguous().float() if uses_delta_rule else None

    history = []  # for each chunk: its tokens, the state before it, and its writes
    state = _empty_state(operands)
    for tokens in _chunks(seq_len):
        chunk = _Chunk(operands, offsets, tokens)
        writes = chunk.writes(state, inverse_of(tokens))
        history.append((tokens, state, writes))
        state = chunk.next_state(state, writes)

    grad_state = _empty_state(operands)
    targets = _Operands.viewing(*gradients)
    while history:
        tokens, state, writes = history.pop()
        grad_output = _load(_by_head(grad, key_heads), tokens)
        chunk = _Chunk(operands, offsets, tokens)
        of_chunk, grad_state = chunk.gradients(state, writes, inverse_of(tokens), grad_output, grad_state)
        for target, gradient in zip(targets, of_chunk, strict=True):
            target[..., tokens, :] = gradient
    return gradients
