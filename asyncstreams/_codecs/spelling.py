"""A value as plain data that leaves nothing out, for the bytes that only the app itself reads.

What a sink writes is meant for others: a model's fields go under their serialization aliases, secrets are masked, and
a deque is just a list. Here each field has the name that its model reads, so the first release reads it too.
"""

from collections import deque
from typing import Any

import msgspec

from asyncstreams._codecs.annotations import is_protobuf
from asyncstreams._codecs.contents import everything_in, is_model, is_secret
from asyncstreams._codecs.json import to_plain


def in_full(value: Any) -> Any:
    """msgspec's hook for the classes that it does not know."""
    if isinstance(value, deque):
        return list(value) if value.maxlen is None else {"maxlen": value.maxlen, "items": list(value)}
    if is_model(type(value)):
        return _model_in_full(value)
    if is_protobuf(type(value)) or not type(value).__module__.startswith(("pydantic", "ipaddress", "pathlib")):
        return value.get_secret_value() if is_secret(value) else to_plain(value)
    from pydantic_core import to_jsonable_python

    if is_secret(value):
        value = value.get_secret_value()
    return to_jsonable_python(value)


def plain_in_full(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=in_full)


def _model_in_full(model: Any) -> Any:
    dumped = model.model_dump(mode="json", by_alias=False, round_trip=True, warnings=False)
    if model.__pydantic_root_model__:
        return model.root if _needs_care(model.root) else dumped
    plain = {name: dumped[name] for name in model.__pydantic_extra__ or () if name in dumped}
    by_alias = model.model_config.get("validate_by_alias", True)
    for name, field in type(model).model_fields.items():
        held = getattr(model, name)
        path = _path_of(field.validation_alias or name) if by_alias else [name]
        _put(plain, path, dumped[name] if name in dumped and not _needs_care(held) else held)
    return plain


def _needs_care(value: Any) -> bool:
    return any(is_model(type(each)) or is_secret(each) for each in everything_in(value))


def _path_of(alias: Any) -> list[Any]:
    """Where a model looks first for a field: the alias is a name, an `AliasPath` or `AliasChoices`."""
    first = getattr(alias, "choices", [alias])[0]
    return list(getattr(first, "path", [first]))


def _put(plain: dict[Any, Any], path: list[Any], value: Any) -> None:
    for step in path[:-1]:
        plain = plain.setdefault(step, {})
    plain[path[-1]] = value


encode_in_full = msgspec.json.Encoder(enc_hook=in_full).encode
