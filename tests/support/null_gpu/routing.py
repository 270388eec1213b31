"""No kernel runs on the null GPU, so the experts' counts that the host reads have to be made up."""

from unittest import mock

import torch

from shardsmith.config.layout import Layout
from shardsmith.model.kernels import grouped
from shardsmith.parallel import dispatch, expert
from shardsmith.training.rehearsal import EvenRouting, mirrored_counts


def route_evenly(config):
    """From now on the host reads the counts of a rehearsal, in which every rank spreads its tokens evenly."""
    layout, model = Layout.of(config), config.model
    tokens = layout.micro_batch * config.data.seq_len // layout.cp // (layout.tp // layout.expert_parts)
    chosen = EvenRouting(model.experts, torch.device("cpu")).like(torch.empty(tokens, model.top_k))
    remote, construct = [], expert.RemoteExperts.__init__

    def noted_construct(module, *arguments):
        construct(module, *arguments)
        remote.append(module)

    def to_host(counts):
        counts.cpu()  # for the wait
        if not remote:
            return chosen.flatten().bincount(minlength=model.experts)
        with mock.patch.object(dispatch, "exchange_counts", mirrored_counts):
            exchanges = remote[0].count(chosen.chunk(len(counts)), model.experts)
        return torch.cat([exchange.table() for exchange in exchanges], 1)

    expert.RemoteExperts.__init__ = noted_construct
    grouped.to_host = to_host
