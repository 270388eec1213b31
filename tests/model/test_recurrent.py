"""The recurrent mixers' kernels against plain forms, and what the mixers promise of documents and of memory."""

import pytest
import torch
from support.recurrence import errors_of, random_offsets, random_operands
from support.reference import initial_weights, plain_model
from torch.nn import functional

from shardsmith import load_config
from shardsmith.architecture.shape import Shape, idle_settings
from shardsmith.errors import InputError
from shardsmith.model.kernels import chunked_scan, convolution
from shardsmith.model.transformer import MicroBatch

MIXERS = ["gated_delta_net", "mamba2"]


def config_of(seq_len=16, **model):
    sizes = {"layers": 2, "hidden": 32, "heads": 2, "vocab": 50, "init_std": 0.2}
    data = {"synthetic": True, "seq_len": seq_len}
    return load_config({"model": sizes | model, "data": data, "train": {"global_batch": 1}})


@pytest.mark.parametrize("uses_delta_rule", [True, False])
@pytest.mark.parametrize("has_documents", [True, False])
@pytest.mark.parametrize(("seq_len", "key_heads"), [(1, 2), (37, 6), (64, 1), (201, 2)])
def test_the_chunked_scan_is_the_recurrence(seq_len, key_heads, has_documents, uses_delta_rule):
    torch.manual_seed(seq_len)
    operands = random_operands(2, seq_len, key_heads, heads=6, key_dim=7, value_dim=5)
    offsets = random_offsets(2, seq_len) if has_documents else None
    errors = errors_of(chunked_scan, operands, offsets, uses_delta_rule)
    assert {name: error for name, error in errors.items() if not error < 2e-5} == {}


@pytest.mark.parametrize("function", [convolution.causal_conv_silu, convolution._formula])
@pytest.mark.parametrize("lengths", [[2], [1, 2, 9, 1, 4]])
def test_the_convolution_is_pytorchs_on_each_document(function, lengths):
    torch.manual_seed(0)
    operands = [torch.randn(shape, requires_grad=True) for shape in ((2, sum(lengths), 6), (4, 6), (6,))]
    x, taps, bias = operands
    documents = [functional.pad(document.mT, (3, 0)) for document in x.split(lengths, 1)]
    convolved = [functional.conv1d(document, taps.T[:, None], bias, groups=6) for document in documents]
    expected = functional.silu(torch.cat(convolved, 2).mT)

    offsets = torch.cat([torch.arange(length) for length in lengths]).expand(2, -1)
    found = function(*operands, offsets if len(lengths) > 1 else None)
    grad = torch.randn_like(found)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(output, operands, grad) for output in (found, expected)))


@pytest.mark.parametrize("mixer", MIXERS)
def test_a_packed_document_gets_the_logits_that_it_has_alone(mixer):
    torch.manual_seed(0)
    shape = Shape.of(config_of(150, layer_types=[mixer, "attention"], attention_gate=True))
    model = plain_model(shape, initial_weights(shape, seed=0))
    lengths = [2, 70, 1, 77]
    tokens = torch.randint(shape.vocab, (1, 150))
    positions = torch.cat([torch.arange(length) for length in lengths])[None]

    packed = model(None, MicroBatch(tokens, positions, document_starts=torch.arange(150) - positions))
    alone = [
        model(None, MicroBatch(*pair))
        for pair in zip(tokens.split(lengths, 1), positions.split(lengths, 1), strict=True)
    ]
    torch.testing.assert_close(packed, torch.cat(alone, 1), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("mixer", MIXERS)
def test_what_is_saved_is_linear_in_the_sequence_and_holds_no_state(mixer):
    sizes = {"delta_key_dim": 128} if mixer == "gated_delta_net" else {"mamba_head_dim": 128, "mamba_heads": 4}

    def saved_elements(seq_len):
        shape = Shape.of(config_of(seq_len, layers=1, layer_types=[f"{mixer}+none"], **sizes))
        model = plain_model(shape, initial_weights(shape, seed=0))
        storages = {}

        def note(x):
            storages[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes() // 4
            return x

        with torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
            logits = model(None, MicroBatch(torch.zeros(1, seq_len, dtype=torch.long), torch.arange(seq_len)[None]))
        assert logits.requires_grad
        return sum(storages.values())

    short, middle, long = map(saved_elements, (128, 256, 384))
    assert long - middle == middle - short
    assert (long - middle) / 128 < 4 * 128 * 128 / 10  # a tenth of the four heads' states


def test_heads_begin_with_many_different_memories():
    shape = Shape.of(config_of(layer_types=MIXERS, delta_heads=64, mamba_heads=64))
    weights = initial_weights(shape, seed=3)
    for layer in (0, 1):
        rates = weights[f"layers.{layer}.mixer.log_rate"].exp()
        steps = functional.softplus(weights[f"layers.{layer}.mixer.step_bias"])
        assert 1 <= rates.min() < 3 < 14 < rates.max() <= 16
        assert 0.001 <= steps.min() < 0.002 < 0.05 < steps.max() <= 0.1
    assert not torch.equal(weights["layers.0.mixer.log_rate"], weights["layers.1.mixer.log_rate"])


def test_muon_and_fp8_get_the_projections_alone():
    tensors = Shape.of(config_of(layer_types=[f"{mixer}+none" for mixer in MIXERS])).tensors
    maps = {name.split(".")[3] for name, spec in tensors.items() if ".mixer." in name and spec.is_linear_map}
    assert maps == {"query", "key", "value", "gate", "step", "beta", "out"}


def test_heads_that_do_not_share_their_keys_evenly_are_refused():
    with pytest.raises(InputError, match=r"model\.mamba_groups.*does not divide model\.mamba_heads = 6"):
        config_of(layer_types=["mamba2"], mamba_heads=6, mamba_groups=4)


def test_the_size_of_a_mixer_that_no_layer_has_is_named_and_changes_nothing():
    config = config_of(layer_types=["mamba2"], delta_heads=8)
    assert idle_settings(config.model, Shape.of(config)) == {"delta_heads": "gated_delta_net in model.layer_types"}
    assert Shape.of(config) == Shape.of(config_of(layer_types=["mamba2"]))
