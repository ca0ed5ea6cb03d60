"""What a serde is."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from typing_extensions import TypeVar

T = TypeVar("T", default=Any)


class Serde(Protocol[T]):
    """Turns values into bytes and back. Neither method ever sees a null.

    A serde may also have `bind(type, topic, is_key, /)`. That is called once for each place where the serde is used,
    with the annotated type less `| None`, and returns the serde to use there.
    """

    def encode(self, value: T, /) -> bytes: ...

    def decode(self, data: bytes, /) -> T: ...


@dataclass(frozen=True, slots=True)
class Bound:
    """A serde made of two functions, which the runtime then calls with nothing in between."""

    decode: Callable[[bytes], Any]
    encode: Callable[[Any], bytes]
