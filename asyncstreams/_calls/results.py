"""How a checkpoint's result becomes bytes, and comes back."""

import re
from collections.abc import Callable
from typing import Any

import msgspec

from asyncstreams._api.errors import Reject
from asyncstreams._codecs import exact_codec, take_apart, type_name
from asyncstreams._codecs.changes import reason
from asyncstreams._formats import Unreadable, checkpoints

_unpack_list = msgspec.msgpack.Decoder(list[bytes | None]).decode


class ResultCodec:
    """Either direction may raise `Pending`. `label` names the checkpoint in an error."""

    def __init__(self, name: str, dump: Callable[[Any], bytes | None], load: Callable[[bytes | None], Any]) -> None:
        self.name = name
        self._dump = dump
        self._load = load

    def encode(self, result: Any, label: object) -> bytes:
        """Another attempt would pay for the call again and fail the same way, so a misfit is a `Reject`."""
        try:
            return checkpoints.encode_result(self._dump(result))
        except Exception as error:
            raise Reject(f"{label} cannot be stored. {error}") from error

    def decode(self, value: bytes, label: object) -> Any:
        data = checkpoints.decode_result(value)
        try:
            return self._load(data)
        except Exception as error:
            raise Unreadable(
                f"{label} cannot be read as {self.name}: {reason(error)}. If its type has changed, give it one that "
                "also reads the old results, or a new name to make the call again."
            ) from None


NOTHING = ResultCodec("None", lambda _: None, lambda _: None)
TRUTH = ResultCodec("bool", lambda result: b"" if result else None, lambda data: data is not None)


def result_codec(annotation: Any, group: str, step: str) -> ResultCodec:
    """A serde sees a topic for each type, since a registry would hold two types of one subject against each other."""
    kind = re.sub(r"[^\w.]+", "-", type_name(take_apart(annotation).base), flags=re.ASCII)
    codec = exact_codec(annotation, f"{group}.{step}.{kind}.checkpoints", f"A checkpoint's result in step {step}")

    def dump(result: Any) -> bytes | None:
        if result is None and not codec.nullable:
            raise ValueError(f"Its result is None, but its type is {codec.name}. Is a `return` missing?")
        return codec.dump(result)

    return ResultCodec(codec.name, dump, codec.load)


def list_of(element: ResultCodec) -> ResultCodec:
    """Each element is encoded by itself, so that it keeps its serde."""
    return ResultCodec(
        f"list[{element.name}]",
        lambda results: msgspec.msgpack.encode([element._dump(each) for each in results]),
        lambda data: [element._load(each) for each in _unpack_list(data or b"")],
    )
