"""The scan of `scan.py` in plain PyTorch, in fp32.

Inside a chunk the recurrence is attention. With a row for each token, and S the state before the chunk:

    writes = beta x V                                                   or, under the delta rule:
    writes = inverse(I + beta x overlaps) @ (beta x V - erasers @ S)
    outputs = readers @ S + scores @ writes
    S = from_start[last] x S + writers^T @ writes

`decays[i, j]` is the share of token j's write that is left at token i, and is 0 for a later token or another document.
`from_start` is the share of S that is left at each token, and `to_end` that of each write at the chunk's last token.
The other factors are the queries and the keys, weighted with those:

    scores = Q K^T x decays        overlaps = K K^T x decays, below the diagonal
    readers = from_start x Q       writers = to_end x K       erasers = beta x from_start x K

Only S must go from one chunk to the next. All else is done for a *span* of a few chunks at once, which is few enough to
stay in a CPU's cache. A span's tensors are (chunks, batch, key heads, heads of a key head, tokens, channels). Queries
and keys have 1 in the fourth place, so they broadcast over the heads that share them.
"""

import math
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.architecture.kernels import SCAN_CHUNK

_SPAN_MATRICES = 64  # a span has about this many chunks of single heads
# A share below e^-40 counts as 0. Products of smaller ones would be denormal numbers, on which a CPU is slow.
_LEAST_LOG_SHARE = -40.0
_SHARING_HEADS = 3  # the dim of a span's tensors that counts the heads of a key head


class _Operands(NamedTuple):
    """The scan's five tensors, or their gradients, with the tokens and then the channels as their last two dims."""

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


class _Place(NamedTuple):
    """The position and the length of a span in the sequences."""

    start: int
    num_chunks: int
    chunk_tokens: int

    def of(self, x: Tensor) -> Tensor:
        """View the span's rows of (..., seq, channels) as (chunks, ..., tokens, channels)."""
        rows = x.narrow(-2, self.start, self.num_chunks * self.chunk_tokens)
        return rows.unflatten(-2, (self.num_chunks, -1)).movedim(-3, 0)

    def squares_of(self, inverses: Tensor) -> Tensor:
        """View the span's inverse matrices. Those of a short chunk do not fill their rows."""
        return self.of(inverses)[..., : self.chunk_tokens]


def _places(value: Tensor) -> list[_Place]:
    """Cut the sequences of (batch, seq, heads, channels) into spans. A short last chunk is a span of its own."""
    batch, seq_len, heads, _ = value.shape
    whole_chunks, rest = divmod(seq_len, SCAN_CHUNK)
    span_chunks = max(1, _SPAN_MATRICES // (batch * heads))
    places = [
        _Place(start=first * SCAN_CHUNK, num_chunks=min(span_chunks, whole_chunks - first), chunk_tokens=SCAN_CHUNK)
        for first in range(0, whole_chunks, span_chunks)
    ]
    if rest:
        places.append(_Place(start=seq_len - rest, num_chunks=1, chunk_tokens=rest))
    return places


def _loaded(x: Tensor) -> Tensor:
    """Return a contiguous copy in fp32."""
    return x.new_empty(x.shape, dtype=torch.float32).copy_(x)


def _shares(log_shares: Tensor) -> Tensor:
    """Turn logarithms into shares, in place. They are clamped first, since a CPU's exponential is slow to underflow."""
    shares = log_shares.clamp_(min=_LEAST_LOG_SHARE - 1).exp_()
    return functional.threshold(shares, math.exp(_LEAST_LOG_SHARE), 0, inplace=True)


def _row_dots(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(-1, keepdim=True)


def _over_sharing_heads(x: Tensor) -> Tensor:
    """Add up the terms of a gradient that the heads of one key head give."""
    return x.sum(_SHARING_HEADS, keepdim=True)


def _add_product(total: Tensor, left: Tensor, right: Tensor, alpha: float = 1.0) -> Tensor:
    """Add `alpha x left @ right` to a contiguous `total`, in place."""
    total.flatten(0, -3).baddbmm_(left.flatten(0, -3), right.flatten(0, -3), alpha=alpha)
    return total


class _Span:
    """A few consecutive chunks of every sequence, with the factors that do not depend on the state."""

    def __init__(self, operands: _Operands, offsets: Tensor | None, place: _Place) -> None:
        self._unloaded_query = place.of(operands.query)
        self.key = _loaded(place.of(operands.key))
        self.value = _loaded(place.of(operands.value))
        self.beta = _loaded(place.of(operands.beta))

        # Large sums may differ by little, so they are subtracted in fp64. Nor then does one document round the next.
        self._summed = place.of(operands.log_decay).cumsum(-2, dtype=torch.float64)
        index = torch.arange(place.chunk_tokens, device=self.key.device)[:, None]
        self._is_unseen = index < index.T  # (tokens, tokens): whether token i does not see token j
        log_from_start = self._summed.float()
        if offsets is not None:
            # Where each token's document begins, counted from its chunk's first token. It may be negative.
            begins = index - place.of(offsets[:, None, None, :, None])
            self._is_unseen = self._is_unseen | (begins > index.T)
            log_from_start.masked_fill_(begins >= 0, -torch.inf)
        self.from_start = _shares(log_from_start)
        self.carried = self.from_start[..., -1:, :]  # the share of S that outlasts its chunk
        log_to_end = (self._summed[..., -1:, :] - self._summed).float()
        self.to_end = _shares(log_to_end.masked_fill_(self._is_unseen[..., -1, :, None], -torch.inf))
        self.writers = self.to_end * self.key

    @cached_property
    def query(self) -> Tensor:
        return _loaded(self._unloaded_query)

    @cached_property
    def decays(self) -> Tensor:
        return _shares((self._summed - self._summed.mT).float().masked_fill_(self._is_unseen, -torch.inf))

    @cached_property
    def scores(self) -> Tensor:
        return self.decays * (self.query @ self.key.mT)

    @cached_property
    def overlaps(self) -> Tensor:
        return self.decays * (self.key @ self.key.mT).tril_(-1)

    @cached_property
    def readers(self) -> Tensor:
        return self.from_start * self.query

    @cached_property
    def erasers(self) -> Tensor:
        return (self.beta * self.from_start) * self.key

    def inverses(self) -> Tensor:
        """Solve the delta rule's triangular systems, in which each write corrects the earlier ones of its chunk."""
        system = self.beta * self.overlaps
        identity = torch.eye(system.shape[-1], device=system.device)
        # LAPACK reads and writes by columns, so the transposed system needs no copy.
        return torch.linalg.solve_triangular(system.mT, identity, upper=True, unitriangular=True).mT

    def advance(self, state: Tensor, inverses: Tensor | None) -> tuple[Tensor, Tensor]:
        """Take a state through the chunks. Return the states before each and after the last, and the writes.

        `inverses` is None without the delta rule.
        """
        writes = self.beta * self.value
        states = state.new_empty(len(writes) + 1, *state.shape)
        states[0] = state
        for chunk, chunk_writes in enumerate(writes):
            state = states[chunk]
            if inverses is not None:
                errors = _add_product(chunk_writes, self.erasers[chunk], state, alpha=-1)
                chunk_writes.copy_(inverses[chunk] @ errors)
            left = torch.mul(state, self.carried[chunk], out=states[chunk + 1])
            _add_product(left, self.writers[chunk].mT, chunk_writes)
        return states, writes

    def outputs(self, states: Tensor, writes: Tensor) -> Tensor:
        return _add_product(self.readers @ states[:-1], self.scores, writes)

    def retreat(self, grad_state: Tensor, grad: Tensor, inverses: Tensor | None) -> tuple[Tensor, Tensor]:
        """Take the gradient of the last state back through the chunks, with `grad` for that of the outputs.

        Return the gradients of all the states of `advance`, and of beta x V.
        """
        grad_weighted = self.scores.mT @ grad
        grad_states = grad_state.new_empty(len(grad) + 1, *grad_state.shape)
        torch.matmul(self.readers.mT, grad, out=grad_states[:-1])
        grad_states[-1] = grad_state
        for chunk in reversed(range(len(grad))):
            grad_next = grad_states[chunk + 1]
            grad_state = grad_states[chunk].addcmul_(grad_next, self.carried[chunk])
            grad_writes = _add_product(grad_weighted[chunk], self.writers[chunk], grad_next)
            if inverses is not None:
                grad_writes.copy_(inverses[chunk].mT @ grad_writes)
                _add_product(grad_state, self.erasers[chunk].mT, grad_writes, alpha=-1)
        return grad_states, grad_weighted

    def gradients(
        self, states: Tensor, writes: Tensor, grad: Tensor, grad_states: Tensor, grad_weighted: Tensor, is_delta: bool
    ) -> _Operands:
        """Return the gradients of the span's operands, from the results of `advance` and of `retreat`.

        Every share is the exponential of a running sum of `log_decay`, or of a difference of two. So a sum's gradient
        is that of each product in which it stands, times that product. A token's own write has not decayed, and its two
        terms would only leave their rounding, so they are left out.
        """
        states = states[:-1]
        grad_next_states = grad_states[1:]
        grad_beta = _row_dots(grad_weighted, self.value)

        grad_readers = grad @ states.mT
        grad_summed = _row_dots(self.readers, grad_readers)
        grad_query = _over_sharing_heads(grad_readers.mul_(self.from_start))

        grad_writers = writes @ grad_next_states.mT
        grad_log_to_end = _row_dots(self.writers, grad_writers)[..., :-1, :]
        grad_log_carried = self.carried * (grad_next_states * states).sum((-2, -1), keepdim=True)
        grad_summed[..., :-1, :] -= grad_log_to_end
        grad_summed[..., -1:, :] += grad_log_to_end.sum(-2, keepdim=True) + grad_log_carried
        grad_key_by_head = grad_writers.mul_(self.to_end)

        grad_scores = grad @ writes.mT
        grad_log_decays = (grad_scores * self.scores).tril_(-1)
        grad_products = _over_sharing_heads(grad_scores.mul_(self.decays))  # of Q K^T
        grad_query = _add_product(grad_query, grad_products, self.key)
        grad_key = grad_products.mT @ self.query

        if is_delta:  # the writes fall with the erasers and the overlaps, so these two gradients are negated
            against_erasers = grad_weighted @ states.mT
            grad_key_by_head.addcmul_(against_erasers, self.beta * self.from_start, value=-1)
            by_erasers = self.from_start * _row_dots(against_erasers, self.key)
            grad_summed -= self.beta * by_erasers

            against_system = (grad_weighted @ writes.mT).tril_(-1)
            by_overlaps = against_system * self.overlaps
            grad_log_decays.addcmul_(by_overlaps, self.beta, value=-1)
            grad_beta -= by_erasers + by_overlaps.sum(-1, keepdim=True)
            against_products = _over_sharing_heads(against_system.mul_(self.beta).mul_(self.decays))  # of K K^T
            grad_key = _add_product(grad_key, against_products + against_products.mT, self.key, alpha=-1)

        grad_summed += (grad_log_decays.sum(-1) - grad_log_decays.sum(-2))[..., None]
        return _Operands(
            query=grad_query,
            key=grad_key.add_(_over_sharing_heads(grad_key_by_head)),
            value=grad_weighted.mul_(self.beta),
            log_decay=grad_summed.flip(-2).cumsum(-2).flip(-2),
            beta=grad_beta,
        )


def _empty_state(operands: _Operands) -> Tensor:
    value = operands.value
    return value.new_zeros(*value.shape[:3], operands.key.shape[-1], value.shape[-1], dtype=torch.float32)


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
    key_heads = key.shape[2]
    operands = _Operands.viewing(query, key, value, log_decay, beta)
    output = value.new_empty(value.shape)
    all_inverses = value.new_empty(*value.shape[:3], SCAN_CHUNK if uses_delta_rule else 0)

    state = _empty_state(operands)
    for place in _places(value):
        span = _Span(operands, offsets, place)
        inverses = None
        if uses_delta_rule:
            inverses = span.inverses()
            place.squares_of(_by_head(all_inverses, key_heads)).copy_(inverses)
        states, writes = span.advance(state, inverses)
        place.of(_by_head(output, key_heads)).copy_(span.outputs(states, writes))
        state = states[-1]
    return output, all_inverses


def backward(
    grad: Tensor,
    all_inverses: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    offsets: Tensor | None,
    uses_delta_rule: bool,
) -> list[Tensor]:
    """Return the gradients of the query, the key, the value, the log decay and beta."""
    key_heads = key.shape[2]
    operands = _Operands.viewing(query, key, value, log_decay, beta)
    gradients = [x.new_empty(x.shape) for x in (query, key, value, log_decay, beta)]

    def inverses_at(place: _Place) -> Tensor | None:
        return _loaded(place.squares_of(_by_head(all_inverses, key_heads))) if uses_delta_rule else None

    history = []  # for each span: its place, its states and its writes
    state = _empty_state(operands)
    for place in _places(value):
        states, writes = _Span(operands, offsets, place).advance(state, inverses_at(place))
        history.append((place, states, writes))
        state = states[-1]

    grad_state = _empty_state(operands)
    targets = _Operands.viewing(*gradients)
    while history:
        place, states, writes = history.pop()
        span = _Span(operands, offsets, place)
        grad_outputs = _loaded(place.of(_by_head(grad, key_heads)))
        grad_states, grad_weighted = span.retreat(grad_state, grad_outputs, inverses_at(place))
        of_span = span.gradients(states, writes, grad_outputs, grad_states, grad_weighted, uses_delta_rule)
        for target, gradient in zip(targets, of_span, strict=True):
            place.of(target).copy_(gradient)
        grad_state = grad_states[0]
    return gradients
