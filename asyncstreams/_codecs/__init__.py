"""From a type annotation to the pair of functions that turn its values into bytes and back.

Codecs are synchronous, because an await for each record would cost more than the decoding does. The rare codec that
needs I/O raises `Pending`, and is called again once the I/O is done.

`choice` picks a type's codec, and `exact` guards it wherever the app reads back what it wrote. `keys` makes equal keys
one key, and `copies` keeps apart the values that are never encoded on their way from one step to the next.
"""

from asyncstreams._codecs.annotations import admits_none, is_protobuf, is_pydantic, take_apart, type_name
from asyncstreams._codecs.choice import by_own_type, codec_for
from asyncstreams._codecs.codec import Codec, Decode, Encode, Pending, when_ready
from asyncstreams._codecs.copies import detached
from asyncstreams._codecs.exact import StateCodec, exact_codec, state_codec
from asyncstreams._codecs.json import check_type, from_plain, json_pair, pydantic_adapter, to_plain

__all__ = [
    "Codec",
    "Decode",
    "Encode",
    "Pending",
    "StateCodec",
    "admits_none",
    "by_own_type",
    "check_type",
    "codec_for",
    "detached",
    "exact_codec",
    "from_plain",
    "is_protobuf",
    "is_pydantic",
    "json_pair",
    "pydantic_adapter",
    "state_codec",
    "take_apart",
    "to_plain",
    "type_name",
    "when_ready",
]
