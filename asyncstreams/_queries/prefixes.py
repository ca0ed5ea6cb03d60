"""`prefix=` of a scan."""

from typing import Any, TypeAlias

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs.annotations import take_apart

KeyPrefix: TypeAlias = str | bytes | tuple[Any, ...] | None


class Prefix:
    """Plain text and bytes are stored as they are, so a prefix of those is a range. Other keys are read and tested."""

    def __init__(self, prefix: object, key_type: Any, name: str) -> None:
        if not isinstance(prefix, str | bytes | tuple | None):
            raise UsageError(f"prefix= takes a str, bytes or a tuple, not {type(prefix).__name__}.")
        parts = take_apart(key_type)
        self.start = b""
        self.end: bytes | None = None
        self._prefix = prefix
        self._kind = next((kind for kind in (str, bytes) if isinstance(prefix, kind)), tuple)
        self._name = name
        self._is_mixed = parts.base is Any
        if prefix is None or parts.serde is not None or parts.base not in (str, bytes):
            return
        if isinstance(prefix, tuple) or self._kind is not parts.base:
            raise self._misfit(parts.base)
        self.start = prefix.encode(errors="surrogatepass") if isinstance(prefix, str) else prefix
        if stem := self.start.rstrip(b"\xff"):
            self.end = stem[:-1] + bytes([stem[-1] + 1])
        self._prefix = None

    def admits(self, key: Any) -> bool:
        """For a key from `start` up to `end`."""
        if self._prefix is None:
            return True
        if self._is_mixed and isinstance(key, list):  # JSON has no tuples.
            key = tuple(key)
        if isinstance(key, self._kind):
            return key[: len(self._prefix)] == self._prefix
        if self._is_mixed or key is None:
            return False
        raise self._misfit(type(key))

    def _misfit(self, key_class: type) -> UsageError:
        return UsageError(
            f"prefix= is of type {self._kind.__name__}, but the keys of {self._name} are of type {key_class.__name__}. "
            "A prefix has the type of the keys, which must be str, bytes or a tuple."
        )
