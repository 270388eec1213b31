"""The scan's recurrence, token by token in fp64, and operands on which to compare a kernel with it."""

import torch
from torch.nn import functional

NAMES = ("output", "query", "key", "value", "log_decay", "beta")


def recurrence(query, key, value, log_decay, beta, offsets, uses_delta_rule):
    batch, seq_len, heads, value_dim = value.shape
    query, key = (x.repeat_interleave(heads // x.shape[2], 2) for x in (query, key))
    state = value.new_zeros(batch, heads, key.shape[-1], value_dim)
    outputs = []
    for t in range(seq_len):
        state = state * log_decay[:, t, :, None, None].exp()
        if offsets is not None:
            state = state * (offsets[:, t] > 0)[:, None, None, None]
        write = value[:, t]
        if uses_delta_rule:
            write = write - torch.einsum("bhk,bhkv->bhv", key[:, t], state)
        state = state + torch.einsum("bhk,bhv,bh->bhkv", key[:, t], write, beta[:, t])
        outputs.append(torch.einsum("bhk,bhkv->bhv", query[:, t], state))
    return torch.stack(outputs, 1)


def random_offsets(batch, seq_len):
    """Documents of one token, ones that begin at a chunk's first and last token, and ones that span chunks."""
    is_start = torch.rand(batch, seq_len) < 0.02
    is_start[0, [index for index in (5, 6, 63, 64, 128) if index < seq_len]] = True
    index = torch.arange(seq_len)
    return index - (index * is_start).cummax(1).values


def random_operands(batch, seq_len, key_heads, heads, key_dim, value_dim):
    """Some heads remember for a thousand tokens, and some forget at once."""
    query, key = functional.normalize(torch.randn(2, batch, seq_len, key_heads, key_dim), dim=-1)
    value = torch.randn(batch, seq_len, heads, value_dim)
    log_decay = -torch.rand(batch, seq_len, heads) * torch.logspace(-3, 0.5, heads)
    return query, key, value, log_decay, torch.rand(batch, seq_len, heads)


def errors_of(implementation, operands, offsets, uses_delta_rule):
    """Return the relative errors of a module's `forward` and `backward`, by the name of each result."""
    grad = torch.randn_like(operands[2])
    exact = [x.double().requires_grad_() for x in operands]
    output = recurrence(*exact, offsets, uses_delta_rule)
    expected = [output.detach(), *torch.autograd.grad(output, exact, grad.double())]

    output, inverses = implementation.forward(*operands, offsets, uses_delta_rule)
    found = [output, *implementation.backward(grad, inverses, *operands, offsets, uses_delta_rule)]
    for result, operand in zip(found, (operands[2], *operands), strict=True):  # as the compiler is told
        assert (result.shape, result.dtype, result.is_contiguous()) == (operand.shape, operand.dtype, True)
    return {
        name: float((result - wanted).norm() / wanted.norm().clamp(min=1e-2))
        for name, result, wanted in zip(NAMES, found, expected, strict=True)
    }
