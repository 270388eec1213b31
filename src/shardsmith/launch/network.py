"""Which address and interface the ranks talk over."""

import random
import resource
import socket
import sys
from contextlib import suppress

import psutil

from shardsmith.errors import InputError

_FIXED_PORTS = range(20_000, 29_000)  # below those that kernels give to connections, and torchrun's default
_PORT_ATTEMPTS = 20
_DISCARD_PORT = 9  # any port would do for choosing a route
LOOPBACK = "127.0.0.1"
_LOOPBACK_INTERFACE = "lo" if sys.platform == "linux" else "lo0"
LOOPBACK_ENV = {"GLOO_SOCKET_IFNAME": _LOOPBACK_INTERFACE, "NCCL_SOCKET_IFNAME": _LOOPBACK_INTERFACE}


def own_address(peer: str) -> str:
    """Return the address at which `peer` would see this machine. The machine's name often stands for the loopback."""
    try:
        family, socket_type, _, _, address = socket.getaddrinfo(peer, _DISCARD_PORT, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket_type) as probe:
            probe.connect(address)  # which only chooses a route, and sends nothing
            return str(probe.getsockname()[0])
    except OSError as error:
        raise InputError(f"{socket.gethostname()} has no route to {peer}: {error.strerror}.") from None


def interface_env(peer: str) -> dict[str, str]:
    """Return the variable that makes gloo use the interface that leads to `peer`. NCCL finds the fastest itself."""
    address = own_address(peer)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return {"GLOO_SOCKET_IFNAME": name}
    return {}


def listen(address: str, port: int = 0) -> socket.socket:
    """Return a socket that listens at an IPv4 or IPv6 address. With port 0, the kernel chooses the port."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=socket.SOMAXCONN)


def allow_many_sockets() -> None:
    """Raise this process's limit on open files as far as it may.

    The launcher needs that for its pipes to every host, and rank 0 because every rank connects to its store.
    """
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard_limit != resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def free_port() -> int:
    """Return a free port for a program that will listen on it later.

    A port that the kernel chooses is the last resort, since any connection could take it in the meantime.
    """
    for port in random.SystemRandom().sample(_FIXED_PORTS, _PORT_ATTEMPTS):
        with suppress(OSError), listen(LOOPBACK, port):
            return port
    with listen(LOOPBACK) as probe:
        return int(probe.getsockname()[1])
