"""Tells from two declared key types whether equal keys get equal bytes."""

from enum import Enum
from typing import Any

from asyncstreams._codecs.annotations import Parts, take_apart, type_name
from asyncstreams._codecs.contents import field_names
from asyncstreams._codecs.exact import is_own_serde


class Agreement(Enum):
    ALWAYS = "always"
    DOUBTFUL = "doubtful"
    NEVER = "never"


def agreement(one: Any, other: Any) -> Agreement:
    """`str` is the default, and may stand for any key that is never read. So it is at worst doubtful."""
    sides = take_apart(one), take_apart(other)
    formats = {_format(parts) for parts in sides}
    bases = [parts.base for parts in sides]
    if "bytes" in formats or formats == {"text", "Uuid"} or (formats == {"text", "Json"} and int in bases):
        return Agreement.ALWAYS
    if len(formats) == 1:
        alike = Any in bases or _shape(bases[0]) == _shape(bases[1])
        return Agreement.ALWAYS if alike else Agreement.DOUBTFUL
    unknown = "text" in formats or any(is_own_serde(parts.serde) for parts in sides)
    return Agreement.DOUBTFUL if unknown else Agreement.NEVER


def describe_key(annotation: Any) -> str:
    parts = take_apart(annotation)
    name = type_name(parts.base)
    return name if parts.serde is None else f"Annotated[{name}, {_format(parts)}]"


def _format(parts: Parts) -> str:
    if parts.serde is not None:
        return (parts.serde if isinstance(parts.serde, type) else type(parts.serde)).__name__
    return "bytes" if parts.base is bytes else "text" if parts.base is str else "Json"


def _shape(base: Any) -> Any:
    return (isinstance(base, type) and field_names(base)) or base
