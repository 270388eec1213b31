"""The Newton-Schulz iteration, with which Muon orthogonalises matrices by matmuls alone."""

import torch
from torch import Tensor

from shardsmith.model.kernels.matmul import matmul_dtype

# Each step takes a singular value s to A s + B s^3 + C s^5. This is Jordan's quintic, as in torch.optim.Muon. It is
# steep at 0, and leaves singular values near 1 and not at it.
_A = 3.4445
_B = -4.7750
_C = 2.0315
_MIN_NORM = 1e-7


def newton_schulz(matrices: Tensor, steps: int) -> None:
    """Orthogonalise each of `matrices`, which are (batch, rows, columns), in place."""
    wide = matrices.mT if matrices.shape[1] > matrices.shape[2] else matrices  # so that the Gram matrix is the smaller
    x = wide.to(matmul_dtype(wide))
    # Divided by its Frobenius norm, a matrix has no singular value above 1.
    x.div_(torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True).clamp_(min=_MIN_NORM))
    for _ in range(steps):
        gram = x @ x.mT  # G. The next line reuses its name, which frees it
        gram = torch.baddbmm(gram, gram, gram, beta=_B, alpha=_C)  # B G + C G^2
        x = torch.baddbmm(x, gram, x, beta=_A)  # A x + (B G + C G^2) x
    wide.copy_(x)
