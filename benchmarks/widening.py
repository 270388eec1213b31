"""For a CPU that lacks 16-bit instructions: gives the peers the fp32 matmuls that Shardsmith gives itself there.

PyTorch's emulation can be twenty times slower, and a comparison would show nothing else.
"""

import warnings

import torch

aten = torch.ops.aten
_LIBRARY = torch.library.Library("aten", "IMPL")
_MATMULS = [aten.mm, aten.addmm, aten.bmm, aten.baddbmm]
_ATTENTION = aten._scaled_dot_product_flash_attention_for_cpu.default
_ATTENTION_BACKWARD = aten._scaled_dot_product_flash_attention_for_cpu_backward.default


def _widen(operator, functional, dtype):
    """Both are kernels of one operator, which differ if `operator` writes to `out`."""
    original = torch.library.get_kernel(operator, "CPU")

    def wide(x):
        return x.float() if isinstance(x, torch.Tensor) and x.dtype == dtype else x

    def kernel(keys, *arguments, **options):
        if arguments[0].dtype != dtype:
            return original.call_boxed(keys, *arguments, **options)
        out = options.pop("out", None)
        result = functional(*map(wide, arguments), **{name: wide(value) for name, value in options.items()})
        if operator is _ATTENTION:
            return result[0].to(dtype), result[1]  # the log-sum-exp is fp32 either way
        if operator is _ATTENTION_BACKWARD:
            return tuple(gradient.to(dtype) for gradient in result)
        return result.to(dtype) if out is None else out.resize_(result.shape).copy_(result)

    _LIBRARY.impl(operator, kernel, "CPU", with_keyset=True)


def widen_matmuls(dtype):
    """For the rest of this process. What autograd keeps stays in 16 bits."""
    with warnings.catch_warnings(action="ignore"):  # that a kernel is replaced
        for matmul in _MATMULS:
            _widen(matmul.default, matmul.default, dtype)
            _widen(matmul.out, matmul.default, dtype)
        for operator in (_ATTENTION, _ATTENTION_BACKWARD):
            _widen(operator, operator, dtype)
