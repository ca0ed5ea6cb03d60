"""Sets a quota on real Kafka, for which neither aiokafka nor librdkafka has a call."""

import struct
from contextlib import contextmanager

from tests.support.raw import ask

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
    (code,) = struct.unpack_from(">12xh", ask(brokers, _ALTER_CLIENT_QUOTAS, one + entity + change + b"\0"))
    if code:
        raise RuntimeError(f"Kafka refused the quota with error code {code}")
