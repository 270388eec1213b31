"""FP8's matmuls, against the formats' definitions written out in float64."""

import math
from itertools import product

import pytest
import torch
from support.scaled_grouped import scaled_grouped_mm

from shardsmith.devices.kernels import KERNELS, Kernels
from shardsmith.model.kernels import fp8
from shardsmith.model.kernels.grouped import Runs, grouped_linear

E4M3, E5M2 = (3, -6, 448), (2, -14, 57344)  # mantissa bits, the least normal exponent, and the largest value
ALL = 10**6
# The tiles of activations and of weights, across and along the sum; the gradients' format.
PLAIN = {
    "tensorwise": ((ALL, ALL), (ALL, ALL), E5M2),
    "rowwise": ((1, ALL), (1, ALL), E4M3),
    "blockwise": ((1, 128), (128, 128), E4M3),
    "mxfp8": ((1, 32), (1, 32), E4M3),
}
recipes = pytest.mark.parametrize("recipe", PLAIN)


def plain_rounding(x, tile, form):
    (bits, least, largest), x = form, x.double().clone()
    for top, left in product(range(0, x.shape[0], tile[0]), range(0, x.shape[1], tile[1])):
        part = x[top : top + tile[0], left : left + tile[1]]
        if peak := part.abs().max().item():
            scale = 2.0 ** math.ceil(math.log2(peak / largest))
            spacing = 2.0 ** ((part / scale).abs().log2().floor().clamp(min=least) - bits) * scale
            part.copy_((part / spacing).round() * spacing)
    return x


def plain_matmuls(x, weight, grad, recipe):
    tile, weight_tile, form = PLAIN[recipe]
    return (
        plain_rounding(x, tile, E4M3) @ plain_rounding(weight, weight_tile, E4M3).T,
        plain_rounding(grad, tile, form) @ plain_rounding(weight.T, weight_tile, E4M3).T,
        plain_rounding(grad.T, tile, form) @ plain_rounding(x.T, tile, E4M3).T,
    )


def operands(*shapes, spread=3):
    """Rows and columns of very different sizes, so that each recipe lets other elements underflow."""
    torch.manual_seed(0)
    sizes = [(torch.randn(*shape[:-1], 1) + torch.randn(shape[-1])) * spread for shape in shapes]
    return [(torch.randn(size.shape) * size.exp()).bfloat16() for size in sizes]


def matmuls(x, weight, grad, recipe):
    return fp8.output(x, weight, recipe), fp8.input_gradient(grad, weight, recipe), fp8.weight_gradient(grad, x, recipe)


def assert_same(found, wanted):
    """All but the sums that cancel are within bf16's rounding of the result."""
    assert found.shape == wanted.shape
    assert ((found - wanted).abs() <= wanted.abs() * 2**-8).double().mean() > 0.999
    assert (found - wanted).norm() <= wanted.norm() * 2**-8


@pytest.mark.long_after(3)
@recipes
@pytest.mark.parametrize(("tokens", "width_in", "width_out"), [(256, 128, 256), (150, 139, 45)])
def test_a_recipes_matmuls_round_as_its_definition_does(recipe, tokens, width_in, width_out):
    tensors = operands((tokens, width_in), (width_out, width_in), (tokens, width_out))
    for found, wanted in zip(matmuls(*tensors, recipe), plain_matmuls(*tensors, recipe), strict=True):
        assert_same(found, wanted)
    for other in PLAIN.keys() - {recipe}:
        with pytest.raises(AssertionError):
            list(map(assert_same, matmuls(*tensors, other), plain_matmuls(*tensors, recipe)))


def check_experts(recipe, counts, device="cpu", linear=grouped_linear, compare=assert_same):
    x, grad, weights = operands((sum(counts), 70), (sum(counts), 144), (len(counts), 144, 70), spread=0)
    x, grad = (one + one.sign() / 8 for one in (x, grad))  # none underflows, since some scales span all the experts
    inputs = [one.to(device).detach().requires_grad_() for one in (x, weights)]
    y = linear(*inputs, Runs.of(torch.tensor(counts, device=device), torch.tensor(counts)), recipe)
    grad_x, grad_weights = torch.autograd.grad(y, inputs, grad.to(device))
    runs = zip(x.split(counts), weights, grad.split(counts), strict=True)
    found = zip(y.cpu().split(counts), grad_x.cpu().split(counts), grad_weights.cpu(), strict=True)
    for run, results in zip(runs, found, strict=True):
        if len(run[0]):
            list(map(compare, results, plain_matmuls(*run, recipe)))
        else:
            assert not results[2].any()


each_count = pytest.mark.parametrize("counts", [[140, 0, 3, 37], [0, 256, 0], [0, 0]], ids=str)


@recipes
@each_count
def test_each_expert_gets_a_linear_layers_results(recipe, counts):
    check_experts(recipe, counts)


@pytest.mark.parametrize("recipe", ["rowwise", "mxfp8"])
@each_count
def test_the_scaled_grouped_matmul_gets_its_operands_as_it_reads_them(recipe, counts, monkeypatch):
    monkeypatch.setitem(KERNELS, "cpu", Kernels(grouped_fp8_recipes=(recipe,)))
    monkeypatch.setattr(torch, "_scaled_grouped_mm", scaled_grouped_mm)
    check_experts(recipe, counts)


def assert_near(found, wanted):
    """A card's tensor cores add FP8's products with about 14 bits, so a sum that cancels may be further off."""
    assert found.shape == wanted.shape
    assert (found - wanted).norm() <= wanted.norm() * 2**-8


@recipes
def test_a_cards_matmuls_round_as_the_definition_does(recipe, card):
    if recipe not in KERNELS[card.type].fp8_recipes:
        pytest.skip(f"this card has no {recipe}")
    for tokens, width_in, width_out in [(512, 512, 1024), (150, 139, 45)]:
        tensors = operands((tokens, width_in), (width_out, width_in), (tokens, width_out), spread=1)
        found = matmuls(*(tensor.to(card) for tensor in tensors), recipe)
        list(map(assert_near, (result.cpu() for result in found), plain_matmuls(*tensors, recipe)))
    for counts in ([140, 0, 3, 37], [0, 256, 0], [0, 0]):
        check_experts(recipe, counts, card, compare=assert_near)
    check_experts(recipe, [140, 0, 3, 37], card, torch.compile(grouped_linear, dynamic=False), assert_near)


@recipes
@pytest.mark.parametrize("value", [math.inf, math.nan])
def test_what_is_not_finite_stays_so(recipe, value):
    x, weight = torch.ones(32, 32, dtype=torch.bfloat16), torch.ones(32, 32, dtype=torch.bfloat16)
    assert not fp8.output(x * 0, weight, recipe).any()
    x[3, 5] = value
    assert not fp8.output(x, weight, recipe).isfinite().all()


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_pytorchs_kernel_reads_the_scales_as_they_are_meant(recipe, monkeypatch):
    """These are the two that it has for the CPU."""
    tensors = operands((40, 48), (32, 48), (40, 32))
    monkeypatch.setitem(KERNELS, "cpu", Kernels())
    list(map(assert_same, matmuls(*tensors, recipe), plain_matmuls(*tensors, recipe)))


def test_mxfp8s_scales_lie_where_cublas_documents_them():
    exponents = torch.randint(1, 254, (200, 6), generator=torch.Generator().manual_seed(0))
    found = fp8.swizzled(2.0 ** (exponents - 127.0)).view(torch.uint8)
    row, column = torch.meshgrid(torch.arange(200), torch.arange(6), indexing="ij")
    tile, inside = row // 128 * 2 + column // 4, row % 32 * 16 + row % 128 // 32 * 4 + column % 4
    assert len(found) == 256 * 8
    assert torch.equal(found[tile * 512 + inside].long(), exponents)
