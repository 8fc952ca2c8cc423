"""Addresses and ports."""

import ipaddress
import socket

from afmesh.runtime.errors import StartupError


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
            held.listen(2048)
    except (OSError, OverflowError) as error:
        raise StartupError(f"cannot listen on {join_address(host, port)} for {purpose}: {error}") from None
    return held
