"""Writes each record of a value as the branch of its union that has its class's name.

Left alone, fastavro takes the first branch that a dict fits, so two records with equal fields would be one.
Where the names say nothing, the fields still decide.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec

from asyncstreams.serdes._avro_schemas import is_called
from asyncstreams.serdes._avro_unions import has_twin, rival_classes


class Branches:
    """Names the branch for each record in a value, in fastavro's notation: a pair of the name and the record."""

    def __init__(self, schema: Any, named: Mapping[str, Any], annotation: Any) -> None:
        self._schema = schema
        self._named = named
        self._rivals = rival_classes(annotation)
        self._choices: dict[tuple[type, int], Any] = {}
        unions = (node for node in _nodes(schema) if isinstance(node, list))
        self.is_needed = bool(self._rivals) or any(len(self._of_type(union, "record")) > 1 for union in unions)

    def name(self, value: Any, plain: Any) -> Any:
        """`plain` is the value as dicts and lists."""
        return self._walk(value, plain, self._schema)

    def _walk(self, value: Any, plain: Any, node: Any) -> Any:
        if getattr(value, "__pydantic_root_model__", False):
            return self._walk(value.root, plain, node)
        if isinstance(plain, list | tuple) and (arrays := self._of_type(node, "array")):
            if isinstance(value, Iterable) and any(isinstance(each, dict | list | tuple) for each in plain):
                return [self._walk(held, each, arrays[0]["items"]) for held, each in zip(value, plain, strict=False)]
            return list(plain)
        if not isinstance(plain, dict):
            return plain
        held, maps = _held(value), self._of_type(node, "map")
        if maps and (isinstance(value, Mapping) or not self._of_type(node, "record")):
            return {key: self._walk(held.get(key), each, maps[0]["values"]) for key, each in plain.items()}
        if (place := (type(value), id(node))) not in self._choices:
            self._choices[place] = self._choose(type(value), self._of_type(node, "record"))
        if (record := self._choices[place]) is None:
            return plain
        fields = {field["name"]: field["type"] for field in record["fields"]}
        walked = {key: self._walk(held.get(key), each, fields.get(key)) for key, each in plain.items()}
        return (record["name"], walked) if isinstance(node, list) else walked

    def _choose(self, kind: type, records: list[Any]) -> Any:
        """None leaves the choice to the fields."""
        for ancestor in kind.__mro__:
            if named := [record for record in records if is_called(ancestor, record["name"])]:
                return named[0] if len(named) == 1 else None
        rivals = [rival for classes in self._rivals if issubclass(kind, classes) for rival in classes]
        free = [record for record in records if not any(is_called(rival, record["name"]) for rival in rivals)]
        if (records and not free) or (len(records) > 1 and has_twin(kind, rivals)):
            names = ", ".join(record["name"] for record in records)
            raise ValueError(f"The Avro schema has no record called {kind.__name__}, only {names}.")
        return free[0] if len(free) == 1 else None

    def _of_type(self, node: Any, kind: str) -> list[Any]:
        branches = node if isinstance(node, list) else [node]
        defined = (self._named.get(branch) if isinstance(branch, str) else branch for branch in branches)
        return [branch for branch in defined if branch and branch["type"] == kind]


def _nodes(schema: Any) -> Iterator[Any]:
    yield schema
    if isinstance(schema, dict):
        inner = [schema.get("items"), schema.get("values"), *(field["type"] for field in schema.get("fields", ()))]
    else:
        inner = schema if isinstance(schema, list) else []
    for each in inner:
        yield from _nodes(each)


def _held(value: Any) -> Mapping[Any, Any]:
    """What a value holds, under the names that it is written with."""
    if isinstance(value, Mapping):
        return value
    if isinstance(value, msgspec.Struct):
        return dict(zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True))
    if fields := getattr(type(value), "model_fields", None):
        return {field.serialization_alias or name: getattr(value, name, None) for name, field in fields.items()}
    return {name: getattr(value, name, None) for name in getattr(value, "__dataclass_fields__", ())}
