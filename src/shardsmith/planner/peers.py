"""What the timings of single devices and links say: the network's speed, and which are far behind their peers."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

# A part is reported if it reaches less than this share of its peers' rate.
_SLOW_MATMUL_SHARE = 0.7
_SLOW_TRANSFER_SHARE = 0.5  # of memory, and of links
_SLOW_LONE_LINK_SHARE = 0.25  # of the usual rate, for a link that has no peers

_UNITS = {"TFLOP/s": 1e12, "GB/s": 1e9, "Gbit/s": 1e9 / 8}  # in FLOPs or bytes per second


def ring_rounds(count: int) -> list[dict[int, int]]:
    """Return every member's partner in each round, such that all neighbours in a ring of `count` members meet once.

    A member has at most one partner in a round, so that a round's links can be timed at once. For 4 members, the first
    round pairs 0 with 1 and 2 with 3, and the second pairs 1 with 2 and 3 with 0.
    """
    is_closed = count > 2  # two members have only one link between them
    num_links = count if is_closed else count - 1
    links = [(member, (member + 1) % count) for member in range(num_links)]
    last_round = []
    if is_closed and count % 2:  # the closing link of an odd ring has a member in each of the other rounds
        last_round.append(links.pop())
    rounds = []
    for pairs in (links[0::2], links[1::2], last_round):
        if pairs:
            rounds.append(dict(pairs) | {second: first for first, second in pairs})
    return rounds


def _far_behind(rates: dict[str, float], slow_share: float, unit: str) -> list[str]:
    """Return a sentence for each rate below `slow_share` of the usual one.

    Each rate is in FLOPs or bytes per second, and its key is the opening of its sentence, such as "Device 3 of node1
    multiplies at". The usual rate is the median of the faster half, since one bad node spoils two links of a ring.
    """
    if len(rates) < 2:
        return []
    faster_half = sorted(rates.values())[len(rates) // 2 :]
    usual = statistics.median_high(faster_half)
    scale = _UNITS[unit]
    return [
        f"{opening} {rate / scale:.3g} {unit}, and its peers {usual / scale:.3g}."
        for opening, rate in rates.items()
        if rate < slow_share * usual
    ]


class Peers:
    """The measured speeds of a cluster's devices, and of the links between them."""

    def __init__(self, ranks: Sequence[dict[str, Any]], hosts: Sequence[str]) -> None:
        """`ranks` has each rank's result of `training.peers.measure`, host by host.

        A result has the device's `flops` per second, its `memory` rate in bytes per second, and its `links`. Each link
        has the `peer`'s rank, its `latency` in seconds, and its `bytes_per_second`.
        """
        self._ranks = ranks
        self._hosts = hosts
        self._per_node = len(ranks) // len(hosts)

        # Links' bytes per second in each direction, keyed by how a sentence about the link begins.
        self._inside_nodes: dict[str, float] = {}
        device_rates_between_nodes = defaultdict(list)
        latencies_seconds = [0.0]
        for (first, second), ends in _links_by_pair(ranks).items():
            bytes_per_second = min(end["bytes_per_second"] for end in ends)
            first_node = first // self._per_node
            second_node, second_place = divmod(second, self._per_node)
            if first_node == second_node:
                opening = f"The link from device {self._name_of(first)} to device {second_place} carries"
                self._inside_nodes[opening] = bytes_per_second
            else:
                opening = f"The link between {hosts[first_node]} and {hosts[second_node]} carries"
                device_rates_between_nodes[opening].append(bytes_per_second)
                latencies_seconds.append(min(end["latency"] for end in ends))
        # All of a node's devices send at once.
        self._between_nodes = {
            opening: len(rates) * min(rates) for opening, rates in device_rates_between_nodes.items()
        }

        self.network_latency_us = 1e6 * statistics.median_high(latencies_seconds)
        self.network_gbps = min(self._between_nodes.values(), default=0) * 8 / 1e9  # a step waits for the slowest

    def _name_of(self, rank: int) -> str:
        """Name a rank's device by its number on its host, and by that host if it has a name."""
        node, place = divmod(rank, self._per_node)
        host = self._hosts[node]
        return f"{place} of {host}" if host else str(place)

    def _device_rates(self, key: str, verb: str) -> dict[str, float]:
        """Return one of the measurements of every device, keyed by how a sentence about it begins."""
        return {f"Device {self._name_of(rank)} {verb}": measured[key] for rank, measured in enumerate(self._ranks)}

    def laggards(self, expected_gbps: float) -> list[str]:
        """Return a sentence for each device or link that is much slower than its peers.

        A lone link between nodes has no peers, so it is held to `expected_gbps`, which such hardware usually has.
        """
        sentences = _far_behind(self._device_rates("flops", "multiplies at"), _SLOW_MATMUL_SHARE, "TFLOP/s")
        sentences += _far_behind(self._device_rates("memory", "moves its memory at"), _SLOW_TRANSFER_SHARE, "GB/s")
        sentences += _far_behind(self._inside_nodes, _SLOW_TRANSFER_SHARE, "GB/s")
        sentences += _far_behind(self._between_nodes, _SLOW_TRANSFER_SHARE, "Gbit/s")
        if len(self._between_nodes) == 1 and self.network_gbps < _SLOW_LONE_LINK_SHARE * expected_gbps:
            (opening,) = self._between_nodes
            sentences.append(f"{opening} {self.network_gbps:.3g} Gbit/s, where {expected_gbps:g} is usual.")
        return sentences


def _links_by_pair(ranks: Sequence[dict[str, Any]]) -> dict[tuple[int, int], list[dict[str, Any]]]:
    """Collect what both ends measured of each link, under its two ranks, the lower first."""
    ends_by_pair = defaultdict(list)
    for rank, measured in enumerate(ranks):
        for link in measured["links"]:
            pair = (min(rank, link["peer"]), max(rank, link["peer"]))
            ends_by_pair[pair].append(link)
    return ends_by_pair
