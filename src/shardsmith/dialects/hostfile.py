"""Hostfiles: `host slots=8`, and in FlagScale's also `type=A100`."""

import re
from pathlib import Path
from typing import NamedTuple

from shardsmith.dialects.documents import read_text
from shardsmith.dialects.reading import Reading
from shardsmith.errors import InputError

_USUAL_PROFILES = {"a100": "a100-80gb", "a800": "a100-80gb", "h100": "h100-80gb"}  # of devices with several sizes
_LINE = re.compile(r"(\S+)\s+slots\s*=\s*([1-9]\d{0,5})(?:\s+max[_-]slots=\d+)?(?:\s+type\s*=\s*(\S+))?")


class Hosts(NamedTuple):
    origin: str
    nodes: int
    slots: int
    device: str | None

    def tell(self, reading: Reading, most_nodes: int | None = None, most_slots: int | None = None) -> None:
        reading.state("cluster.nodes", min(self.nodes, most_nodes or self.nodes), self.origin)
        reading.state("cluster.devices_per_node", min(self.slots, most_slots or self.slots), self.origin)
        if self.device:
            profile = _USUAL_PROFILES.get(self.device.lower(), self.device.lower())
            reading.state("cluster.hardware", profile, self.origin)
            if profile != self.device.lower() and "cluster.hardware" not in reading.later:
                reading.remark(f"{self.origin} says {self.device}, which is taken as {profile}. See cluster.hardware.")


def is_hostfile(text: str) -> bool:
    return bool(re.search(r"^[ \t]*[\w.@-]+[ \t]+slots[ \t]*=", text, re.MULTILINE))


def parse(text: str, origin: str) -> Hosts:
    hosts: dict[str, tuple[int, str | None]] = {}
    for number, line in enumerate(text.splitlines(), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        if not (found := _LINE.fullmatch(line)):
            raise InputError(f"{origin}, line {number}, should be like `host slots=8`, and is {line[:60]!r}.")
        if found[1] in hosts:
            raise InputError(f"{origin}, line {number}, repeats the host {found[1]}. Remove one.")
        hosts[found[1]] = int(found[2]), found[3]
    if len(kinds := set(hosts.values())) != 1:
        raise InputError(f"{origin} should list one or more hosts, all with the same slots and type.")
    return Hosts(origin, len(hosts), *kinds.pop())


def read_sizes(reading: Reading, where: str, hostfile: str | None, nodes: int | None, per_node: int | None) -> None:
    """A launcher's own counts, which take part of its hostfile. As upstream, one that is not there is left out."""
    if hostfile and Path(hostfile).is_file():
        parse(read_text(Path(hostfile)), hostfile).tell(reading, nodes, per_node)
        return
    if hostfile:
        reading.remark(f"{where} names the hostfile {hostfile}, which is not there.")
    for key, size in (("cluster.nodes", nodes), ("cluster.devices_per_node", per_node)):
        if size:
            reading.state(key, size, where)
