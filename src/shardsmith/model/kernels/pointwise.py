"""RMSNorm, SwiGLU, squared ReLU, rotary embedding and dropout.

Under torch.compile these are plain formulas, which it fuses. Run eagerly, their cost is memory traffic, so each has a
backward pass of its own that makes fewer passes and saves fewer tensors than autograd's.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from shardsmith.devices.kernels import on_cpu

_CACHED_ELEMENTS = 2**17  # few enough for their fp32 copy to stay in a CPU's cache

# MurmurHash3's multipliers, as signed 32-bit integers.
_MURMUR_FIRST = 0x85EBCA6B - 2**32
_MURMUR_SECOND = 0xC2B2AE35 - 2**32


class _RmsNorm(torch.autograd.Function):
    """RMSNorm for running eagerly on the CPU. x: (..., width); weight: (width,)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        fp32_x = x.float()
        length = torch.linalg.vector_norm(fp32_x, dim=-1, keepdim=True)  # (..., 1)
        inverse_rms = length.square_().div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, weight, inverse_rms)
        scratch = None if fp32_x is x else fp32_x  # a copy may be overwritten, but the input may not
        normalized = torch.mul(fp32_x, inverse_rms, out=scratch)
        return normalized.to(x.dtype).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        # The CPU has a fused backward pass for LayerNorm only. With a mean of zero it is RMSNorm's, less one term.
        width = x.shape[-1]
        zero_mean = torch.zeros_like(inverse_rms)
        wanted_gradients = [True, True, False]  # of the input and the weight, but of no bias
        grad_x, grad_weight, _ = torch.ops.aten.native_layer_norm_backward(
            grad, x, [width], zero_mean, inverse_rms, weight.float(), None, wanted_gradients
        )
        # LayerNorm has subtracted this term for the mean, so it is added back.
        centring = (grad @ weight).unsqueeze(-1) * inverse_rms / width
        return grad_x.add_(centring.to(x.dtype)), grad_weight.to(weight.dtype), None


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Divide x by its root mean square along the last dimension, and multiply it by `weight`."""
    if on_cpu(x) and not torch.compiler.is_compiling():
        return _RmsNorm.apply(x, weight, eps)
    return functional.rms_norm(x, weight.shape, weight, eps)


def normalize(x: Tensor, eps: float, scale: float = 1.0) -> Tensor:
    """Give x a root mean square of `scale` along its last dimension. This is RMSNorm with no weight to learn."""
    return rms_norm(x, x.new_full(x.shape[-1:], scale), eps)


class _SwiGlu(torch.autograd.Function):
    """SwiGLU for running eagerly.

    It saves the output's two partial derivatives, which together are as large as the input, so that the backward pass
    only multiplies.
    """

    @staticmethod
    def forward(ctx: Any, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        if on_cpu(gate):
            # On a strided view, the CPU's vector code leaves the end of each row to a slow loop.
            gate = gate.clone()
        slope_of_gate = torch.ops.aten.silu_backward(up, gate)  # up x silu'(gate)
        slope_of_up = functional.silu(gate, inplace=on_cpu(gate))  # in place only on the copy
        ctx.save_for_backward(slope_of_gate, slope_of_up)
        return slope_of_up * up

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        grad_gate_up = grad.new_empty(len(grad), 2 * grad.shape[1])
        slope_of_gate, slope_of_up = ctx.saved_tensors
        grad_gate, grad_up = grad_gate_up.chunk(2, -1)
        torch.mul(grad, slope_of_gate, out=grad_gate)
        torch.mul(grad, slope_of_up, out=grad_up)
        return grad_gate_up


def swiglu(gate_up: Tensor) -> Tensor:
    """Return silu(gate) x up, as (tokens, width). `gate_up` is (tokens, 2 x width), with the gate first."""
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        gate, up = gate_up.chunk(2, -1)
        return functional.silu(gate) * up
    return _SwiGlu.apply(gate_up)


class _SquaredRelu(torch.autograd.Function):
    """Squared ReLU for running eagerly. Its backward pass is one multiplication."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        positive = x.relu()
        ctx.save_for_backward(positive)
        return positive * positive

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (positive,) = ctx.saved_tensors
        return (grad * positive).mul_(2)


def squared_relu(x: Tensor) -> Tensor:
    """Return max(x, 0) squared."""
    if torch.compiler.is_compiling():
        return x.relu().square()
    return _SquaredRelu.apply(x)


def _partners(x: Tensor, half: int) -> Tensor:
    """Swap each rotated channel with the other channel of its pair, which is `half` away."""
    first, second, unrotated = x.split([half, half, x.shape[-1] - 2 * half], -1)
    return torch.cat([second, first, unrotated], -1)


class _Rotation(torch.autograd.Function):
    """Rotary embedding for running eagerly. The backward pass rotates the other way, so it needs only the tables."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, half: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.half = half
        return _partners(x, half).mul_(sin).addcmul_(x, cos)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        grad_x = _partners(grad, ctx.half).mul_(-sin).addcmul_(grad, cos)
        return grad_x, None, None, None


def rotate(x: Tensor, cos: Tensor, sin: Tensor, half: int) -> Tensor:
    """Apply the rotary embedding, which rotates channel i together with channel i + `half`.

    x: (batch, seq, heads, dim). `cos` and `sin` span the whole head, and `sin` is negated in its first `half` channels.
    """
    if torch.compiler.is_compiling():
        return x * cos + _partners(x, half) * sin
    return _Rotation.apply(x, cos, sin, half)


def add_into_fp32(total: Tensor, term: Tensor) -> None:
    """Add `term`, which may have 16 bits, to the fp32 `total` in place. Both must be contiguous.

    The CPU would first make an fp32 copy of a whole 16-bit term, so there the term is added a piece at a time.
    """
    would_copy = on_cpu(total) and total.dtype != term.dtype
    piece_size = _CACHED_ELEMENTS if would_copy else max(1, total.numel())
    total_pieces = total.view(-1).split(piece_size)
    term_pieces = term.view(-1).split(piece_size)
    for total_piece, term_piece in zip(total_pieces, term_pieces, strict=True):
        total_piece.add_(term_piece)


def _xor_shift(keys: Tensor, bits: int) -> Tensor:
    """Return `keys ^ (keys >> bits)` as if the int32 keys were unsigned. The mask undoes the sign that `>>` copies."""
    mask = (1 << (32 - bits)) - 1
    return keys ^ ((keys >> bits) & mask)


def scramble(keys: Tensor) -> Tensor:
    """Hash each element of an int32 tensor, with MurmurHash3's finalizer."""
    keys = _xor_shift(keys, 16) * _MURMUR_FIRST
    keys = _xor_shift(keys, 13) * _MURMUR_SECOND
    return _xor_shift(keys, 16)


def dropout(x: Tensor, share: float, keys: Tensor | None, site: int) -> Tensor:
    """Zero a random `share` of x's elements, and scale up the others to make up for them.

    The mask follows from each token's key, so ranks that hold the same token agree on it without talking.

    x: (tokens, width); keys: (tokens,) int32, or None when not training. `site` tells apart uses of the same keys.
    """
    if keys is None or not share:
        return x
    width = x.shape[-1]
    channel_keys = scramble(torch.arange(site * width, (site + 1) * width, dtype=torch.int32, device=x.device))
    threshold = int(share * 2**32) - 2**31  # that share of all int32 values lies below it
    survives = scramble(keys[:, None] + channel_keys) >= threshold  # (tokens, width)
    return torch.where(survives, x, 0) * (1 / (1 - share))
