"""Dead letters: the original key, value and headers, followed by text headers that say what happened."""

from asyncstreams._api.record import DeadLetter, Record
from asyncstreams._broker.protocol import Headers, Incoming
from asyncstreams._formats import Unreadable, check_version
from asyncstreams._formats.stamps import RESERVED

VERSION = 1
_FIRST = RESERVED + "letter"
_FIELDS = ("group", "step", "error", "attempts", "id", "topic", "partition", "offset", "timestamp")


def encode_headers(group: str, letter: DeadLetter) -> Headers:
    record = letter.record
    facts = (group, letter.step, letter.error, letter.attempts, letter.id)
    position = (record.topic, record.partition, record.offset, record.timestamp_ms)
    added = zip(_FIELDS, (*facts, *position), strict=True)
    return [
        *record.headers,
        (_FIRST, b"%d" % VERSION),
        *((RESERVED + name, str(value).encode(errors="backslashreplace")) for name, value in added),
    ]


def decode(incoming: Incoming) -> tuple[str, DeadLetter] | None:
    """The group that wrote the letter, and the letter. None for a record that is no letter."""
    headers = list(incoming.headers)
    start = max((at for at, (name, _) in enumerate(headers) if name == _FIRST), default=None)
    if start is None:
        return None
    try:
        text = {name.removeprefix(RESERVED): (value or b"").decode() for name, value in headers[start:]}
        check_version(int(text["letter"]), VERSION, "A dead letter")
        origin = (int(text["timestamp"]), text["topic"], int(text["partition"]), int(text["offset"]))
        record = Record(incoming.key, incoming.value, headers[:start], *origin, text["id"])
        if len(bytes.fromhex(text["id"])) != 16:
            raise ValueError("its id is not 32 hex digits")
        return text["group"], DeadLetter(record, text["step"], text["error"], int(text["attempts"]), text["id"])
    except (KeyError, ValueError) as error:
        raise Unreadable(f"The dead letter at offset {incoming.offset} is damaged: {error!r}") from None


def replayed_key(topic: str, partition: int, incoming: Incoming) -> bytes:
    """The key of the mark that says a letter was replayed. The timestamp outlasts a topic that is made again."""
    return f"{VERSION} {topic} {partition} {incoming.offset} {incoming.timestamp}".encode()
