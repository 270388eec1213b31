"""Each kernel against its textbook formula in fp64, outputs and gradients, over many shapes."""

from functools import partial
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn import functional
from torch.nn.attention.flex_attention import create_block_mask, create_mask

from shardsmith.devices.kernels import KERNELS, Kernels
from shardsmith.devices.tensor_meter import TensorMeter
from shardsmith.devices.vendors import nvidia_kernels
from shardsmith.model.kernels.attention import attention
from shardsmith.model.kernels.grouped import Runs, grouped_linear
from shardsmith.model.kernels.loss import output_loss
from shardsmith.model.kernels.masks import Mask
from shardsmith.model.kernels.matmul import linear
from shardsmith.model.kernels.permuting import Fan, fan_in, fan_out
from shardsmith.model.kernels.pointwise import dropout, rms_norm, swiglu

TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 3e-2, torch.float16: 4e-3}  # a few roundings of each
KINDS = ("", "full_")
dtypes = st.sampled_from(list(TOLERANCES))
value_dims = st.sampled_from([6, 4])  # beside keys of 6


def check(kernel, formula, dtype, *shapes, device="cpu"):
    torch.manual_seed(0)
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    found, expected = kernel(*(tensor.to(device) for tensor in inputs)).cpu(), formula(*exact)
    upstream = torch.randn_like(found)
    found_all = [found, *torch.autograd.grad(found, inputs, upstream)]
    expected_all = [expected, *torch.autograd.grad(expected, exact, upstream.double())]
    for ours, wanted in zip(found_all, expected_all, strict=True):
        assert (ours - wanted).norm() <= TOLERANCES[dtype] * (wanted.norm() + 1)


def visible_keys(first_keys, chunks):
    """(batch, queries, keys)"""
    positions, keys = torch.tensor([at for chunk in chunks for at in chunk]), torch.arange(first_keys.shape[1])
    return (first_keys[:, positions, None] <= keys) & (keys <= positions[:, None])


def textbook_attention(query, key, value, visible):
    group = query.shape[2] // key.shape[2]
    scores = torch.einsum("bqhd,bkhd->bhqk", query, key.repeat_interleave(group, 2)) / query.shape[-1] ** 0.5
    visible = torch.ones(scores.shape[2:], dtype=torch.bool).tril() if visible is None else visible[:, None]
    return torch.einsum(
        "bhqk,bkhd->bqhd", scores.where(visible, -torch.inf).softmax(-1), value.repeat_interleave(group, 2)
    )


@st.composite
def runs(draw, chunk_lengths):
    """Where each position's run of keys begins, and the chunks of queries: all, or one rank's two of eight."""
    batch, length, rank = draw(st.integers(1, 3)), draw(st.sampled_from(chunk_lengths)), draw(st.integers(-2, 3))
    chunks = [range(8 * length)] if rank < 0 else [range(n * length, (n + 1) * length) for n in (rank, 7 - rank)]
    positions, generator = torch.arange(8 * length), torch.manual_seed(draw(st.integers(0, 9)))
    begins = torch.rand(batch, 8 * length, generator=generator) < draw(st.sampled_from([0, 0.003, 0.05]))
    window = draw(st.sampled_from([10**6, 10**6, 1, 300]))
    return (positions * begins).cummax(1).values.maximum(positions - window + 1), chunks


@pytest.mark.parametrize("form", ["tiles", "square"])
@given(
    run=runs([1, 8, 17, 65, 131]),
    kv_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    value_dim=value_dims,
    dtype=dtypes,
)
def test_masked_attention(form, run, kv_heads, group, value_dim, dtype):
    visible, mask = visible_keys(*run), Mask(*run, form, dtype)
    batch, queries, keys = visible.shape
    shapes = (batch, queries, kv_heads * group, 6), (batch, keys, kv_heads, 6), (batch, keys, kv_heads, value_dim)
    check(lambda *x: attention(*x, mask, 0.0), lambda *x: textbook_attention(*x, visible), dtype, *shapes)


@given(
    length=st.sampled_from([1, 5, 63, 64, 65, 130, 520]), kv_heads=st.integers(1, 2), value_dim=value_dims, dtype=dtypes
)
def test_causal_attention(length, kv_heads, value_dim, dtype):
    shapes = (2, length, 4, 6), (2, length, kv_heads, 6), (2, length, kv_heads, value_dim)
    check(lambda *x: attention(*x, None, 0.0), lambda *x: textbook_attention(*x, None), dtype, *shapes)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_long_causal_attention_on_a_cpu_without_16_bit_instructions(dtype, monkeypatch):
    monkeypatch.setitem(KERNELS, "cpu", KERNELS["cpu"]._replace(emulated_types=(dtype,)))
    shapes = [(2, 1030, heads, 6) for heads in (4, 2, 2)]
    check(lambda *x: attention(*x, None, 0.0), lambda *x: textbook_attention(*x, None), dtype, *shapes)


@pytest.mark.parametrize("is_masked", [False, True])
def test_a_cards_attention_with_narrow_values(card, is_masked, monkeypatch):
    """The widths are DeepSeek-V3's. Its default tiles show the same as tuned ones would, in a tenth of the time."""
    monkeypatch.setenv("TORCHINDUCTOR_MAX_AUTOTUNE", "0")
    first_keys, chunks = torch.arange(512)[None] // 200 * 200, [range(512)]
    mask = Mask(first_keys.to(card), chunks, "blocks", torch.bfloat16) if is_masked else None
    visible = visible_keys(first_keys, chunks) if is_masked else None
    shapes = (1, 512, 4, 192), (1, 512, 4, 192), (1, 512, 4, 128)
    kernel, formula = partial(attention, mask=mask, dropout=0.0), partial(textbook_attention, visible=visible)
    check(kernel, formula, torch.bfloat16, *shapes, device=card)


def listed_blocks(counts, columns):
    """As a table of which are."""
    is_listed = torch.arange(columns.shape[-1]) < counts[..., None]
    return torch.zeros_like(is_listed).scatter_(-1, columns.long(), is_listed)


@given(run=runs([1, 17, 128, 131, 256]))
def test_block_lists_are_those_that_pytorch_derives_from_every_pair(run):
    """FlexAttention's reference form ignores the lists, so only this and the real kernel can tell wrong ones."""
    visible, ours = visible_keys(*run), Mask(*run, "blocks", torch.bfloat16).blocks
    theirs = create_block_mask(lambda b, _, q, k: visible[b, q, k], len(visible), 1, *visible.shape[1:], "cpu")
    assert torch.equal(create_mask(ours.mask_mod, len(visible), 1, *visible.shape[1:], "cpu")[:, 0], visible)
    for side in ("kv", "q"):
        (partial, full), (needed_partial, needed_full) = (
            [listed_blocks(*(getattr(one, f"{kind}{side}_{x}") for x in ("num_blocks", "indices"))) for kind in KINDS]
            for one in (ours, theirs)
        )
        assert torch.equal(full, needed_full) and not (partial & full).any() and (partial >= needed_partial).all()
        if len(run[1]) == 1 or len(run[1][0]) % 128 == 0:  # a block astride two chunks also visits what lies between
            assert torch.equal(partial, needed_partial)


@pytest.mark.sweep
def test_a_kernel_that_inductor_builds_from_the_block_lists_is_right():
    """The CPU's has only a forward pass."""
    positions = torch.arange(1200).expand(2, -1)
    run = positions // torch.tensor([[170], [700]]) * torch.tensor([[170], [700]]), [range(300, 600), range(600, 900)]
    inputs = [torch.randn(2, length, heads, 16) for length, heads in ((600, 4), (1200, 2), (1200, 2))]
    found = attention(*inputs, Mask(*run, "blocks", torch.float32), 0.0)
    torch.testing.assert_close(found, textbook_attention(*inputs, visible_keys(*run)), atol=1e-5, rtol=1e-4)


def check_grouped_linear(counts, dtype, device="cpu"):
    def textbook(x, weights):
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(counts), weights, strict=True)])

    runs = Runs.of(torch.tensor(counts, device=device), torch.tensor(counts))
    shapes = (sum(counts), 8), (len(counts), 24, 8)
    check(lambda *x: grouped_linear(*x, runs), textbook, dtype, *shapes, device=device)


@pytest.mark.parametrize("at_once", [False, True])
@given(counts=st.lists(st.sampled_from([0, 0, 1, 7, 32]), min_size=1, max_size=4), dtype=dtypes)
def test_grouped_linear(at_once, counts, dtype):
    with mock.patch.dict(KERNELS, cpu=Kernels(grouped_matmul=dtype) if at_once else KERNELS["cpu"]):
        check_grouped_linear(counts, dtype)


def test_an_expert_with_no_rows_gets_no_gradient_from_a_kernel_that_leaves_it_unwritten(monkeypatch):
    """Blackwell's does: see PyTorch's issue 172439."""
    grouped_mm = torch.nn.functional.grouped_mm

    def leaving_garbage(left, right, offs):
        result = grouped_mm(left, right, offs=offs)
        if result.ndim == 3:
            result[offs.diff(prepend=offs.new_zeros(1)) == 0] = torch.nan
        return result

    monkeypatch.setattr(torch.nn.functional, "grouped_mm", leaving_garbage)
    monkeypatch.setitem(KERNELS, "cpu", nvidia_kernels((10, 0), has_triton=True, visible_ranks=1))
    check_grouped_linear([0, 7, 0, 32, 0], torch.bfloat16)


@pytest.mark.parametrize("counts", [[0, 7, 0, 300, 0], [1], [0, 0]], ids=str)
def test_a_cards_grouped_linear(card, counts):
    for size in (2**10, 2**22):  # what a kernel leaves unwritten must not happen to be zero
        torch.full((size,), torch.nan, device=card)
    check_grouped_linear(counts, torch.bfloat16, card)


def test_a_cards_loss_in_several_chunks(card):
    labels, weights = torch.arange(9000) % 101, torch.full((9000,), 0.01)

    def formula(hidden, table):
        return (torch.nn.functional.cross_entropy(hidden @ table.T, labels, reduction="none") * weights).sum()

    def kernel(hidden, table):
        return output_loss(hidden, table, labels.to(card), weights.to(card))

    check(kernel, formula, torch.bfloat16, (9000, 16), (101, 16), device=card)


@given(
    tokens=st.sampled_from([0, 1, 40]),
    num_keys=st.sampled_from([1, 3, 255, 256, 40000]),
    has_empty_slots=st.booleans(),
    dtype=dtypes,
)
def test_fanning_tokens_out_and_in(tokens, num_keys, has_empty_slots, dtype):
    keys = torch.randint(num_keys, (tokens, 3), generator=torch.manual_seed(0))
    if has_empty_slots:
        keys[::2, 1:] = num_keys
        fan = Fan.of_filled(keys, num_keys, rows=int((keys < num_keys).sum()))
    else:
        fan = Fan.sorted_by(keys, num_keys)
    key_of_row = keys.flatten()[fan.slot_of_row]
    assert key_of_row.tolist() == sorted(keys[keys < num_keys].tolist())

    def kernel(x, weights):
        return fan_in(fan_out(x, fan) * (key_of_row[:, None] % 5), fan, weights)

    def formula(x, weights):
        return x * (weights * (keys % 5) * (keys < num_keys)).sum(1, keepdim=True)

    check(kernel, formula, dtype, (tokens, 8), (tokens, 3))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_long_sequence_is_right_and_takes_linear_memory(dtype):
    def peak_bytes(length):
        with TensorMeter() as meter:
            qkv = torch.randn(1, length, 8, 8, dtype=dtype, requires_grad=True)
            attention(*qkv.split([4, 2, 2], 2), None, 0.0).sum().backward()
        return meter.peak_bytes

    shapes = [(2, 1030, heads, 6) for heads in (4, 2, 2)]
    check(lambda *x: attention(*x, None, 0.0), lambda *x: textbook_attention(*x, None), dtype, *shapes)
    assert peak_bytes(4200) < 2.1 * peak_bytes(2100)


@pytest.mark.parametrize("keys", [70, 1030])
def test_attention_dropout_uses_one_mask_in_both_passes(keys):
    """With identity values the output is the dropped probabilities, which gives the mask away."""
    query, key = (torch.randn(1, keys, 1, keys, requires_grad=True) for _ in range(2))
    value, upstream = torch.eye(keys).view(query.shape).requires_grad_(), torch.randn(query.shape)
    found = attention(query, key, value, None, 0.25)
    probabilities = textbook_attention(query, key, value.detach(), None)
    assert (found[probabilities > 0] == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    expected = ((probabilities * (found != 0) / 0.75)[0, :, 0] @ value[0, :, 0]).view_as(found)
    for ours, wanted in zip(
        *(torch.autograd.grad(y, (query, key, value), upstream) for y in (found, expected)), strict=True
    ):
        torch.testing.assert_close(ours, wanted, atol=1e-4, rtol=1e-4)


@given(tokens=st.sampled_from([1, 2, 7, 513, 1100]), vocab=st.sampled_from([1, 3, 257]), dtype=dtypes)
def test_loss(tokens, vocab, dtype):
    generator = torch.manual_seed(2)
    labels, weights = (
        torch.randint(vocab, (tokens,), generator=generator),
        torch.rand(tokens, generator=generator).round(),
    )
    check(
        lambda x, table: output_loss(x, table, labels, weights),
        lambda x, table: (functional.cross_entropy(x @ table.T, labels, reduction="none") * weights).sum(),
        dtype,
        *[(tokens, 4), (vocab, 4)],
    )


@given(rows=st.integers(1, 40), width=st.integers(2, 70), dtype=dtypes)
def test_pointwise_and_linear(rows, width, dtype):
    def textbook_norm(x, weight):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt() * weight

    check(lambda x, w: rms_norm(x, w, 1e-5), textbook_norm, dtype, (rows, width), (width,))
    check(
        lambda x, w: rms_norm(x[:, 1:], w, 1e-5),
        lambda x, w: textbook_norm(x[:, 1:], w),
        dtype,
        (rows, 3, width),
        (width,),
    )
    check(swiglu, lambda x: x[:, :width] * x[:, :width].sigmoid() * x[:, width:], dtype, (rows, 2 * width))
    check(linear, lambda x, w, b: x @ w.T + b, dtype, (rows, width), (5, width), (5,))


def test_hidden_dropout_is_fair_and_independent():
    keys, ones = torch.arange(2000, dtype=torch.int32), torch.ones(2000, 100)
    first, second = (dropout(ones, 0.3, keys, site) for site in (0, 1))
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert (first == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert ((first == 0) & (other == 0)).float().mean() == pytest.approx(0.09, abs=0.005)


def test_the_logits_are_never_all_held():
    x, table = torch.randn(4096, 8, requires_grad=True), torch.randn(2048, 8, requires_grad=True)
    with TensorMeter() as meter:
        output_loss(x, table, torch.zeros(4096, dtype=torch.long), torch.ones(4096)).backward()
    assert meter.peak_bytes < 4096 * 2048 * 4 / 6


def test_the_meter_follows_views_frees_and_resizes():
    with TensorMeter() as meter:
        first = torch.zeros(1000)
        view, second = first[10:], torch.ones(500)
        assert meter.live_bytes == 6000
        del first, second
        assert meter.live_bytes == 4000
        view.untyped_storage().resize_(0)
        assert (meter.live_bytes, meter.peak_bytes) == (0, 6000)
