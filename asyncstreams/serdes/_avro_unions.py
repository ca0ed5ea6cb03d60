"""Reads each Avro record in a union as the class that has its name.

Left alone, a type reads a dict as the first class that it fits, so two records with equal fields would be one.
Where the names say nothing, the fields still decide.

To learn a record's name, the reader gives it a last field of type null, which takes no bytes, and is called after it.
fastavro's `return_record_name` names only the branches of the writer's unions, and the type's may be elsewhere.
"""

import functools
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import is_pydantic, take_apart, type_name
from asyncstreams._codecs.annotations import field_types, has_fields, mentioned
from asyncstreams.serdes._avro_schemas import is_called
from asyncstreams.serdes._framing import record_classes
from asyncstreams.serdes._plain import Convert, builder

_MARK = "\0record "


def rival_classes(annotation: Any) -> list[tuple[type, ...]]:
    """The record classes of each union within a type that has more than one."""
    unions = (_classes_among(_members(each)) for each in mentioned(annotation) if get_origin(each))
    return [classes for classes in unions if len(classes) > 1]


def has_twin(kind: type, classes: Iterable[type]) -> bool:
    """Whether only its name tells a class from one of the others."""
    return any(other is not kind and (_fields(other), _tag(other)) == (_fields(kind), _tag(kind)) for other in classes)


def no_class_error(record_name: str, classes: Iterable[type]) -> ValueError:
    listed = " | ".join(map(type_name, classes))
    return ValueError(f"The record is a {record_name}, and no class of {listed} has that name.")


def with_names(schema: Any) -> Any:
    """A copy of a schema that stands alone, whose records say their names when they are read."""
    if isinstance(schema, list):
        return list(map(with_names, schema))
    if not isinstance(schema, dict):
        return schema
    copy = schema | {part: with_names(schema[part]) for part in ("type", "items", "values") if part in schema}
    if "fields" in schema:
        mark = {"name": _MARK + schema["name"], "type": "null", "default": None}
        copy["fields"] = [*map(with_names, schema["fields"]), mark]
    return copy


class UnionReader:
    """Builds a value from what a schema `with_names` has read."""

    def __init__(self, annotation: Any, record_names: Iterable[str]) -> None:
        self._record_names = list(record_names)
        self._records: dict[Any, Convert] = {}
        self._prepare = self._compile(annotation)
        # msgspec has no way to build a union of untagged classes, and there is no need: its member is built by then.
        self._finish = None if len(record_classes(annotation)) > 1 else builder(annotation)

    def build(self, plain: Any) -> Any:
        if self._finish is None and _name_of(plain) is None:
            raise ValueError(f"Expected an Avro record, got {type(plain).__name__}.")
        prepared = self._prepare(plain)
        return self._finish(prepared) if self._finish else prepared

    def _compile(self, annotation: Any) -> Convert:
        """The function takes the names out again, and builds each record for which the type has a choice."""
        members = _members(annotation)
        classes = _classes_among(members)
        records = [member for member in members if _fields(member)]
        record = self._choice(classes) if len(classes) > 1 else self._record(records[0]) if records else None
        maps = [get_args(each)[-1] for each in members if _is_generic(each, Mapping)]
        others = [each for each in members if not _is_generic(each, Mapping)]
        arrays = [get_args(each)[0] for each in others if _is_generic(each, Iterable)]
        if not (record or maps or arrays):
            return _nameless
        value, item = (self._compile(found[0]) if found else _nameless for found in (maps, arrays))

        def prepare(plain: Any) -> Any:
            if isinstance(plain, list):
                return list(map(item, plain))
            if not isinstance(plain, dict):
                return plain
            if record and (_name_of(plain) or not maps):
                return record(plain)
            return {key: value(each) for key, each in _entries(plain)}

        return prepare

    def _record(self, kind: Any) -> Convert:
        if kind not in self._records:
            fields: dict[str, Convert] = {}
            # Set before the fields are compiled, since one may refer to this type again.
            self._records[kind] = lambda plain: {key: fields.get(key, _nameless)(each) for key, each in _entries(plain)}
            fields |= {key: self._compile(annotation) for key, annotation in _fields(kind).items()}
        return self._records[kind]

    def _choice(self, classes: tuple[type, ...]) -> Convert:
        unnamed = [kind for kind in classes if not any(is_called(kind, name) for name in self._record_names)]

        @functools.cache
        def choose(name: str | None) -> Convert:
            named = [kind for kind in classes if name and is_called(kind, name)]
            if len(named) == 1:
                return self._as_class(named[0], classes)
            candidates = named or (unnamed if name else classes)
            if by_fields := _by_fields(tuple(kind for kind in candidates if not has_twin(kind, classes))):
                return by_fields
            raise no_class_error(name or "map", classes)

        return lambda plain: choose(_name_of(plain))(plain)

    def _as_class(self, kind: type, classes: tuple[type, ...]) -> Convert:
        prepare, build, tag = self._record(kind), builder(kind), _tag(kind)
        # The first release chose a branch by its fields alone, so a tag in the data outranks the branch's name.
        by_tag = _by_fields(classes) if tag or _has_literal(kind) else None

        def read(plain: Any) -> Any:
            try:
                return build(tag | prepare(plain))
            except (ValueError, msgspec.ValidationError):
                if by_tag is None:
                    raise
                return by_tag(plain)

        return read


def _members(annotation: Any) -> list[Any]:
    base = take_apart(annotation).base
    if getattr(base, "__pydantic_root_model__", False):
        return _members(base.model_fields["root"].annotation)
    members = get_args(base) if get_origin(base) in (Union, types.UnionType) else [base]
    return [take_apart(member).base for member in members]


def _classes_among(members: list[Any]) -> tuple[type, ...]:
    return tuple(kind for member in members for kind in record_classes(member))


def _is_generic(annotation: Any, kind: type) -> bool:
    origin = get_origin(annotation)
    return isinstance(origin, type) and issubclass(origin, kind) and bool(get_args(annotation))


def _fields(annotation: Any) -> dict[str, Any]:
    """The type of each field, under the names that it may have in the data."""
    kind = get_origin(annotation) or annotation
    if is_pydantic(kind) and hasattr(kind, "model_fields"):
        fields = kind.model_fields
        aliased = {each.validation_alias: each for each in fields.values() if isinstance(each.validation_alias, str)}
        return {key: field.annotation for key, field in (fields | aliased).items()}
    if isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(annotation)}
    given = dict(zip(getattr(kind, "__parameters__", ()), get_args(annotation), strict=False))
    hints = field_types(kind) if has_fields(kind) or is_pydantic(kind) else {}
    return {name: given.get(hint, hint) for name, hint in hints.items()}


def _tag(kind: type) -> dict[str, Any]:
    """A tagged Struct needs its tag, which another producer's schema has no field for."""
    config = getattr(kind, "__struct_config__", None)
    return {config.tag_field: config.tag} if config and config.tag_field else {}


def _has_literal(kind: type) -> bool:
    return any(get_origin(take_apart(field).base) is Literal for field in _fields(kind).values())


def _by_fields(classes: tuple[type, ...]) -> Convert | None:
    """None if there are no classes, or only their names could tell them apart."""
    if not classes:
        return None
    try:
        build = builder(Union[classes])  # noqa: UP007
    except UsageError:
        return None
    return lambda plain: build(_nameless(plain))


def _name_of(plain: Any) -> str | None:
    last = next(reversed(plain), "") if isinstance(plain, dict) else ""
    return last.removeprefix(_MARK) if last.startswith(_MARK) else None


def _entries(plain: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    return ((key, each) for key, each in plain.items() if not key.startswith(_MARK))


def _nameless(plain: Any) -> Any:
    if isinstance(plain, dict):
        return {key: _nameless(each) for key, each in _entries(plain)}
    return list(map(_nameless, plain)) if isinstance(plain, list) else plain
