"""Reads type annotations.

pydantic and protobuf are looked up in `sys.modules`: if the user has not imported them, no type can be theirs.
"""

import sys
import types
import typing
from collections.abc import Iterator
from enum import Enum
from typing import Annotated, Any, NamedTuple, Union, get_args, get_origin

import typing_extensions

from asyncstreams._api.errors import UsageError

_ALIASES = (typing_extensions.TypeAliasType, getattr(typing, "TypeAliasType", typing_extensions.TypeAliasType))


class Parts(NamedTuple):
    """An annotation without its wrappers. `metadata` is what `Annotated` held besides serdes."""

    base: Any
    nullable: bool = False
    serde: Any = None
    metadata: tuple[Any, ...] = ()

    @property
    def constrained(self) -> Any:
        return Annotated[(self.base, *self.metadata)] if self.metadata else self.base


def take_apart(annotation: Any) -> Parts:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is None or annotation is types.NoneType:
        return Parts(types.NoneType, nullable=True)
    if isinstance(annotation, typing.NewType):
        return take_apart(annotation.__supertype__)
    if isinstance(annotation, _ALIASES):
        return take_apart(annotation.__value__)
    if isinstance(origin, _ALIASES):
        return take_apart(_substituted(origin, arguments))
    if origin is Annotated:
        inner = take_apart(arguments[0])
        serdes = [inner.serde, *filter(_is_serde, arguments[1:])]
        others = [item for item in arguments[1:] if not _is_serde(item)]
        return inner._replace(serde=serdes[-1], metadata=(*inner.metadata, *others))
    if origin in (Union, types.UnionType):
        return _take_union_apart(annotation)
    return Parts(annotation)


def admits_none(annotation: Any) -> bool:
    return take_apart(annotation).nullable


def _take_union_apart(union: Any) -> Parts:
    every = [take_apart(member) for member in get_args(union)]
    nullable = any(parts.nullable for parts in every)
    members = [parts for parts in every if parts.base is not types.NoneType]
    serde = members[0].serde
    if any(parts.serde is not serde for parts in members):
        raise UsageError(f"The members of {union} differ in serde. Give the union one: Annotated[A | B, serde].")
    if len(members) == 1:
        return members[0]._replace(nullable=nullable)
    return Parts(Union[tuple(parts.constrained for parts in members)], nullable, serde)  # noqa: UP007


def _substituted(alias: Any, arguments: tuple[Any, ...]) -> Any:
    given = dict(zip(alias.__type_params__, arguments, strict=False))
    value = alias.__value__
    if isinstance(value, typing.TypeVar):
        return given[value]
    free = getattr(value, "__parameters__", ())
    return value[tuple(given[parameter] for parameter in free)] if free else value


def type_name(annotation: Any) -> str:
    if annotation is types.NoneType:
        return "None"
    return annotation.__name__ if isinstance(annotation, type) else str(annotation).replace("typing.", "")


def _is_serde(item: Any) -> bool:
    return hasattr(item, "encode") and hasattr(item, "decode")


def is_pydantic(kind: Any) -> bool:
    return isinstance(kind, type) and hasattr(kind, "__pydantic_validator__")


def is_protobuf(kind: Any) -> bool:
    module = sys.modules.get("google.protobuf.message")
    return module is not None and isinstance(kind, type) and issubclass(kind, module.Message)


def mentioned(annotation: Any) -> Iterator[Any]:
    """Every type within an annotation, fields included."""
    seen: dict[int, Any] = {}
    waiting = [annotation]
    while waiting:
        found = waiting.pop()
        if id(found) not in seen:
            seen[id(found)] = found
            yield found
            waiting += _directly_within(found)


def _directly_within(annotation: Any) -> list[Any]:
    if isinstance(annotation, _ALIASES):
        return [annotation.__value__]
    if isinstance(annotation, typing.NewType):
        return [annotation.__supertype__]
    if is_pydantic(annotation) and hasattr(annotation, "model_fields"):
        return [field.annotation for field in annotation.model_fields.values()]
    if has_fields(annotation):
        return list(field_types(annotation).values())
    origin = get_origin(annotation)
    return [] if origin is None else [origin, *get_args(annotation)]


def has_fields(kind: Any) -> bool:
    """Whether it is a Struct, dataclass, attrs class, TypedDict or NamedTuple."""
    if not isinstance(kind, type) or is_pydantic(kind):
        return False
    signs = ("__struct_fields__", "__dataclass_fields__", "__attrs_attrs__", "__required_keys__", "_fields")
    return any(hasattr(kind, sign) for sign in signs)


def field_types(kind: type) -> dict[str, Any]:
    """Empty if an annotation cannot be resolved, which `check_type` reports where it matters."""
    try:
        return typing.get_type_hints(kind)
    except (NameError, TypeError):
        return {}


def is_made_of(annotation: Any, kinds: tuple[type, ...]) -> bool:
    """Whether it admits nothing but `kinds`, enums and None."""
    base = take_apart(annotation).base
    if get_origin(base) in (Union, types.UnionType):
        return all(is_made_of(member, kinds) for member in get_args(base))
    is_enum = isinstance(base, type) and issubclass(base, Enum)
    return base in kinds or base is types.NoneType or is_enum or get_origin(base) is typing.Literal
