"""From a field of a JSON line to the bytes that a producer would have sent as the key."""

import re
from contextlib import suppress

import msgspec

from asyncstreams._codecs import Pending, codec_for, take_apart
from asyncstreams._config.settings import nearest

_fields_of = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_text_of = msgspec.json.Decoder(str).decode
_WHOLE = re.compile(rb"(-?\d+)\.0+")  # Spreadsheets and pandas write the id 12 as 12.0, and it must still join.


class NotJson(ValueError):
    pass


def pick(line: bytes, path: str) -> bytes:
    """The JSON text of a field. Dots lead into nested objects, unless a field has that very name."""
    try:
        fields = _fields_of(line)
    except msgspec.ValidationError:
        _require_json(line)
        hint = " The format is one JSON value a line, not an array of them." if line.startswith(b"[") else ""
        raise ValueError(f"--key needs an object with the field {path!r}.{hint}") from None
    except (ValueError, RecursionError) as error:
        raise NotJson(error) from None
    if path in fields:
        return bytes(fields[path])
    outer, _, inner = path.partition(".")
    if inner and outer in fields:
        return pick(bytes(fields[outer]), inner)
    listed = ", ".join(repr(name[:40]) for name in list(fields)[:10]) or "none"
    hint = nearest(repr(path), map(repr, fields)) or f" Its fields are {listed}."
    raise ValueError(f"It has no field {path!r} for --key.{hint}")


def _require_json(line: bytes) -> None:
    try:
        msgspec.json.decode(line)
    except (ValueError, RecursionError) as error:
        raise NotJson(error) from None


class KeyWriter:
    def __init__(self, annotation: object, topic: str) -> None:
        self._is_bytes = (base := take_apart(annotation).base) is bytes
        self._is_text = self._is_bytes or base is str
        self._decode = codec_for(annotation, topic, is_key=True, as_json=True).decode
        self._codec = codec_for(annotation, topic, is_key=True)

    async def write(self, json: bytes) -> bytes | None:
        if json == b"null":
            return None
        while True:
            try:
                return self._codec.encode(self._read(json))
            except Pending as pending:
                await pending.wait()
            except Exception as error:
                shown = json[:60].decode(errors="replace")
                raise ValueError(f"The key {shown!a} does not fit the key type, {self._codec.name}: {error}") from None

    async def write_typed(self, text: str) -> bytes:
        """Takes a key from the command line, where a string has no quotes."""
        if not self._is_text:
            with suppress(ValueError):
                if key := await self.write(text.encode()):
                    return key
        return await self.write(msgspec.json.encode(text)) or b""

    def _read(self, json: bytes) -> object:
        if json.endswith(b"0") and (whole := _WHOLE.fullmatch(json)):
            json = whole[1]
        if not self._is_text:
            return self._decode(json)
        text = _text_of(json) if json[0] in b'"[{' else json.decode()
        return text.encode() if self._is_bytes else text
