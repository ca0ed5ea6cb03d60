"""Where a worker listens for queries, and what it tells its group about that."""

import errno
import ipaddress
import socket
from contextlib import suppress

from asyncstreams._api.errors import AsyncStreamsError, BrokerError
from asyncstreams._config.settings import Settings


def split(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    return host.strip("[]"), int(port)


def listen(settings: Settings) -> tuple[socket.socket, str]:
    """Gives the socket, and the address for other workers. It may wait for a name server."""
    host, port = split(settings.query_address or ":0")
    host = host or _host_towards(settings.brokers)
    try:
        listener = _bind(host, port)
    except (OSError, UnicodeError) as error:
        why = (getattr(error, "strerror", None) or str(error)).partition(" (while")[0]
        raise AsyncStreamsError(
            f"Cannot answer queries at {_join(host, port)}: {why}. "
            "Give each worker a query_address of its own, or port 0 for any free one."
        ) from None
    return listener, _join(host, listener.getsockname()[1])


def is_loopback(address: str) -> bool:
    host, _ = split(address)
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def _join(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _bind(host: str, port: int) -> socket.socket:
    family, place = _resolve(host, port)
    try:
        return socket.create_server((place, port), family=family)
    except OSError as error:
        if error.errno != errno.EADDRNOTAVAIL or not port:
            raise
    # The host is not this machine's, so it forwards the port, as the host of a container does.
    return socket.create_server(("", port), family=family)


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, str]:
    """Prefers IPv4."""
    family, _, _, _, place = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
    return family, str(place[0])


def _host_towards(brokers: str) -> str:
    """This machine's address on its route to Kafka. Connecting a UDP socket picks that, and sends nothing."""
    for broker in brokers.split(","):
        host, port = split(broker if broker.rpartition(":")[2].isdecimal() else f"{broker}:9092")
        with suppress(OSError, UnicodeError):
            family, place = _resolve(host, port)
            with socket.socket(family, socket.SOCK_DGRAM) as probe:
                probe.connect((place, port))
                return str(probe.getsockname()[0])
    raise BrokerError(f"Cannot reach Kafka at {brokers}: no name resolves, or there is no route. Check brokers.")
