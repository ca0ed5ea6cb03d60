"""Sets a quota on real Kafka, for which neither aiokafka nor librdkafka has a call."""

import socket
import struct
from contextlib import contextmanager

_ALTER_CLIENT_QUOTAS = 49


@contextmanager
def quota(brokers, group, bytes_per_second, kind="producer_byte_rate"):
    """Limits the workers of one app. Each broker applies it a moment later."""
    _alter(brokers, group, kind, bytes_per_second, remove=False)
    try:
        yield
    finally:
        _alter(brokers, group, kind, 0, remove=True)


def _text(value):
    return struct.pack(">h", len(value)) + value.encode()


def _alter(brokers, group, kind, value, *, remove):
    one = struct.pack(">i", 1)
    entity = one + _text("client-id") + _text(f"asyncstreams-{group}")
    change = one + _text(kind) + struct.pack(">d?", value, remove)
    request = struct.pack(">hhih", _ALTER_CLIENT_QUOTAS, 0, 1, -1) + one + entity + change + b"\0"
    host, port = brokers.split(",")[0].rsplit(":", 1)
    with socket.create_connection((host, int(port)), timeout=30) as connection, connection.makefile("rb") as answer:
        connection.sendall(struct.pack(">i", len(request)) + request)
        (code,) = struct.unpack(">16xh", answer.read(18))
    if code:
        raise RuntimeError(f"Kafka refused the quota with error code {code}")
