"""The short causal convolution of the recurrent mixers, with the SiLU that follows it.

Each channel has its own few taps, so the convolution is a sum of shifted copies of the input. That needs no transposing
of (batch, seq, channels), and a mask on each copy keeps documents apart. Under torch.compile it is one fused kernel.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional


def _formula(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
    """Compute `causal_conv_silu` in plain operators, for the compiler to fuse, in fp32, and to differentiate."""
    seq_len = x.shape[1]
    total = x * taps[-1]
    for lag in range(1, min(len(taps), seq_len)):
        earlier = functional.pad(x[:, :-lag], (0, 0, lag, 0))
        if offsets is not None:
            earlier = torch.where(offsets[..., None] >= lag, earlier, 0)
        total = total + earlier * taps[-1 - lag]
    if bias is not None:
        total = total + bias
    return functional.silu(total)


def _within_document(x: Tensor, offsets: Tensor | None, lag: int) -> Tensor:
    """Zero the rows of (batch, seq - lag, channels) that pair a token with one `lag` later in another document."""
    if offsets is None:
        return x
    is_in_document = offsets[:, lag:, None] >= lag
    return torch.where(is_in_document, x, 0)


def _convolve(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
    """Return the convolution of fp32 operands, before the SiLU."""
    total = x * taps[-1] if bias is None else torch.addcmul(bias, x, taps[-1])
    for lag in range(1, min(len(taps), x.shape[1])):
        total[:, lag:].addcmul_(_within_document(x[:, :-lag], offsets, lag), taps[-1 - lag])
    return total


class _CausalConvSilu(torch.autograd.Function):
    """`causal_conv_silu` for running eagerly. It sums in place, and saves only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, taps, bias, offsets)
        total = _convolve(x.float(), taps.float().contiguous(), bias, offsets)
        return functional.silu(total, inplace=True).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None, None]:
        x, taps, bias, offsets = ctx.saved_tensors
        x = x.float()
        taps = taps.float().contiguous()
        grad_total = torch.ops.aten.silu_backward(grad.float(), _convolve(x, taps, bias, offsets))

        grad_x = grad_total * taps[-1]
        grad_taps = torch.zeros_like(taps)
        grad_taps[-1] = (grad_total * x).sum((0, 1))
        for lag in range(1, min(len(taps), x.shape[1])):
            later = _within_document(grad_total[:, lag:], offsets, lag)
            grad_x[:, :-lag].addcmul_(later, taps[-1 - lag])
            grad_taps[-1 - lag] = (later * x[:, :-lag]).sum((0, 1))
        grad_bias = None if bias is None else grad_total.sum((0, 1))
        return grad_x, grad_taps, grad_bias, None


def causal_conv_silu(x: Tensor, taps: Tensor, bias: Tensor | None, offsets: Tensor | None) -> Tensor:
    """Convolve each channel of (batch, seq, channels) with its own past, and apply SiLU.

    `taps` is (kernel, channels), and its last row multiplies the token itself. `offsets` is (batch, seq), and says how
    many tokens of its own document come before each token. With None, a sequence is one document.
    """
    if torch.compiler.is_compiling():
        return _formula(x, taps, bias, offsets)
    return _CausalConvSilu.apply(x, taps, bias, offsets)
