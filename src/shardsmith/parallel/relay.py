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
from shardsmith.model.kernels.compiling import copied
from shardsmith.model.kernels.keeping import ALWAYS, kept
from shardsmith.model.kernels.permuting import Fan, count_choices, fan_in
from shardsmith.parallel import dispatch
from shardsmith.parallel.collectives import Group, wait
from shardsmith.parallel.dispatch import Counts, Delivery, Way, delivery, read_tables, receive, send
from shardsmith.parallel.expert import RemoteExperts


class _Plan(NamedTuple):
    """The two hops of one chunk of tokens."""

    across: Way  # from the token's rank to its relays
    within: Delivery  # from a relay to the experts of its node


def exchange_choices(chosen: Tensor, way: Way, across: Group) -> Tensor:
    """Return the choices of the tokens that this rank relays, as (tokens, top_k)."""
    return wait(dispatch.start(way, chosen.int()))


class RelayedExperts(RemoteExperts):
    def __init__(self, experts: Experts, group: Group, across: Group, within: Group) -> None:
        """`within` are the group's ranks in this node, and `across` those in this rank's place in every node."""
        super().__init__(experts, group)
        self._across, self._within = across, within

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, counts: Tensor, meanwhile: Meanwhile) -> Tensor:
        """As `Experts`. Other work hides the hop across the network, and the hop inside a node is waited for."""
        num_chunks = 1 if meanwhile else EXPERT_CHUNKS
        plans = kept(ALWAYS, self._plan, chosen, len(counts), num_chunks)
        loaded = torch.cat([x, weights.to(x.dtype)], 1)  # the relay weights the results
        going = [
            kept(ALWAYS, send, plan.across, tokens)
            for plan, tokens in zip(plans, loaded.chunk(num_chunks), strict=True)
        ]
        del loaded
        for step in meanwhile[:1]:
            step()
        returning = []
        for plan in plans:
            summed = self._relay(plan.within, receive(plan.across, going.pop(0)), x.shape[1])
            returning.append(kept(ALWAYS, send, plan.across.back(), summed))
        for step in meanwhile[1:]:
            step()
        mixed = [
            fan_in(receive(plan.across.back(), returning.pop(0)), cast(Fan, plan.across.picking)) for plan in plans
        ]
        return torch.cat(mixed) if len(mixed) > 1 else mixed[0]

    def _relay(self, plan: Delivery, loaded: Tensor, hidden: int) -> Tensor:
        """Return, for each token that has arrived, the weighted sum of the results of this node's experts."""
        tokens, weights = loaded[:, :hidden], copied(loaded[:, hidden:])
        returning = self._multiply(plan, kept(ALWAYS, send, plan.way, tokens))
        return self._combine(plan, returning, weights)

    def _nodes_of(self, chosen: Tensor, experts: int) -> Tensor:
        """Return each choice's node, as (tokens, top_k). A repeated node is replaced by the number of nodes."""
        nodes = chosen // (experts // self._across.size)
        is_same = nodes[:, :, None] == nodes[:, None, :]  # (tokens, choice, other choice)
        is_repeat = is_same.tril(-1).any(2)
        return nodes.masked_fill(is_repeat, self._across.size)

    def count(self, chunks: tuple[Tensor, ...], experts: int) -> tuple[Counts, ...]:
        num_nodes, by_chunk = self._across.size, []
        for chosen in chunks:
            tokens = count_choices(self._nodes_of(chosen, experts)[None], num_nodes + 1)[0, :num_nodes]
            choices = count_choices(chosen[None], experts).view(num_nodes, -1)
            by_chunk.append(torch.cat([tokens[:, None], choices], 1))
        outgoing = torch.stack(by_chunk, 1)  # (node, chunk, 1 + its experts)
        incoming = dispatch.exchange_counts(outgoing, self._across)
        across = Counts(outgoing[..., :1], incoming[..., :1])

        relayed = incoming[..., 1:].sum(0).unflatten(1, (self._within.size, -1)).transpose(0, 1)
        within = Counts(relayed, dispatch.exchange_counts(relayed, self._within))
        return across, within

    def _plan(self, chosen: Tensor, experts: int, num_chunks: int) -> tuple[Any, ...]:
        chunks, experts_here = chosen.chunk(num_chunks), experts // self._across.size
        across, within = self.count(chunks, experts)
        across_table, within_table = read_tables(across, within)
        plans = []
        for number, its_choices in enumerate(chunks):
            sizes, _ = across.parse(across_table[number])
            to_nodes = Fan.of_filled(self._nodes_of(its_choices, experts), self._across.size, sizes.num_sent)
            first_hop = Way(self._across.name, sizes, picking=to_nodes, placing=None)

            relayed = exchange_choices(its_choices, first_hop, self._across)
            is_here = relayed // experts_here == self._across.rank
            keys = torch.where(is_here, relayed % experts_here, experts_here)
            sizes, by_expert = within.parse(within_table[number])
            to_experts = Fan.of_filled(keys, experts_here, sizes.num_sent)
            second_hop = delivery(self._within, to_experts, within.incoming[:, number], sizes, by_expert)
            plans.append(_Plan(across=first_hop, within=second_hop))
        return tuple(plans)
