"""What aiokafka's compiled reader of record batches cannot do: inflate within a limit, and take any header name."""

import mmap
from collections.abc import Callable, Iterator
from struct import Struct
from typing import Any

import cramjam
from aiokafka import errors
from aiokafka.record.default_records import DefaultRecord, DefaultRecordBatch
from aiokafka.record.util import decode_varint

MIN_INFLATE_LIMIT = 64 << 20

_INT = Struct(">i")
# Where things are in a batch. The length and the magic byte are in the same places in every format.
_LENGTH, _AFTER_LENGTH, _MAGIC = 8, 12, 16
_CODEC, _COUNT, _RECORDS = 22, 57, 61
_OLD_CODEC, _OLD_KEY = 17, (18, 26)
_CODEC_MASK = 0x07
_LOG_APPEND_TIME = 1
_BYTES = [bytes([number]) for number in range(256)]

_XERIAL = b"\x82SNAPPY\x00"  # Begins the framing that Java's clients put around blocks of snappy.
_XERIAL_HEADER = 16
_FULL = "failed to write whole buffer"  # How cramjam says that the output does not fit.
_SCRATCH_KEPT = 4 << 20


class TooLarge(Exception):
    """A batch inflates past the limit."""


class Inflater:
    """Inflates into address space that is reserved once, so only the pages that a batch fills cost memory."""

    def __init__(self, buffer_bytes: int) -> None:
        self.limit = min(max(buffer_bytes, MIN_INFLATE_LIMIT), 2**31 - 1)
        self._scratch: memoryview | None = None

    def inflate(self, batch: bytes) -> bytes:
        """The same batch without compression. Its length and checksum are stale, and no reader looks at them."""
        codec = batch[_CODEC] & _CODEC_MASK
        if not codec:
            return batch
        attributes = _BYTES[batch[_CODEC] - codec]
        records = self._inflate(codec, batch[_RECORDS:])
        return b"".join((batch[:_CODEC], attributes, batch[_CODEC + 1 : _RECORDS], records))

    def measure_old(self, message: bytes) -> int:
        """The inflated size of a message in a format from before Kafka 0.11."""
        codec = message[_OLD_CODEC] & _CODEC_MASK
        key = _OLD_KEY[message[_MAGIC]]
        value = key + _INT.size + max(0, *_INT.unpack_from(message, key))
        return len(self._inflate(codec, message[value + _INT.size :]) if codec else message)

    def _inflate(self, codec: int, data: bytes) -> memoryview:
        if codec not in _CODECS:
            raise errors.UnsupportedCodecError(f"compression type {codec} is unknown")
        scratch = self._scratch or memoryview(mmap.mmap(-1, self.limit))
        self._scratch = None
        try:
            size = _CODECS[codec](data, scratch)
        except cramjam.DecompressionError as error:
            if _FULL in str(error):
                raise TooLarge from None
            raise
        if size <= _SCRATCH_KEPT:
            self._scratch = scratch
        return scratch[:size]


def _inflate_snappy(data: bytes, output: memoryview) -> int:
    size = 0
    for block in _snappy_blocks(data):
        if size + cramjam.snappy.decompress_raw_len(block) > len(output):
            raise TooLarge
        size += cramjam.snappy.decompress_raw_into(block, output[size:])
    return size


def _snappy_blocks(data: bytes) -> Iterator[bytes]:
    if not data.startswith(_XERIAL):
        yield data
        return
    end = _XERIAL_HEADER
    while end < len(data):
        start = end + _INT.size
        end = start + max(0, *_INT.unpack_from(data, end))
        yield data[start:end]


_CODECS: dict[int, Callable[[Any, Any], int]] = {
    1: cramjam.gzip.decompress_into,
    2: _inflate_snappy,
    3: cramjam.lz4.decompress_into,
    4: cramjam.zstd.decompress_into,
}


def slices(data: bytes) -> Iterator[bytes]:
    """Each whole batch. A broker may cut the last one short."""
    start = 0
    while start + _AFTER_LENGTH <= len(data):
        end = start + _AFTER_LENGTH + _INT.unpack_from(data, start + _LENGTH)[0]
        if end > len(data):
            return
        yield data[start:end]
        start = end


def record_count(batch: bytes) -> int:
    count: int = _INT.unpack_from(batch, _COUNT)[0]
    return count


def read_leniently(batch: bytes) -> Iterator[Any]:
    """The records of an uncompressed batch. As in Java, what is not UTF-8 in a header's name becomes U+FFFD."""
    header = DefaultRecordBatch(batch)
    fields = _Fields(bytearray(batch), _RECORDS)
    for _ in range(record_count(batch)):
        fields.number()  # The record's length.
        fields.number()  # Its attributes, which are unused.
        timestamp = header.first_timestamp + fields.number()
        if header.timestamp_type == _LOG_APPEND_TIME:
            timestamp = header.max_timestamp
        offset = header.base_offset + fields.number()
        key = fields.data()
        value = fields.data()
        headers = [((fields.data() or b"").decode(errors="replace"), fields.data()) for _ in range(fields.number())]
        yield DefaultRecord(offset, timestamp, header.timestamp_type, key, value, headers)


class _Fields:
    def __init__(self, buffer: bytearray, position: int) -> None:
        self._buffer = buffer
        self._position = position

    def number(self) -> int:
        number: int
        number, self._position = decode_varint(self._buffer, self._position)
        return number

    def data(self) -> bytes | None:
        size = self.number()
        if size < 0:
            return None
        self._position += size
        return bytes(self._buffer[self._position - size : self._position])
