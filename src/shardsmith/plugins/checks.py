"""Tries a plug-in's module on a few tokens before it trains, since each of these faults would train without a word."""

from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from shardsmith.errors import InputError
from shardsmith.plugins.blueprint import Blueprint, call_module

_SHORT_SEQ_LEN = 64
_WEIGHT_NOISE = 0.02  # so that an output layer that starts at zero hides nothing
# Outputs that should be equal may differ by rounding, by these shares of their norm. In fp32 a sum of slices gets more
# room, since an accelerator's convolutions may multiply in TF32.
_FP32_TOLERANCE = 1e-4
_FP32_SUM_TOLERANCE = 5e-3
_16_BIT_TOLERANCE = 0.05


def check_module(blueprint: Blueprint, num_parts: int, device: torch.device, dtype: torch.dtype) -> None:
    """Raise an `InputError` if a layout, a resume or recomputation would change what the module computes."""
    trial = _most_telling_trial(blueprint, device, dtype)
    with blueprint.explaining_failure("as it was tried before the first step"):
        trial.check_it_has_no_hidden_state()
        trial.check_every_parameter_learns()
        trial.check_what_tokens_see()
    if num_parts > 1:
        with blueprint.explaining_failure(f"with one of {num_parts} slices of the tensors that it splits"):
            trial.check_splits(num_parts)


def _most_telling_trial(blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> "_Trial":
    """Prefer short sequences, which are quick, and fp32, whose rounding hides no leak.

    A module that works in long chunks needs the run's own length, and some kernels need its 16 bits.
    """
    short_sizes = blueprint.sizes._replace(seq_len=min(blueprint.sizes.seq_len, _SHORT_SEQ_LEN))
    short = replace(blueprint, sizes=short_sizes)
    for candidate, candidate_dtype in ((short, torch.float32), (short, dtype), (blueprint, torch.float32)):
        with suppress(InputError):  # if the module is at fault, the last try says so
            return _Trial(candidate, device, candidate_dtype)
    return _Trial(blueprint, device, dtype)


class _Trial:
    """A module with tensors of its own, and two random sequences on which it has run once."""

    def __init__(self, blueprint: Blueprint, device: torch.device, dtype: torch.dtype) -> None:
        self._blueprint = blueprint
        self._device = device
        self._dtype = dtype
        self._generator = torch.Generator().manual_seed(0)
        self._tensors = blueprint.initial_tensors(seed=0)
        for name, again in blueprint.initial_tensors(seed=0).items():
            if not torch.equal(again, self._tensors[name]):
                raise blueprint.refusal(
                    f"gives {name} other initial values each time. Draw them from PyTorch's global generator."
                )

        self._parameter_names = [name for name, _ in blueprint.template.named_parameters()]
        for name, tensor in self._tensors.items():
            if name in self._parameter_names:
                noisy = tensor + _WEIGHT_NOISE * torch.randn(tensor.shape, generator=self._generator)
                self._tensors[name] = noisy.to(device, dtype).requires_grad_()
            else:
                self._tensors[name] = tensor.to(device)
        self._slice = (0, 1)  # which one the module sees, of how many
        self._module = blueprint.bound_to(lambda name: blueprint.slice_of(name, self._tensors[name], *self._slice))
        self._x = self._random_input()
        with blueprint.explaining_failure(f"on two sequences of {blueprint.sizes.seq_len} tokens in {dtype}"):
            self._output(self._x.clone())

    def _random_input(self) -> Tensor:
        sizes = self._blueprint.sizes
        return torch.randn(2, sizes.seq_len, sizes.hidden, generator=self._generator).to(self._device, self._dtype)

    def _output(self, x: Tensor, document_starts: Tensor | None = None) -> Tensor:
        if self._blueprint.is_mixer:
            return call_module(self._blueprint, self._module, x, document_starts).float()
        return call_module(self._blueprint, self._module, x.flatten(0, 1)).reshape(x.shape).float()

    def _differ(self, first: Tensor, second: Tensor, fp32_tolerance: float = _FP32_TOLERANCE) -> bool:
        tolerance = fp32_tolerance if self._dtype == torch.float32 else _16_BIT_TOLERANCE
        return bool((first - second).norm() > tolerance * first.norm())

    def _generator_states(self) -> list[Tensor]:
        states = [torch.get_rng_state()]
        if self._device.type != "cpu":
            states.append(torch.get_device_module(self._device.type).get_rng_state(self._device))
        return states

    @torch.no_grad()
    def check_it_has_no_hidden_state(self) -> None:
        versions = {name: tensor._version for name, tensor in self._tensors.items()}
        states = self._generator_states()
        first = self._output(self._x.clone())
        if not all(map(torch.equal, states, self._generator_states())):
            raise self._blueprint.refusal(
                "draws random numbers, which would differ between layouts and when it is recomputed. Set its dropout "
                "to 0. model.dropout applies to its output."
            )
        for name, tensor in self._tensors.items():
            if tensor._version != versions[name]:
                raise self._blueprint.refusal(f"changes {name} as it runs, which would differ between layouts.")
        if self._differ(first, self._output(self._x.clone())):
            raise self._blueprint.refusal("gives another output when it is run again, so it cannot be recomputed.")

    def check_every_parameter_learns(self) -> None:
        x = self._x.clone().requires_grad_()
        parameters = [self._tensors[name] for name in self._parameter_names]
        _, *gradients = torch.autograd.grad(self._output(x).sum(), [x, *parameters], allow_unused=True)
        for name, gradient in zip(self._parameter_names, gradients, strict=True):
            if gradient is None:
                raise self._blueprint.refusal(f"does not use {name}, so nothing would update it. Remove it.")

    @torch.no_grad()
    def check_what_tokens_see(self) -> None:
        """Replace some tokens, and see that the outputs of those that must not see them stay as they are."""
        blueprint = self._blueprint
        seq_len = blueprint.sizes.seq_len
        if self._sees(seen=(1, slice(None)), by=(0, slice(None))):
            raise blueprint.refusal("mixes the sequences of a batch, so its numbers would depend on the micro batch.")
        if seq_len < 2:
            return

        # A leak may reach only the next token, and may stop at the edges of chunks. So the cut is at an odd position.
        cut = min(seq_len // 2 | 1, seq_len - 1)
        before = (0, slice(cut - 1, cut))
        after = (0, slice(cut, cut + 1))
        sees_later = self._sees(seen=(0, slice(cut, None)), by=before)
        if blueprint.is_mixer and sees_later:
            raise blueprint.refusal("lets a token see later ones, so it would learn to copy the labels.")
        if not blueprint.is_mixer and (sees_later or self._sees(seen=(0, slice(cut)), by=after)):
            raise blueprint.refusal("lets a token see others. Add it as a mixer.")
        if blueprint.takes_document_starts:
            starts = torch.zeros(2, seq_len, dtype=torch.int64, device=self._device)
            starts[:, cut:] = cut
            if self._sees(seen=(0, slice(cut)), by=after, document_starts=starts):
                raise blueprint.refusal("takes document_starts, but lets a token see the document before its own.")

    def _sees(self, seen: tuple[int, slice], by: tuple[int, slice], document_starts: Tensor | None = None) -> bool:
        """Say whether the outputs at some positions of a sequence change with the inputs at others."""
        changed = self._x.clone()
        changed[seen] = self._random_input()[seen]
        return self._differ(self._output(self._x, document_starts)[by], self._output(changed, document_starts)[by])

    @torch.no_grad()
    def check_splits(self, num_parts: int) -> None:
        whole = self._output(self._x)
        total = torch.zeros_like(whole)
        for index in range(num_parts):
            self._slice = (index, num_parts)
            total += self._output(self._x)
        if self._differ(whole, total, _FP32_SUM_TOLERANCE):
            raise self._blueprint.refusal(
                f"declares splits whose {num_parts} outputs do not add up to its whole output. Between its first split "
                "tensor and its last, each slice of channels must need no other. Take a fused projection apart."
            )
