"""The network interface over which gloo reaches the other ranks.

By itself gloo listens on whatever the host's name resolves to. On many clusters that is 127.0.1.1, or a network that
the other hosts are not on.
"""

import ipaddress
import os
import socket
from contextlib import suppress

import psutil
import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"
_OWN = "COACH_CHOSEN_IFNAME"
"""A process that this one starts inherits both, and must not take coach's choice for the user's."""


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Set the interface for all later groups from the route to the master, unless the user has. A collective call."""
    master = _host_of(store) if size > 1 else "127.0.0.1"
    if master is None:  # a script's ranks met in a file, which says nothing of the network
        return
    route = _route_to(master)
    on_master = route is None or route[0] == route[1] or ipaddress.ip_address(route[0]).is_loopback
    store.set(f"address/{rank}", "" if route is None or on_master else route[0])
    if os.environ.get(_VARIABLE, "") not in ("", os.environ.get(_OWN)):
        return
    if on_master:  # its route to itself says nothing, so it takes the route to another host, if there is one
        others = store.multi_get([f"address/{number}" for number in range(size)])
        route = _route_to(next(filter(None, others), b"127.0.0.1").decode())
    for name, addresses in psutil.net_if_addrs().items():
        if route and any(each.address.partition("%")[0] == route[0] for each in addresses):
            os.environ[_VARIABLE] = os.environ[_OWN] = name
            return


def free_address_toward(host: str) -> tuple[str, int]:
    """An address and a port at which `host` can reach this process."""
    address = (_route_to(host) or ("127.0.0.1",))[0]
    with socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        return address, probe.getsockname()[1]


def _host_of(store: dist.Store) -> str | None:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store.host if isinstance(store, dist.TCPStore) else None


def _route_to(host: str) -> tuple[str, str] | None:
    """The addresses from which and to which packets for `host` go. Connecting a UDP socket sends none."""
    with suppress(socket.gaierror):
        for family, kind, _, _, address in sorted(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)):  # IPv4 first
            with suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(address)
                return probe.getsockname()[0].partition("%")[0], str(address[0]).partition("%")[0]
    return None
