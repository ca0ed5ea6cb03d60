"""Typed values to and from dicts and lists, for the binary formats.

Unlike the hooks for JSON, these leave bytes, datetimes and the like as they are where the format has such a type.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import msgspec

from asyncstreams._codecs import check_type, from_plain, is_pydantic, pydantic_adapter, to_plain

Convert = Callable[[Any], Any]


def builder(annotation: Any) -> Convert:
    """A function that checks plain data against the type, and builds the value."""
    if (adapter := pydantic_adapter(annotation)) is not None:
        return functools.partial(adapter.validate_python, strict=False)
    check_type(annotation)
    return functools.partial(msgspec.convert, type=annotation, dec_hook=build_nested)


def build_nested(kind: Any, plain: Any) -> Any:
    if is_pydantic(kind):
        return kind.__pydantic_validator__.validate_python(plain, strict=False)
    return from_plain(kind, plain)


def flatten_nested(value: Any) -> Any:
    if is_pydantic(type(value)):
        return value.__pydantic_serializer__.to_python(value, by_alias=True)
    # The field types that pydantic knows and msgspec does not: URLs, addresses, paths.
    if "pydantic" in sys.modules and str(type(value).__module__).startswith(("pydantic", "ipaddress", "pathlib")):
        from pydantic_core import to_jsonable_python

        return to_jsonable_python(value)
    return to_plain(value)
