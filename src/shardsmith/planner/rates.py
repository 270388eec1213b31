"""Seconds for the three kinds of work: matmuls, passes over memory, and collectives."""

from functools import cache
from typing import NamedTuple

from shardsmith.planner.setting import Setting

_RECIPE_SPEEDS = {"tensorwise": 1.0, "rowwise": 0.9, "blockwise": 0.85, "mxfp8": 0.95}  # finer scales cost; assumed
_MOST_HOPS = 7  # of an all-to-all: a rack's switch serves the further ranks at the same time
_CPU_ROUNDING_BYTES = 100  # it converts element by element, to 8 bits and back


def side_by_side(first: float, second: float) -> float:
    """Two kinds of work that overlap. Where they are nearly equal, each stalls the other now and then."""
    return (first**3 + second**3) ** (1 / 3)


def exposed(traffic: float, computation: float) -> float:
    """What is left of the first, behind the second."""
    return side_by_side(traffic, computation) - computation


class Ring(NamedTuple):
    """A group of ranks. Sizes are those of the whole tensor, in bytes."""

    size: int
    latency: float  # seconds, of one pass around it
    seconds_per_byte: float

    def gather(self, size: float) -> float:
        """Also a reduce-scatter, and half an all-reduce."""
        return self.latency + size * self.seconds_per_byte


class Rates:
    def __init__(self, setting: Setting) -> None:
        hardware = self._hardware = setting.hardware
        per_node, devices = setting.work.devices_per_node, setting.work.num_devices
        self._domain = max(per_node, hardware.link_domain or 0)  # the devices that the fast links join
        self._is_one_domain = devices <= self._domain
        if self._domain > per_node and devices % self._domain:  # a job then takes 64 of a rack's 72
            self._domain = max(per_node, 2 ** (self._domain.bit_length() - 1))
        self.peak_flops = hardware.peak_flops(setting.precision)
        self.memory_rate = hardware.memory_gb_per_second * 1e9 * hardware.memory_efficiency  # bytes per second
        self._link_rate = hardware.link_gb_per_second * 1e9 * hardware.link_efficiency
        # One device's share of its node's.
        self._network_rate = hardware.network_gbps / 8 * 1e9 * hardware.network_efficiency / per_node
        self._per_flop = 1 / (self.peak_flops * hardware.matmul_efficiency * setting.traits.matmul_speed)
        self._per_operand = hardware.operand_passes * setting.element_bytes / self.memory_rate
        self._idle_outputs = hardware.idle_outputs
        self._fp8_share = self._rounding = 0.0  # of a matmul's time; seconds per element of a linear layer's tensors
        if setting.fp8:
            speed = 1 if setting.on_cpu else hardware.fp8_efficiency * _RECIPE_SPEEDS[setting.fp8]
            self._fp8_share = self.peak_flops / hardware.fp8_flops(setting.fp8) / speed
            self._rounding = (
                _CPU_ROUNDING_BYTES if setting.on_cpu else setting.traits.rounding_bytes
            ) / self.memory_rate
        self.ring, self.exchange = cache(self._ring), cache(self._exchange)

    def matmul(self, rows: float, columns: float, depth: float, groups: float = 1) -> float:
        """`groups` matmuls of this shape, in one launch."""
        outputs = groups * rows * columns
        operands = outputs + groups * depth * (rows + columns)
        return 2 * (outputs + self._idle_outputs) * depth * self._per_flop + operands * self._per_operand

    def linear(self, tokens: float, width_in: float, width_out: float, groups: float = 1) -> tuple[float, float, float]:
        """The forward pass, the input's gradient and the weight's."""
        return (
            self.matmul(tokens, width_out, width_in, groups),
            self.matmul(tokens, width_in, width_out, groups),
            self.matmul(width_out, width_in, tokens, groups),
        )

    def block_linear(self, tokens: float, width_in: float, width_out: float, groups: float) -> tuple[float, ...]:
        """As `linear`, and in FP8 with the rounding of each matmul's operands."""
        seconds = self.linear(tokens, width_in, width_out, groups)
        if not self._fp8_share:
            return seconds
        x, grad, weight = (
            groups * self._rounding / 2 * size for size in (tokens * width_in, tokens * width_out, width_in * width_out)
        )
        roundings = x + weight, grad + weight, grad + x
        return tuple(one * self._fp8_share + rounding for one, rounding in zip(seconds, roundings, strict=True))

    def _linked_members(self, size: int, stride: int) -> float:
        if self._is_one_domain or self._domain % (size * stride) == 0:
            return size
        return max(1, min(self._domain / stride, size / 2))

    def _ring(self, size: int, stride: int) -> Ring:
        """`size` ranks, `stride` apart. Those of one node pool their shares of its network."""
        local, hardware = self._linked_members(size, stride), self._hardware
        rate = self._link_rate if local == size else self._network_rate * local
        rate = min(rate, self._link_rate) if local > 1 else rate
        crossings = size / local - 1
        latency = (local - 1) * hardware.link_latency_us + crossings * hardware.network_latency_us
        return Ring(size, latency * 1e-6, (size - 1) / size / rate)

    def _exchange(self, size: int, stride: int, copies: int = 1) -> Ring:
        """For an all-to-all, of the bytes that one rank holds. Here each rank has only its own share of the network.

        A row is held as `copies`, each for a random rank, of which only one goes to any node or rank.
        """
        local, hardware = self._linked_members(size, stride), self._hardware

        def sent_to(places: float) -> float:
            return (1 - (1 - 1 / places) ** copies) / copies

        linked = (size if copies > 1 else local) * (1 - 1 / local) * sent_to(size)  # a node passes on what it gets
        per_byte = max(linked / self._link_rate, (size / local - 1) * sent_to(size / local) / self._network_rate)
        hops = min(local - 1, _MOST_HOPS)
        return Ring(
            size, (hops * hardware.link_latency_us + (local < size) * hardware.network_latency_us) * 1e-6, per_byte
        )

    def send(self, size: float, span: int) -> float:
        """Between neighbours of a chain that spans this many devices."""
        if self._is_one_domain or span <= self._domain:
            return self._hardware.link_latency_us * 1e-6 + size / self._link_rate
        return self._hardware.network_latency_us * 1e-6 + size / self._network_rate
