"""Expert parallelism in which a token crosses the network once per node, and not once per expert.

A token first goes to one rank of each node that has an expert for it: its relay, which has the sender's place in that
node. The relay sends it on to those experts over the node's fast links, adds up their weighted results, and returns
that one row. Both hops are plain all-to-alls.
"""

from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from shardsmith.architecture.kernels import EXPERT_CHUNKS
from shardsmith.model.experts import Experts, Meanwhile
from shardsmith.model.kernels.compiling import copy_of_view
from shardsmith.model.kernels.permuting import Fan, count_choices, fan_in
from shardsmith.model.kernels.selective_checkpoint import SAVE_ALWAYS, saving_result
from shardsmith.parallel import dispatch
from shardsmith.parallel.collectives import Group, wait
from shardsmith.parallel.dispatch import Delivery, Route, RowCounts, plan_delivery, read_tables, receive, send
from shardsmith.parallel.expert import RemoteExperts


class _Hops(NamedTuple):
    """The two hops of one chunk of tokens."""

    across: Route  # from the token's rank to its relays
    within: Delivery  # from a relay to the experts of its node


def exchange_choices(chosen: Tensor, way: Route, across: Group) -> Tensor:
    """Return the choices of the tokens that this rank relays, as (tokens, top_k).

    A rehearsal wraps this function, and only that wrapper reads `across`.
    """
    return wait(dispatch.send_without_gradient(way, chosen.int()))


class RelayedExperts(RemoteExperts):
    """This rank's share of the experts of a group that spans several nodes, which tokens reach by way of relays."""

    def __init__(self, experts: Experts, group: Group, across: Group, within: Group) -> None:
        """Take the group's ranks `within` this node, and those `across` the nodes that have this rank's place."""
        super().__init__(experts, group)
        self._across = across
        self._within = within

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor, meanwhile: Meanwhile) -> Tensor:
        """Return the weighted sum of each token's experts' outputs. The arguments are those of `RemoteExperts`.

        Other work hides the hop across the network, while the hop inside a node is waited for.
        """
        num_chunks = 1 if meanwhile else EXPERT_CHUNKS
        plans = saving_result(SAVE_ALWAYS, self._plan, chosen, len(counts), num_chunks)
        # The relay weights the results, so the weights travel with the tokens: (tokens, hidden + top_k).
        payload = torch.cat([x, weights.to(x.dtype)], 1)
        outbound = [
            saving_result(SAVE_ALWAYS, send, plan.across, rows)
            for plan, rows in zip(plans, payload.chunk(num_chunks), strict=True)
        ]
        del payload
        if meanwhile:
            meanwhile[0]()

        # Each chunk is popped from its list, so that its buffer is freed as soon as it has been used.
        returning = []
        for plan in plans:
            node_sums = self._relay(plan.within, receive(plan.across, outbound.pop(0)), hidden=x.shape[1])
            returning.append(saving_result(SAVE_ALWAYS, send, plan.across.back(), node_sums))
        if meanwhile:
            meanwhile[1]()

        outputs = []
        for plan in plans:
            to_nodes = cast(Fan, plan.across.picking)
            outputs.append(fan_in(receive(plan.across.back(), returning.pop(0)), to_nodes))
        return torch.cat(outputs) if len(outputs) > 1 else outputs[0]

    def _relay(self, plan: Delivery, payload: Tensor, hidden: int) -> Tensor:
        """Return, for each token that has arrived, the weighted sum of the results of this node's experts."""
        tokens = payload[:, :hidden]
        weights = copy_of_view(payload[:, hidden:])
        returning = self._run_experts(plan, saving_result(SAVE_ALWAYS, send, plan.way, tokens))
        return self._combine(plan, returning, weights)

    def _nodes_of(self, chosen: Tensor, num_experts: int) -> Tensor:
        """Return each choice's node, as (tokens, top_k).

        A token goes to a node only once, so a repeated node is replaced by the number of nodes: an empty slot.

        For example, with 8 experts on 2 nodes, the choices [1, 6, 3] give [0, 1, 2]: expert 3 is on node 0 again.
        """
        num_nodes = self._across.size
        nodes = chosen // (num_experts // num_nodes)
        is_same = nodes[:, :, None] == nodes[:, None, :]  # (tokens, choice, other choice)
        is_repeat = is_same.tril(-1).any(2)
        return nodes.masked_fill(is_repeat, num_nodes)

    def count(self, chunks: tuple[Tensor, ...], num_experts: int) -> tuple[RowCounts, ...]:
        """Tell the group what the `chunks` of this rank's tokens chose. Returns the counts of the two hops."""
        num_nodes = self._across.size
        by_chunk = []
        for chosen in chunks:
            tokens_by_node = count_choices(self._nodes_of(chosen, num_experts)[None], num_nodes + 1)
            tokens_by_node = tokens_by_node[0, :num_nodes]  # without the empty slots
            rows_by_expert = count_choices(chosen[None], num_experts).view(num_nodes, -1)
            by_chunk.append(torch.cat([tokens_by_node[:, None], rows_by_expert], 1))

        # One exchange tells each relay both how many tokens it gets, and how many rows they make for each expert.
        outgoing = torch.stack(by_chunk, 1)  # (node, chunk, 1 + that node's experts)
        incoming = dispatch.exchange_counts(outgoing, self._across)
        across = RowCounts(outgoing=outgoing[..., :1], incoming=incoming[..., :1])

        relayed = incoming[..., 1:].sum(0)  # (chunk, this node's experts)
        relayed = relayed.unflatten(1, (self._within.size, -1)).transpose(0, 1)  # (rank, chunk, that rank's experts)
        within = RowCounts(outgoing=relayed, incoming=dispatch.exchange_counts(relayed, self._within))
        return across, within

    def _plan(self, chosen: Tensor, num_experts: int, num_chunks: int) -> tuple[Any, ...]:
        """Return the `_Hops` of each chunk of tokens. The host waits once here, for the counts."""
        chunks = chosen.chunk(num_chunks)
        num_nodes = self._across.size
        experts_per_node = num_experts // num_nodes
        across, within = self.count(chunks, num_experts)
        across_table, within_table = read_tables(across, within)

        plans = []
        for index, chunk in enumerate(chunks):
            across_sizes, _ = across.parse(across_table[index])
            to_nodes = Fan.of_filled(self._nodes_of(chunk, num_experts), num_nodes, across_sizes.num_sent)
            first_hop = Route(group_name=self._across.name, sizes=across_sizes, picking=to_nodes, placing=None)

            # As a relay, this rank fills only the slots of its own node's experts.
            relayed_choices = exchange_choices(chunk, first_hop, self._across)
            is_in_node = relayed_choices // experts_per_node == self._across.rank
            local_experts = torch.where(is_in_node, relayed_choices % experts_per_node, experts_per_node)
            within_sizes, host_expert_counts = within.parse(within_table[index])
            to_experts = Fan.of_filled(local_experts, experts_per_node, within_sizes.num_sent)
            incoming = within.incoming[:, index]
            second_hop = plan_delivery(self._within, to_experts, incoming, within_sizes, host_expert_counts)
            plans.append(_Hops(across=first_hop, within=second_hop))
        return tuple(plans)
