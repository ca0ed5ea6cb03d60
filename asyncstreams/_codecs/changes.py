"""Says how a value differs from what its bytes decode to, and how much that matters.

A report names types and fields. It never quotes a value or a dict's key, since it ends up in logs.
"""

import math
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from datetime import datetime, time
from enum import IntEnum
from numbers import Number
from typing import Any, NamedTuple

from asyncstreams._codecs.contents import SEQUENCES, SETS, everything_in, fields_of, is_secret

_DECLARE = "Declare the type that is really there, or convert the value first."
_KEEP_FLOATS = "Use None for it, or store the value as Annotated[T, MsgPack]."


class Harm(IntEnum):
    CONVERTED = 1  # The same content in the shape that the type asks for, such as a list for a tuple.
    ALTERED = 2  # Something is missing or has another meaning.
    ERASED = 3  # The bytes are the same whatever it was.


class Change(NamedTuple):
    harm: Harm
    what: str
    advice: str = _DECLARE

    def __str__(self) -> str:
        return f"{self.what}. {self.advice}"


def equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except Exception:  # Arrays and signalling NaNs do not say.
        return False


def worst_change(before: Any, after: Any) -> Change | None:
    return max(_changes(before, after, "$"), key=lambda change: change.harm, default=None)


def unreadable(value: Any, data: bytes, error: Exception) -> Change:
    """The change of a value whose bytes do not decode at all."""
    for each in everything_in(value) if b"null" in data else ():
        if _is_not_finite(each):
            return Change(Harm.ERASED, f"JSON cannot hold {each}", _KEEP_FLOATS)
    return Change(Harm.ALTERED, f"it could not be read again ({reason(error)})")


def reason(error: Exception) -> str:
    """Why data does not decode. The text of pydantic's errors quotes the data, so that is left out."""
    if type(error).__module__.startswith("pydantic") and hasattr(error, "errors"):
        first = error.errors()[0]
        return f"{first['msg']} - at `{'.'.join(map(str, ('$', *first['loc'])))}`"
    return str(error).removesuffix(".") or type(error).__name__


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _changes(before: Any, after: Any, path: str) -> Iterator[Change]:
    if is_secret(before):
        if not equal(before.get_secret_value(), after.get_secret_value() if is_secret(after) else after):
            yield Change(Harm.ERASED, f"the secret at `{path}` would come back masked", "Use get_secret_value().")
    elif isinstance(before, Mapping) and isinstance(after, Mapping):
        yield from _in_mapping(before, after, path)
    elif isinstance(before, (*SEQUENCES, *SETS)) and isinstance(after, (*SEQUENCES, *SETS)):
        yield from _in_collection(before, after, path)
    elif fields_of(before) is not None or fields_of(after) is not None:
        yield from _in_object(before, after, path)
    elif (change := _in_scalar(before, after, path)) is not None:
        yield change


def _became(harm: Harm, before: Any, after: Any, path: str) -> Change:
    return Change(harm, f"the {type(before).__name__} at `{path}` would come back as {type(after).__name__}")


def _in_mapping(before: Mapping[Any, Any], after: Mapping[Any, Any], path: str) -> Iterator[Change]:
    if isinstance(before, Counter | defaultdict) and type(after) is dict:  # Equal, but a missing key now raises.
        advice = "Read it with get or setdefault, or make it a Counter and declare it as one."
        yield _became(Harm.CONVERTED, before, after, path)._replace(advice=advice)
    for key, held in before.items():
        if key in after:
            yield from _changes(held, after[key], f"{path}[...]")
        elif isinstance(key, str):
            yield Change(Harm.ALTERED, f"the dict at `{path}` would come back without one of its keys")
        else:
            name = type(key).__name__
            example = f"Counter[{name}]" if isinstance(before, Counter) else f"dict[{name}, ...]"
            what = f"the {name} keys at `{path}` would come back as another type"
            yield Change(Harm.ALTERED, what, f"Declare them, as in {example}, or use str keys.")


def _in_collection(before: Any, after: Any, path: str) -> Iterator[Change]:
    if isinstance(before, deque) and before.maxlen != getattr(after, "maxlen", None):
        what = f"the deque at `{path}` would come back without its maxlen"
        yield Change(Harm.CONVERTED, what, "Set that again after each read, or use a type with no pydantic model.")
    if len(before) != len(after):
        yield Change(Harm.ALTERED, f"the {type(before).__name__} at `{path}` would come back with another length")
    elif not isinstance(after, SETS):
        if type(before) is not type(after):
            yield _became(Harm.ALTERED if isinstance(before, deque) else Harm.CONVERTED, before, after, path)
        for number, (one, other) in enumerate(zip(before, after, strict=True)):
            yield from _changes(one, other, f"{path}[{number}]")
    elif not equal(before, after):
        yield from _in_set(before, after, path)


def _in_set(before: Iterable[Any], after: Any, path: str) -> Iterator[Change]:
    """A set has no order to pair its members by, so each goes with the one that is most like it."""
    if not isinstance(before, SETS):
        yield _became(Harm.CONVERTED, before, after, path)
        return
    strangers = after - before
    for member in before - after:
        found = [worst_change(member, other) for other in strangers]
        if all(found):
            yield Change(Harm.ALTERED, f"a {type(member).__name__} in the set at `{path}` would come back changed")
            return


def _in_object(before: Any, after: Any, path: str) -> Iterator[Change]:
    old, new = fields_of(before), fields_of(after)
    if old is None or new is None:
        yield _became(Harm.CONVERTED, before, after, path)
        old = dict(before) if isinstance(before, Mapping) else old or {}
        new = dict(after) if isinstance(after, Mapping) else new or {}
        old = {name: held for name, held in old.items() if name in new}
    elif _class_of(before) is not _class_of(after):
        yield _became(Harm.ALTERED, before, after, path)
        return
    for name, held in old.items():
        if name not in new:
            yield Change(Harm.ALTERED, f"the {type(before).__name__} at `{path}` would come back without a field")
        else:
            yield from _changes(held, new[name], f"{path}.{name}")
    if not equal(getattr(before, "__pydantic_private__", None), getattr(after, "__pydantic_private__", None)):
        yield Change(Harm.CONVERTED, f"the private attributes at `{path}` would be reset", "Make them fields.")


def _class_of(value: Any) -> Any:
    """pydantic makes a class of its own for `Box[int]`, whose instances equal those of `Box`."""
    return getattr(value, "__pydantic_generic_metadata__", {}).get("origin") or type(value)


def _in_scalar(before: Any, after: Any, path: str) -> Change | None:
    if equal(before, after):
        return None
    if type(before) is not type(after):
        if _is_not_finite(before):
            return Change(Harm.ERASED, f"JSON cannot hold the {before} at `{path}`", _KEEP_FLOATS)
        lost = before is None or after is None or isinstance(before, deque)
        if isinstance(before, Number) and isinstance(after, Number):
            lost = str(before) != str(after)  # 0.1 and Decimal("0.1") are not equal, but say the same.
        return _became(Harm.ALTERED if lost else Harm.CONVERTED, before, after, path)
    compares = any("__eq__" in vars(base) for base in type(before).__mro__[:-1])
    if not compares or not (equal(before, before) or equal(after, after)):
        return None  # The class cannot tell, or both are NaN.
    harm = Harm.CONVERTED if _is_rounded(before, after) else Harm.ALTERED
    advice = "Check the aliases, validators and schema of its type."
    return Change(harm, f"the {type(before).__name__} at `{path}` would come back with another value", advice)


def _is_rounded(before: Any, after: Any) -> bool:
    """A schema may keep a float in 32 bits or a time in milliseconds, and Avro gives a naive time a zone."""
    if isinstance(before, float):
        return math.isclose(before, after, rel_tol=1e-6)
    if isinstance(before, datetime):
        return math.isclose(before.timestamp(), after.timestamp(), rel_tol=0, abs_tol=0.002)
    return isinstance(before, time) and equal(before.replace(microsecond=0), after.replace(microsecond=0))
