"""Reads hostfiles, whose lines are `host slots=8`. FlagScale's may add `type=A100`."""

import re
from pathlib import Path
from typing import Any, NamedTuple

from shardsmith.config.documents import read_text
from shardsmith.config.validation import Draft
from shardsmith.errors import InputError

_USUAL_PROFILES = {"a100": "a100-80gb", "a800": "a100-80gb", "h100": "h100-80gb"}  # of devices with several sizes
_LINE = re.compile(
    r"([\w:][\w.@:%-]*)(?:\s+slots\s*=\s*([1-9]\d{0,5}))?(?:\s+max[_-]slots=\d+)?(?:\s+type\s*=\s*(\S+))?"
)
THIS_MACHINE = ("localhost", "127.0.0.1")


class Hosts(NamedTuple):
    """The machines of a hostfile, which all have the same number and type of devices."""

    origin: str
    names: list[str]
    slots: int | None
    device: str | None

    def settings(self) -> dict[str, Any]:
        """Return the keys of the `cluster` section that follow from these hosts."""
        device = (self.device or "").lower()
        profile = _USUAL_PROFILES.get(device, device)
        values = {"nodes": len(self.names), "devices_per_node": self.slots, "hardware": profile}
        if len(self.names) > 1 or self.names[0] not in THIS_MACHINE:
            values |= {"launcher": "ssh", "hostfile": str(Path(self.origin).absolute())}
        return {key: value for key, value in values.items() if value}


def is_hostfile(text: str) -> bool:
    return bool(re.search(r"^[ \t]*[\w.@-]+[ \t]+slots[ \t]*=", text, re.MULTILINE))


def parse(text: str, origin: str) -> Hosts:
    """Parse a hostfile, refusing one whose hosts repeat or differ."""
    hosts: dict[str, tuple[int | None, str | None]] = {}
    for number, whole_line in enumerate(text.splitlines(), 1):
        line = whole_line.partition("#")[0].strip()
        if not line:
            continue
        match = _LINE.fullmatch(line)
        if not match:
            raise InputError(f"{origin}, line {number}, should be like `host slots=8`, and is {line[:60]!r}.")
        name, slots, device = match.groups()
        if name in hosts:
            raise InputError(f"{origin}, line {number}, repeats the host {name}. Remove one.")
        hosts[name] = (int(slots) if slots else None, device)
    machines = set(hosts.values())
    if len(machines) != 1:
        raise InputError(f"{origin} should list one or more hosts, all with the same slots and type.")
    num_slots, device_type = machines.pop()
    return Hosts(origin=origin, names=list(hosts), slots=num_slots, device=device_type)


def read(path: str) -> Hosts:
    return parse(read_text(Path(path)), path)


def with_hostfile(draft: Draft) -> Draft:
    """Fill in the `cluster` keys that a draft leaves out from its `cluster.hostfile`.

    If none is left out, the file is not read here, since only a launch needs it.
    """
    cluster = draft.values.get("cluster")
    if not isinstance(cluster, dict):
        return draft
    path = cluster.get("hostfile")
    if not isinstance(path, str) or not path:
        return draft
    stated = {key: value for key, value in cluster.items() if value is not None}
    is_complete = stated.keys() >= {"launcher", "nodes", "devices_per_node"}
    if stated.get("launcher", "ssh") == "ssh" and not is_complete:
        hosts = read(str(Path(path).expanduser()))
        cluster.update(hosts.settings() | stated)
    return draft
