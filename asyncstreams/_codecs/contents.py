"""Looks inside values, whichever library their classes come from."""

import dataclasses
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Any

import msgspec

SEQUENCES = (list, tuple, deque)
SETS = (set, frozenset)


@lru_cache(1024)
def field_names(kind: Any) -> tuple[str, ...] | None:
    """The fields of a Struct, dataclass, attrs class or pydantic model. None for any other class."""
    if issubclass(kind, msgspec.Struct):
        return tuple(kind.__struct_fields__)
    if dataclasses.is_dataclass(kind):
        return tuple(field.name for field in dataclasses.fields(kind))
    if hasattr(kind, "__attrs_attrs__"):
        return tuple(field.name for field in kind.__attrs_attrs__)
    return tuple(kind.model_fields) if is_model(kind) else None


def is_model(kind: type) -> bool:
    module = sys.modules.get("pydantic.main")
    return module is not None and issubclass(kind, module.BaseModel)


def is_secret(value: Any) -> bool:
    return hasattr(type(value), "get_secret_value")


def fields_of(value: Any) -> dict[str, Any] | None:
    """An object's fields by name, with a model's extra ones. None if its class has no fields."""
    kind: Any = type(value)
    names = field_names(kind)
    if names is None:
        return None
    fields = {name: getattr(value, name) for name in names if hasattr(value, name)}
    return fields | (getattr(value, "__pydantic_extra__", None) or {})


def everything_in(value: Any) -> Iterator[Any]:
    """The value and all that it holds, at any depth."""
    yield value
    if isinstance(value, Mapping):
        inner = [*value.keys(), *value.values()]
    elif isinstance(value, (*SEQUENCES, *SETS)):
        inner = list(value)
    else:
        inner = list((fields_of(value) or {}).values())
    for each in inner:
        yield from everything_in(each)
