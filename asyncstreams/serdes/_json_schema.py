"""JSON Schema: JSON after the registry's header, checked against the schema that the header names."""

import json
from collections.abc import Callable
from typing import Any
from urllib.parse import urljoin

import msgspec

from asyncstreams._api.errors import UsageError
from asyncstreams._codecs import Decode, Encode, is_pydantic, json_pair, pydantic_adapter, type_name
from asyncstreams.serdes._framing import References, RegistrySerde, SchemaText, Subject, given_definition, stopping
from asyncstreams.serdes._registry import Definition, Schema, SchemaRegistry, Use

_decode_untyped = json_pair(Any)[0]


class JsonSchema(RegistrySerde):
    """JSON in the Schema Registry's wire format. `validate=False` leaves all checking to the type, which is faster."""

    _kind, _extra, _library = "JSON", "jsonschema", "jsonschema"

    def __init__(
        self,
        registry: SchemaRegistry,
        schema: SchemaText | None = None,
        *,
        subject: Subject = "topic",
        use: Use = "register",
        references: References | None = None,
        validate: bool = True,
    ) -> None:
        super().__init__(registry, subject=subject, use=use)
        self._given = given_definition(self._kind, schema, references)
        self._validate = validate
        if self._given:
            _checker(Schema(self._kind, self._given.text))

    def _check(self, annotation: Any) -> None:
        json_pair(annotation)

    def _define(self, annotation: Any) -> tuple[Definition, str | None]:
        definition = self._given or Definition(self._kind, json.dumps(_derive(annotation)))
        schema = json.loads(definition.text)
        return definition, schema.get("title") if isinstance(schema, dict) else None

    def _writer(self, schema: Schema, annotation: Any, declared: Any) -> Encode:
        encode = json_pair(annotation)[1]
        if not self._validate:
            return encode
        check = _checker(schema)
        return lambda value: check(encode(value))

    def _reader(self, schema: Schema, annotation: Any) -> Decode:
        decode = json_pair(annotation)[0]
        if not self._validate:
            return decode
        check = _checker(schema)
        return lambda payload: decode(check(payload))


def _checker(schema: Schema) -> Callable[[bytes], bytes]:
    import jsonschema
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT7

    root = json.loads(schema.text)
    try:
        dialect = jsonschema.validators.validator_for(root, default=jsonschema.Draft7Validator)
        dialect.check_schema(root)
    except (jsonschema.SchemaError, TypeError) as error:
        raise UsageError(f"The JSON schema is not valid: {getattr(error, 'message', error)}") from error
    # With a registry of our own, a $ref is never fetched from the network.
    known: Registry[Any] = Registry()
    base = root.get("$id", "") if isinstance(root, dict) else ""
    for name, text in schema.referenced.items():
        resource = Resource.from_contents(json.loads(text), default_specification=DRAFT7)
        known = known.with_resources([(name, resource), (urljoin(base, name), resource)])
    validator = dialect(root, registry=known)

    def check(payload: bytes) -> bytes:
        try:
            error = jsonschema.exceptions.best_match(validator.iter_errors(_decode_untyped(payload)))
        except Unresolvable as missing:
            raise stopping(
                f"The JSON schema refers to {missing.ref!r}, which is not among its references. "
                "Register it with references=, or pass validate=False."
            ) from None
        if error is None:
            return payload
        # The library's own message quotes the value, which must stay out of logs.
        rule = json.dumps({str(error.validator): error.validator_value}, default=str)[:200]
        raise ValueError(f"The JSON schema does not admit what is at {error.json_path}: it asks for {rule}.")

    return check


def _derive(annotation: Any) -> dict[str, Any]:
    models: dict[str, Any] = {}

    def describe_model(kind: type) -> dict[str, Any]:
        if not is_pydantic(kind):
            raise NotImplementedError
        described: dict[str, Any] = pydantic_adapter(kind).json_schema(mode="serialization")
        models.update(described.pop("$defs", {}))
        return _closed(described)

    try:
        if (adapter := pydantic_adapter(annotation)) is not None:
            schema = adapter.json_schema(mode="serialization")
        else:
            schema = msgspec.json.schema(annotation, schema_hook=describe_model)
    except TypeError as error:
        raise UsageError(f"no JSON schema can be derived for {type_name(annotation)}. Give schema=.") from error
    named = {name: _closed(item) for name, item in (models | schema.pop("$defs", {})).items()}
    if "$ref" in schema:
        # The title, which is the record's name, has to be at the top.
        pointer = schema.pop("$ref")
        name = pointer.rpartition("/")[2]
        schema |= named[name]
        if f'"{pointer}"' not in json.dumps(named):
            del named[name]
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | _closed(schema) | ({"$defs": named} if named else {})


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """The registry lets only a closed object gain an optional property."""
    return {"additionalProperties": False} | schema if "properties" in schema else schema
