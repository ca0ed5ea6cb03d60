"""What a codec is."""

from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

Decode = Callable[[bytes], Any]
Encode = Callable[[Any], bytes]
T = TypeVar("T")


class Pending(BaseException):
    """The codec needs I/O first: await `wait()`, then call it again.

    It is no `Exception`, so that no error policy can take it for a bad record. `wait` may be awaited by many records
    at once and may be cancelled. It outlasts outages, and raises `AsyncStreamsError` only for what must stop the app.
    """

    def __init__(self, wait: Callable[[], Awaitable[None]]) -> None:
        super().__init__()
        self.wait = wait


async def when_ready(call: Callable[..., T], *arguments: Any) -> T:
    """Calls something that uses a codec, and does whatever I/O that needs first."""
    while True:
        try:
            return call(*arguments)
        except Pending as pending:
            await pending.wait()


class Codec:
    """`decode` and `encode` are the hot path and never see null. `load` and `dump` handle it.

    `quick_decode` saves a call, but may fail on rare data that `decode` reads. Whoever uses it falls back on `decode`.
    """

    __slots__ = ("decode", "encode", "name", "nullable", "quick_decode")

    def __init__(self, name: str, decode: Decode, encode: Encode, *, nullable: bool = False) -> None:
        self.name = name
        self.decode = decode
        self.quick_decode: Decode = getattr(decode, "quick", decode)
        self.encode = encode
        self.nullable = nullable

    def load(self, data: bytes | None) -> Any:
        if data is not None:
            return self.decode(data)
        if self.nullable:
            return None
        raise ValueError(f"Got null, but the type is {self.name}. Declare it as `{self.name} | None` to accept nulls.")

    def dump(self, value: Any) -> bytes | None:
        if value is not None:
            return self.encode(value)
        if self.nullable:
            return None
        raise ValueError(
            f"Got None, but the type is {self.name}. Is a `return` missing? "
            f"To write nulls, which delete keys, declare it as `{self.name} | None`."
        )

    def without_bom(self, data: bytes) -> bytes:
        """Drops a byte order mark that is no part of the value. The first release cannot read one in stored JSON."""
        if data.startswith(BOM_UTF8):
            bare = data.removeprefix(BOM_UTF8)
            with suppress(Exception):
                if self.decode(bare) == self.decode(data):
                    return bare
        return data
