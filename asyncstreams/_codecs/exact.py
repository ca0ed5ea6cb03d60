"""Codecs for the bytes that the app reads back itself: a value comes back as it went in, or its record fails.

Encoders do not check a value against its type, and JSON holds less than Python does. So each write is decoded again
and compared, unless its type is one that cannot change. That finds every such fault while the record that caused it
can still be blamed. A value that only changes shape, as a tuple in a bare `list` does, is let through with one
warning, because programs rely on that.
"""

import logging
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from asyncstreams._codecs.annotations import Parts, is_pydantic, mentioned, take_apart
from asyncstreams._codecs.changes import Change, Harm, equal, reason, unreadable, worst_change
from asyncstreams._codecs.choice import codec_for
from asyncstreams._codecs.codec import Codec, Decode
from asyncstreams._codecs.json import encode_json, pydantic_adapter
from asyncstreams._codecs.spelling import encode_in_full, plain_for_pydantic, plain_in_full
from asyncstreams._formats import Unreadable

log = logging.getLogger("asyncstreams")


def exact_codec(annotation: Any, topic: str, what: str, *, is_key: bool = False) -> Codec:
    """`what` starts the sentence of a refusal, as in "The value at by-shop"."""
    codec, parts = codec_for(annotation, topic, is_key=is_key), take_apart(annotation)
    bare = parts.constrained if parts.serde is None else None
    if bare is str or bare is bytes:
        return codec
    checked = _RoundTrip(codec, parts, what, is_key).encode
    return Codec(codec.name, codec.decode, checked, nullable=codec.nullable)


def state_codec(annotation: Any, topic: str, store: str, upgrade: Callable[[bytes], Any] | None = None) -> "StateCodec":
    """The codec of what a store, total, window or join keeps."""
    codec = StateCodec(exact_codec(annotation, topic, f"The value for {store}"), store, upgrade)
    parts = take_apart(annotation)
    codec.holds_ints = parts.serde is None and parts.constrained is int
    return codec


class StateCodec(Codec):
    """Stored bytes that do not decode are no fault of the record that needs them, so they stop the app."""

    __slots__ = ("_store", "_upgrade", "holds_ints")

    def __init__(self, codec: Codec, store: str, upgrade: Callable[[bytes], Any] | None = None) -> None:
        self._store = store
        self._upgrade = upgrade
        super().__init__(codec.name, self._blaming_store(codec), codec.encode, nullable=codec.nullable)
        self.quick_decode = codec.quick_decode
        self.holds_ints = False  # Whether an `int` is written as JSON, and needs no check.

    def load(self, data: bytes | None) -> Any:
        if data is None and not self.nullable:
            raise self._unreadable("it is None")
        return super().load(data)

    def _blaming_store(self, codec: Codec) -> Decode:
        def decode(data: bytes) -> Any:
            try:
                return codec.decode(data)
            except Exception as error:
                if self._upgrade is None:
                    raise self._unreadable(reason(error)) from None
            return self._upgraded(codec, self._upgrade, data)

        return decode

    def _upgraded(self, codec: Codec, upgrade: Callable[[bytes], Any], data: bytes) -> Any:
        """The value as it would come back if it were stored, so that one of another type never reaches a handler."""
        try:
            if (value := upgrade(data)) is None:
                raise ValueError("it returned None. Is a `return` missing?")
            return codec.decode(codec.encode(value))
        except Exception as error:
            raise Unreadable(
                f"The state in {self._store} is no {self.name}, and its upgrade= failed. Nothing is lost: fix that "
                f"function, and start the app again. {type(error).__name__}: {reason(error)}"
            ) from error

    def _unreadable(self, why: str) -> Unreadable:
        return Unreadable(
            f"The state in {self._store} cannot be read as {self.name}: {why}. If its type has changed, give it one "
            "that also reads the old values, or a new name to start empty."
        )


def is_own_serde(serde: Any) -> bool:
    """Whether the user wrote it."""
    return serde is not None and not getattr(serde, "__module__", "").startswith("asyncstreams.")


class _RoundTrip:
    def __init__(self, codec: Codec, parts: Parts, what: str, is_key: bool) -> None:
        kinds = list(mentioned(parts.base))
        has_deque, has_model = any(kind is deque for kind in kinds), any(map(is_pydantic, kinds))
        by_pydantic = pydantic_adapter(parts.base) is not None
        keeps_maxlen = has_deque and not has_model and parts.serde is None
        self._encode = encode_in_full if keeps_maxlen else codec.encode
        self._decode = codec.quick_decode
        self._trusts_equality = keeps_maxlen or not has_deque  # Deques are equal whatever their maxlen.
        self._spell = plain_for_pydantic if by_pydantic else plain_in_full
        self._encode_plain = encode_json if parts.serde is None else parts.serde.encode
        self._subject = f"{what} does not fit its type, {codec.name}"
        self._warned = False
        # What a user's serde keeps is for it to say. A key is told from others by its bytes, read back or not.
        self._is_key, own_serde = is_key, is_own_serde(parts.serde)
        self._allowed = Harm.ERASED if own_serde else Harm.ALTERED if is_key else Harm.CONVERTED
        self._may_respell = not (is_key or own_serde)  # Other bytes would move a key.
        self._respell_from = Harm.CONVERTED if has_model or has_deque else Harm.ALTERED

    def encode(self, value: Any) -> bytes:
        data = self._encode(value)
        try:
            back = self._decode(data)
            if type(back) is type(value) and back == value and self._trusts_equality:
                return data
        except Exception:
            pass
        return self._look_closer(value, data)

    def _look_closer(self, value: Any, data: bytes) -> bytes:
        change, readable = self._change(value, data)
        if change and self._may_respell and change.harm >= self._respell_from:
            with suppress(Exception):
                fuller = self._encode_plain(self._spell(value))
                if fuller != data:
                    remaining, fuller_readable = self._change(value, fuller)
                    if remaining is None or remaining.harm < change.harm:
                        data, change, readable = fuller, remaining, fuller_readable
        if change is None:
            return data
        if change.harm > self._allowed or not (readable or self._is_key):
            raise ValueError(f"{self._subject}: {change}")
        if not self._warned:
            self._warned = True
            log.warning("%s: %s", self._subject, change)
        return data

    def _change(self, value: Any, data: bytes) -> tuple[Change | None, bool]:
        """How `data` differs from the value, and whether it decodes at all."""
        try:
            back = self._decode(data)
        except Exception as error:
            return unreadable(value, data, error), False
        if self._trusts_equality and type(back) is type(value) and equal(back, value):
            return None, True
        return worst_change(value, back), True
