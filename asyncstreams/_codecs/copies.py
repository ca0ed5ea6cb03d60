"""Copies a value that goes several ways at once, or that its handler may go on changing.

`copy.deepcopy` will not do. It takes microseconds for the simplest Struct, and it would clone or fail on a client or a
lock that a value carries. So only data is copied: containers, classes with fields, and objects that say how with
`__deepcopy__`. How to copy a class is worked out when its first instance comes by.
"""

import copy
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from contextlib import suppress
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import partial
from typing import Any, Final
from uuid import UUID

import msgspec

from asyncstreams._api.record import Record
from asyncstreams._codecs.annotations import field_types, is_made_of
from asyncstreams._codecs.contents import field_names, is_model

Copier = Callable[[Any], Any]

_SCALARS: Final = (str, int, float, bool, bytes, types.NoneType, datetime, date, time, timedelta, Decimal, UUID)
_IMMUTABLE: Final = frozenset((*_SCALARS, frozenset))
_MAX_CLASSES = 4096  # A program may make classes without end.
_all_immutable = _IMMUTABLE.issuperset
_copiers: Final[dict[type, Copier]] = {}


def detached(value: Any) -> Any:
    """An equal value that shares no mutable data with `value`."""
    kind = type(value)
    if kind in _IMMUTABLE:
        return value
    try:
        return (_copiers.get(kind) or _learn(kind))(value)
    except Exception:  # It holds itself, or its class refuses.
        with suppress(Exception):
            return copy.deepcopy(value)
        return value


def _copy(value: Any) -> Any:
    kind = type(value)
    return value if kind in _IMMUTABLE else (_copiers.get(kind) or _learn(kind))(value)


def _learn(kind: type) -> Copier:
    if len(_copiers) >= _MAX_CLASSES:
        _copiers.clear()
    copier = _copiers[kind] = _copier_for(kind)
    return copier


def _copier_for(kind: Any) -> Copier:
    if kind in _CONTAINERS:
        return _CONTAINERS[kind]
    if issubclass(kind, Enum):
        return _itself
    if issubclass(kind, Record):
        return _copy_record
    if issubclass(kind, tuple) and hasattr(kind, "_make"):
        return _copy_named_tuple
    if is_model(kind):
        return _copy_model
    if (names := field_names(kind)) is not None:
        return _fields_copier(kind, names)
    if hasattr(kind, "__deepcopy__") and not issubclass(kind, type):
        return copy.deepcopy
    return _itself


def _fields_copier(kind: type, names: tuple[str, ...]) -> Copier:
    """A field that is declared immutable is taken at its word, so a flat Struct is copied without a look inside."""
    declared = field_types(kind)
    mutable = [name for name in names if not is_made_of(declared.get(name, Any), _SCALARS)]
    if issubclass(kind, msgspec.Struct):
        shallow: Copier = kind.__copy__  # type: ignore[attr-defined]
        assign: Callable[[Any, str, Any], None] = msgspec.structs.force_setattr
    else:
        has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        shallow = copy.copy if has_slots or issubclass(kind, BaseException) else _copy_attributes
        assign = object.__setattr__
    return partial(_copy_fields, shallow, assign, mutable) if mutable else shallow


def _copy_fields(shallow: Copier, assign: Callable[[Any, str, Any], None], names: list[str], value: Any) -> Any:
    twin = shallow(value)
    for name in names:
        held = getattr(value, name, None)
        if type(held) not in _IMMUTABLE:
            assign(twin, name, _copy(held))
    return twin


def _copy_attributes(value: Any) -> Any:
    twin = object.__new__(type(value))
    twin.__dict__.update(value.__dict__)
    return twin


def _copy_model(model: Any) -> Any:
    twin = model.__copy__()
    for fields in (twin.__dict__, twin.__pydantic_extra__ or {}):
        fields.update(_copy_dict(fields))
    return twin


def _copy_record(record: Record[Any, Any]) -> Any:
    return record._with_value(_copy(record.value))


def _copy_dict(value: dict[Any, Any]) -> Any:
    twin = value.copy()
    for key, held in value.items():
        if type(held) not in _IMMUTABLE:
            twin[key] = _copy(held)
    return twin


def _copy_list(value: list[Any]) -> Any:
    return value.copy() if _all_immutable(map(type, value)) else [_copy(each) for each in value]


def _copy_tuple(value: tuple[Any, ...]) -> Any:
    return value if _all_immutable(map(type, value)) else tuple([_copy(each) for each in value])


def _copy_named_tuple(value: Any) -> Any:
    return value._make(map(_copy, value))


def _copy_deque(value: deque[Any]) -> Any:
    return deque(map(_copy, value), value.maxlen)


def _itself(value: Any) -> Any:
    return value


_CONTAINERS: dict[type, Copier] = {
    dict: _copy_dict,
    defaultdict: _copy_dict,
    OrderedDict: _copy_dict,
    Counter: Counter.copy,
    list: _copy_list,
    tuple: _copy_tuple,
    deque: _copy_deque,
    set: set.copy,
    bytearray: bytearray.copy,
}
