"""A value as plain data that leaves nothing out, for the bytes that only the app itself reads.

What a sink writes is meant for others: a model's fields go under their serialization aliases, secrets are masked, and
a deque is just a list. Here each field has the name that its model reads, so the first release reads it too.
"""

from collections import deque
from typing import Any

import msgspec

from asyncstreams._codecs.contents import everything_in, is_model, is_secret
from asyncstreams._codecs.json import to_plain


def in_full(value: Any) -> Any:
    """msgspec's hook for the classes that it does not know."""
    if isinstance(value, deque) and value.maxlen is not None:
        return {"maxlen": value.maxlen, "items": list(value)}
    return _for_pydantic(value)


def _for_pydantic(value: Any) -> Any:
    """The same, for data that pydantic will read. It takes a deque only as a list."""
    if is_model(type(value)):
        return plain_for_pydantic(_model_in_full(value))
    if type(value).__module__.startswith(("pydantic", "ipaddress", "pathlib")) or is_secret(value):
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(value.get_secret_value() if is_secret(value) else value)
    return to_plain(value)


def plain_in_full(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=in_full)


def plain_for_pydantic(value: Any) -> Any:
    return msgspec.to_builtins(value, enc_hook=_for_pydantic)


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
