"""The records that wait to be sent to one partition.

Thousands wait at a time. As tuples they would be scattered over megabytes, and each would miss the CPU's cache when
it is sent and again when it is freed. So they are encoded in short runs while they are fresh, and decoded as they
are read, which takes a fraction of that time and memory.
"""

from collections.abc import Sequence
from typing import Any, Final

import msgspec

from asyncstreams._broker.protocol import Outgoing

_RUN: Final = 64
_WORTH_COPYING: Final = 256 * _RUN  # The most bytes of values in a run that is encoded.

_encode: Final = msgspec.msgpack.Encoder().encode
_decode: Final = msgspec.msgpack.Decoder(list[Outgoing]).decode


class Spool(Sequence[Outgoing]):
    def __init__(self) -> None:
        self._runs: list[bytes | list[Any]] = []
        self._open: list[Any] = []  # The records after the last whole run.
        self._open_bytes = 0
        self._read: list[Any] = []  # The run that was read last.
        self._read_at = -1

    def append(self, key: bytes | None, value: bytes | None, timestamp: int, headers: object) -> None:
        self._open.append((key, value, timestamp, headers))
        if value is not None:
            self._open_bytes += len(value)
        if len(self._open) == _RUN:
            self._runs.append(_encoded(self._open) if self._open_bytes <= _WORTH_COPYING else self._open)
            self._open = []
            self._open_bytes = 0

    def __len__(self) -> int:
        return len(self._runs) * _RUN + len(self._open)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        place: int = index
        if place < 0:
            return self[range(len(self))[place]]
        number = place // _RUN
        if number == len(self._runs):
            return self._open[place % _RUN]
        if number != self._read_at:
            run = self._runs[number]
            self._read = _decode(run) if isinstance(run, bytes) else run
            self._read_at = number
        return self._read[place % _RUN]


def _encoded(records: list[Any]) -> bytes | list[Any]:
    try:
        return _encode(records)
    except TypeError:  # A user's serde may return a subclass of bytes.
        return records
