"""Addresses, ports, and room for connections."""

import ipaddress
import logging
import resource
import socket

from afmesh.runtime.errors import StartupError

log = logging.getLogger(__name__)

BACKLOG = 8192  # room for a burst of arrivals. The kernel cuts it to net.core.somaxconn
ARRIVAL_SECONDS = 30  # for a client to finish a handshake, or a request
IDLE_SECONDS = 120  # longer than clients keep an idle connection, so that they close it first
_MOST_FILES = 1 << 20  # some containers allow a billion, and some libraries visit each when they start a process


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536:
        raise StartupError(f"{address!r} is not an address of the form HOST:PORT")
    return host.strip("[]"), int(port)


def is_loopback(host: str) -> bool:
    try:
        return all(ipaddress.ip_address(info[4][0]).is_loopback for info in socket.getaddrinfo(host, None))
    except socket.gaierror:
        return False


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def own_host_toward(address: str) -> str:
    """This host's address on the route to `address`. No packet is sent."""
    family, _, _, _, target = socket.getaddrinfo(*split_address(address), type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(target)
        return str(probe.getsockname()[0])


def bind(host: str, port: int, purpose: str, *, listen: bool) -> socket.socket:
    """Takes a port, or fails naming it. Without `listen` it is only reserved, for a gRPC server to bind."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        held = socket.socket(family, socket.SOCK_STREAM)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(address)
        if listen:
            held.listen(BACKLOG)
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot listen on {join_address(host, port)} for {purpose}: {error}") from None
    return held


def raise_open_files(needed: int = 0, purpose: str = "") -> int:
    """Raises the soft limit on open files to the hard one, and returns it. Warns if `purpose` needs more."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(hard, _MOST_FILES))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    if limit < needed:
        log.warning(
            "the hard limit on open files is %d, and %s needs %d: raise it with `ulimit -n`, or systemd's LimitNOFILE",
            limit, purpose, needed,
        )  # fmt: skip
    return limit


def local_address(member_id: str) -> str:
    """Of the Unix socket at which a registry takes new sizes. It is abstract, so it goes with its process."""
    return f"\0afmesh-{member_id}"
