"""What workers say to each other about state. Releases meet here during a rolling deploy.

Rows travel as they are stored, and whoever asked decodes them.
"""

import hashlib
import hmac
import struct
from typing import Final, TypeAlias

import msgspec

from asyncstreams._formats import Unreadable
from asyncstreams._formats.rows import Row

VERSION = 1

MAGIC: Final = b"asyq"
PREAMBLE: Final = struct.Struct(">4sB")  # `MAGIC` and the version. Every version starts so.
GREETING: Final = struct.Struct(">16s16s")  # The `identity` of the worker that answers, and a random number.
LENGTH: Final = struct.Struct(">I")
SIGNATURE_BYTES: Final = 32
LONGEST_REQUEST: Final = 1 << 20
LONGEST_REPLY: Final = 32 << 20


class Get(msgspec.Struct, tag="get"):
    """Asks for a key's rows, from the first of these partitions that has any."""

    store: str
    partitions: list[int]
    key: bytes


class Scan(msgspec.Struct, tag="scan"):
    """Asks for a page of a partition's rows. It names no worker, so a scan goes on wherever the partition is."""

    store: str
    partition: int
    start: tuple[bytes, bytes]  # The first key and slot.
    end: bytes | None  # The keys are below this.
    whole_keys: bool  # Whether a key's rows must all be in one page.


class Rows(msgspec.Struct, tag="rows"):
    rows: list[tuple[bytes, bytes, Row]]  # Key, slot and row, in order.
    time: int  # The task's event time.
    resume: tuple[bytes, bytes] | None = None  # The `start` of the next page, if there is one.


class Declined(msgspec.Struct, tag="declined"):
    reason: str
    final: bool  # Whether asking again would be of no use.


Request: TypeAlias = Get | Scan
Reply: TypeAlias = Rows | Declined

encode = msgspec.msgpack.Encoder().encode
_requests = msgspec.msgpack.Decoder[Request](Request)
_replies = msgspec.msgpack.Decoder[Reply](Reply)


def decode_request(data: bytes) -> Request:
    try:
        return _requests.decode(data)
    except (ValueError, msgspec.DecodeError):
        raise Unreadable("This release does not know this kind of query. Finish the deploy.") from None


def decode_reply(data: bytes) -> Reply:
    try:
        return _replies.decode(data)
    except (ValueError, msgspec.DecodeError):
        raise Unreadable("This release cannot read another worker's reply. Finish the deploy.") from None


def identity(group: str, address: str) -> bytes:
    return hashlib.sha256(f"{group} {address}".encode()).digest()[:16]


def connection_key(token: str, asker_greeting: bytes, answerer_greeting: bytes) -> bytes:
    return hmac.digest(token.encode(errors="surrogatepass"), asker_greeting + answerer_greeting, "sha256")


def signature(key: bytes, number: int, message: bytes) -> bytes:
    """`number` counts the messages of a connection, in both directions."""
    signer = hmac.new(key, number.to_bytes(8), "sha256")
    signer.update(message)
    return signer.digest()
