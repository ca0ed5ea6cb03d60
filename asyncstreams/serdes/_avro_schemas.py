"""Avro schemas as data: derived from a type, or joined with those that they refer to."""

import enum
import json
import re
import types
from typing import Any, Union, get_args, get_origin

import msgspec
from msgspec import inspect

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import is_pydantic, take_apart, type_name
from asyncstreams.serdes._registry import Schema

_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_NAMED = ("record", "error", "enum", "fixed")
_RECORDS = (inspect.StructType, inspect.DataclassType, inspect.TypedDictType)
_SCALARS: dict[type, Any] = {
    inspect.NoneType: "null",
    inspect.BoolType: "boolean",
    inspect.IntType: "long",
    inspect.FloatType: "double",
    inspect.StrType: "string",
    inspect.BytesType: "bytes",
    inspect.ByteArrayType: "bytes",
    # Avro's decimal needs a precision and a scale, which the type does not tell.
    inspect.DecimalType: "string",
    inspect.TimeDeltaType: "string",
    inspect.UUIDType: {"type": "string", "logicalType": "uuid"},
    inspect.DateTimeType: {"type": "long", "logicalType": "timestamp-micros"},
    inspect.DateType: {"type": "int", "logicalType": "date"},
    inspect.TimeType: {"type": "long", "logicalType": "time-micros"},
}
# What a default may be, for each Avro type that takes no string.
_DEFAULT_TYPES: dict[str, tuple[type, ...]] = {
    "null": (type(None),),
    "boolean": (bool,),
    "long": (int,),
    "double": (float, int),
    "array": (list,),
    "map": (dict,),
    "int": (),
    "bytes": (),
    "record": (),
}


def derive(annotation: Any, namespace: str | None) -> Any:
    return _Derivation(namespace).of(_inspected(annotation), type_name(annotation))


def _inspected(annotation: Any) -> inspect.Type:
    """As msgspec sees the type, but with room for the unions that only pydantic can read."""
    parts = take_apart(annotation)
    origin, arguments = get_origin(parts.base), get_args(parts.base)
    node: inspect.Type
    if origin in (Union, types.UnionType):
        node = inspect.UnionType(tuple(map(_inspected, arguments)))
    elif origin is list and arguments:
        node = inspect.ListType(_inspected(arguments[0]))
    elif origin is dict and arguments:
        node = inspect.DictType(_inspected(arguments[0]), _inspected(arguments[1]))
    else:
        node = inspect.type_info(parts.base)
    if not parts.nullable:
        return node
    return inspect.UnionType((inspect.NoneType(), *(node.types if isinstance(node, inspect.UnionType) else [node])))


class _Derivation:
    def __init__(self, namespace: str | None) -> None:
        self._prefix = f"{namespace}." if namespace else ""
        self._defined: dict[str, Any] = {}

    def of(self, node: inspect.Type, where: str) -> Any:
        if type(node) in _SCALARS:
            return _SCALARS[type(node)]
        match node:
            case inspect.Metadata():
                return self.of(node.type, where)
            case inspect.UnionType():
                return self._union(node, where)
            case inspect.CollectionType():
                return {"type": "array", "items": self.of(node.item_type, where)}
            case inspect.DictType(key_type=inspect.StrType()):
                return {"type": "map", "values": self.of(node.value_type, where)}
            case inspect.LiteralType():
                return _type_of_constants(node.values, where)
            case inspect.EnumType():
                return self._enum(node.cls, [member.value for member in node.cls], where)
            case inspect.CustomType() if is_pydantic(node.cls):
                return self._record(node.cls, _model_fields(node.cls))
        if isinstance(node, _RECORDS) and not getattr(node, "array_like", False):
            return self._record(node.cls, node.fields, getattr(node, "tag_field", None), getattr(node, "tag", None))
        raise _underivable(where)

    def _union(self, node: inspect.UnionType, where: str) -> list[Any]:
        branches: list[Any] = []
        for member in node.types:
            if (branch := self.of(member, where)) not in branches:
                branches.append(branch)
        return sorted(branches, key=lambda branch: branch != "null")

    def _name(self, cls: Any, suffix: str = "") -> tuple[str, bool]:
        """The full name for a class, and whether the schema has defined it already."""
        name = self._prefix + _derived_name(cls) + suffix
        known = name in self._defined
        if self._defined.setdefault(name, cls) != cls:
            raise UsageError(f"two classes in it are called {name}. Rename one, or give schema=.")
        return name, known

    def _enum(self, cls: Any, values: list[Any], where: str, suffix: str = "") -> Any:
        if not all(isinstance(value, str) and _NAME.fullmatch(value) for value in values):
            return _type_of_constants(values, where)
        name, known = self._name(cls, suffix)
        return name if known else {"type": "enum", "name": name, "symbols": values}

    def _record(self, cls: Any, fields: Any, tag_field: str | None = None, tag: Any = None) -> Any:
        name, known = self._name(cls)
        if known:
            return name
        described = [self._field(field, f"{type_name(cls)}.{field.name}") for field in fields]
        if tag_field is not None:
            # An enum of one symbol, so that a value fits only its own branch of a union.
            kind = self._enum(cls, [tag], type_name(cls), "Tag")
            described.insert(0, {"name": tag_field, "type": kind, "default": tag})
        return {"type": "record", "name": name, "fields": described}

    def _field(self, field: inspect.Field, where: str) -> dict[str, Any]:
        if not _NAME.fullmatch(field.encode_name):
            raise UsageError(f"{where} is written as {field.encode_name!r}, which Avro does not allow as a name.")
        if not field.required and field.default is field.default_factory is msgspec.NODEFAULT:
            raise UsageError(f"{where} may be absent, and an Avro field may not. Give it a default, such as None.")
        kind = self.of(field.type, where)
        default = _default(field)
        if default is msgspec.NODEFAULT:
            return {"name": field.encode_name, "type": kind}
        if isinstance(kind, list):
            # The default of a union must be of its first branch.
            kind = sorted(kind, key=lambda branch: not _holds(branch, default))
        if not _holds(kind[0] if isinstance(kind, list) else kind, default):
            return {"name": field.encode_name, "type": kind}
        return {"name": field.encode_name, "type": kind, "default": default}


def _default(field: inspect.Field) -> Any:
    """A field's default as JSON. Other factories than these, such as uuid4, give a new value each time."""
    if field.default_factory in (list, set, frozenset, tuple):
        return []
    if field.default_factory is dict:
        return {}
    default = field.default
    if isinstance(default, enum.Enum):
        return default.value
    if default is None or isinstance(default, (bool, int, float, str)):
        return default
    if isinstance(default, (list, tuple, frozenset, dict)) and not default:
        return {} if isinstance(default, dict) else []
    return msgspec.NODEFAULT


def _holds(branch: Any, default: Any) -> bool:
    kind = branch["type"] if isinstance(branch, dict) else branch
    return type(default) in _DEFAULT_TYPES.get(kind, (str,))


def _model_fields(model: Any) -> list[inspect.Field]:
    return [
        inspect.Field(
            name,
            info.serialization_alias or name,
            _inspected(info.annotation),
            default=info.default,
            default_factory=info.default_factory or msgspec.NODEFAULT,
        )
        for name, info in model.model_fields.items()
        if not info.exclude
    ]


def _type_of_constants(values: Any, where: str) -> str:
    for kind, name in ((str, "string"), (bool, "boolean"), (int, "long")):
        if all(type(value) is kind for value in values):
            return name
    raise _underivable(where)


def _underivable(where: str) -> UsageError:
    return UsageError(f'no Avro schema can be derived for {where}. Give Avro a schema=, or use="latest".')


def _derived_name(cls: Any) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", type_name(cls).replace("[", "_").rstrip("]"))


def is_called(cls: type, full_name: str) -> bool:
    """Whether a record has the name of the class, in whatever namespace."""
    return full_name.rpartition(".")[2] in (cls.__name__, _derived_name(cls))


def record_name(schema: Any, namespace: str = "") -> str | None:
    """The full name of a named type."""
    if not isinstance(schema, dict) or schema.get("type") not in _NAMED:
        return None
    return _qualified(schema["name"], schema.get("namespace", namespace))


def _qualified(name: str, namespace: str | None) -> str:
    return f"{namespace}.{name}" if namespace and "." not in name else name


def inline(schema: Schema) -> Any:
    """The schema with each referenced type defined where it is first used, so that it stands alone."""
    available: dict[str, Any] = {}
    for text in schema.referenced.values():
        _expand(json.loads(text), "", {}, available)
    return _expand(json.loads(schema.text), "", available, {})


def _expand(node: Any, namespace: str, available: dict[str, Any], defined: dict[str, Any]) -> Any:
    """Copy `node`, drawing on `available`. Every named type on the way goes into `defined`."""
    if isinstance(node, list):
        return [_expand(branch, namespace, available, defined) for branch in node]
    if isinstance(node, str):
        known = _qualified(node, namespace)
        return _expand(available[known], "", available, defined) if known in available else node
    copy = dict(node)
    if (name := record_name(node, namespace)) is None:
        inner = {"array": "items", "map": "values"}.get(str(node["type"]), "type")
        return copy | {inner: _expand(node[inner], namespace, available, defined)}
    if name in defined:
        return name
    namespace = name.rpartition(".")[0]
    defined[name] = copy
    copy |= {"name": name, "namespace": namespace}
    if "fields" in node:
        copy["fields"] = [
            field | {"type": _expand(field["type"], namespace, available, defined)} for field in node["fields"]
        ]
    return copy
