"""A file or a pipe as numbered lines of UTF-8, whatever its encoding and line ends."""

import codecs
import io
import json
from collections.abc import Iterator
from typing import TypeAlias

from asyncstreams._api.errors import AsyncStreamsError

Line: TypeAlias = tuple[int, bytes]

LONGEST = 16 << 20
_CHUNK = 64 << 10
_BLANK = " \t\f\x1a\ufeff"  # Files that were joined have a BOM in the middle, and DOS tools end one with Ctrl-Z.
_PACKED = {b"\x1f\x8b": "gzip", b"PK\x03\x04": "zip", b"\x28\xb5\x2f\xfd": "zstd", b"PAR1": "Parquet"}


class BadLine(AsyncStreamsError):
    def __init__(self, file: str, number: int, problem: str) -> None:
        super().__init__(f"{file}, line {number}: {problem}")


def read_lines(stream: io.FileIO, name: str) -> Iterator[list[Line]]:
    """Yields the lines that are not blank, a chunk at a time and as soon as they have arrived. Blocks."""
    data = _opening(stream, name)
    encoding = json.detect_encoding(data[:4] if len(data) >= 4 else data[:2])
    # Bad bytes are kept, so that the line that holds them is the one that fails.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
    number, rest = 1, ""
    while True:
        try:
            texts = decoder.decode(data, final=not data).split("\n")
        except UnicodeError:
            raise BadLine(name, number, f"It starts as {encoding.upper()}, but is cut off or damaged here.") from None
        texts[0] = rest + texts[0]
        if len(texts[0]) > LONGEST:
            raise BadLine(name, number, f"It is over {LONGEST >> 20} MiB long. The format is one JSON value a line.")
        rest = texts.pop() if data else ""
        stripped = enumerate((text.strip(_BLANK) for text in texts), number)
        if lines := [(at, text.encode(errors=errors)) for at, text in stripped if text]:
            yield lines
        if not data:
            return
        number, data = number + len(texts), stream.read(max(_CHUNK, len(rest)))


def _opening(stream: io.FileIO, name: str) -> bytes:
    """Enough bytes to tell the encoding by. A pipe may deliver them one by one."""
    data = b""
    while len(data) < 4 and not (data.endswith(b"\n") and len(data) > 1 and b"\0" not in data):
        if not (more := stream.read(_CHUNK)):
            break
        data += more
    for magic, kind in _PACKED.items():
        if data.startswith(magic):
            raise AsyncStreamsError(f"{name} is a {kind} file, not JSON Lines. Unpack it into a pipe, with --input -")
    return data
