"""Seeded types of every supported kind, each with a maker of its values."""

import dataclasses
import math
from collections import Counter, deque
from collections.abc import Callable
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from enum import Enum
from typing import Any, Generic, Literal, NamedTuple, TypeVar
from uuid import UUID

import msgspec
import pydantic
from typing_extensions import TypedDict

T = TypeVar("T")


class Kind(NamedTuple):
    type: Any
    make: Callable[[Any], Any]


class Suit(Enum):
    HEARTS = "hearts"
    SPADES = "spades"


class InStruct(msgspec.Struct, Generic[T], rename="upper"):
    held: T


@dataclasses.dataclass
class InDataclass(Generic[T]):
    held: T


class InTuple(NamedTuple, Generic[T]):
    held: T


class InDict(TypedDict, Generic[T]):
    held: T


class Card(pydantic.BaseModel):
    holder: str = pydantic.Field(alias="cardHolder")
    balance: float = pydantic.Field(0, serialization_alias="cardBalance")
    pin: pydantic.SecretStr


def text(random):
    return "".join(random.choices('ab7 "\\\0é\ufeff😀', k=random.randrange(4)))


def real(random):
    return random.choice([0.0, -0.0, 2.0, 0.1, 1e300, 5e-324, random.uniform(-9, 9)])


def instant(random):
    zone = random.choice([None, UTC, timezone(timedelta(hours=5, minutes=30))])
    return datetime(2026, 1, 1, tzinfo=zone) + timedelta(microseconds=random.randrange(10**13))


def some(random, make):
    return [make(random) for _ in range(random.randrange(4))]


def untyped(random, depth=2):
    if depth and random.random() < 0.5:
        items = some(random, lambda _: untyped(random, depth - 1))
        return items if random.random() < 0.5 else {text(random): item for item in items}
    return random.choice([text(random), real(random), random.randrange(99), True])


HASHABLE = [
    Kind(str, text),
    Kind(int, lambda random: random.choice([0, -1, 404, 2**63 - 1, random.randrange(2**40)])),
    Kind(UUID, lambda random: UUID(int=random.getrandbits(128))),
    Kind(date, lambda random: instant(random).date()),
    Kind(Suit, lambda random: random.choice(list(Suit))),
]
SCALARS = [
    *HASHABLE,
    Kind(float, real),
    Kind(bool, lambda random: random.random() < 0.5),
    Kind(bytes, lambda random: random.randbytes(random.randrange(4))),
    Kind(Decimal, lambda random: Decimal(random.randrange(-50, 50) * 10).scaleb(random.randrange(-3, 3))),
    Kind(datetime, instant),
    Kind(time, lambda random: instant(random).time()),
    Kind(timedelta, lambda random: timedelta(microseconds=random.randrange(-(10**12), 10**12))),
    Kind(Literal["on", "off"], lambda random: random.choice(["on", "off"])),
    Kind(Any, untyped),
    Kind(Card, lambda random: Card(cardHolder=text(random), balance=real(random), pin=text(random))),
]


def around(inner, key):
    """Every kind of container, around `inner`."""
    item, make = inner
    maxlens = [None] if "Card" in str(item) else [None, 5]  # pydantic reads no maxlen.

    def optional(random):
        return random.choice([None, make(random)])

    return [
        Kind(list[item], lambda random: some(random, make)),
        Kind(tuple[item, ...], lambda random: tuple(some(random, make))),
        Kind(tuple[key.type, item | None], lambda random: (key.make(random), optional(random))),
        Kind(dict[key.type, item], lambda random: {key.make(random): each for each in some(random, make)}),
        Kind(deque[item], lambda random: deque(some(random, make), random.choice(maxlens))),
        Kind(set[key.type], lambda random: set(some(random, key.make))),
        Kind(frozenset[key.type], lambda random: frozenset(some(random, key.make))),
        Kind(Counter[key.type], lambda random: Counter(some(random, key.make))),
        Kind(InStruct[item], lambda random: InStruct(make(random))),
        Kind(InDataclass[item], lambda random: InDataclass(make(random))),
        Kind(InTuple[item], lambda random: InTuple(make(random))),
        Kind(InDict[item], lambda random: InDict(held=make(random))),
    ]


def kinds(random):
    """Each scalar, each container around a scalar, and some containers around those."""
    count = len(around(SCALARS[0], SCALARS[0]))
    flat = [around(random.choice(SCALARS), random.choice(HASHABLE))[number] for number in range(count)]
    nested = [random.choice(around(inner, random.choice(HASHABLE))) for inner in flat]
    return [*SCALARS, *flat, *nested]


def misfit(random):
    """A type with a value that JSON cannot hold as that type."""
    extreme = random.choice([math.inf, -math.inf, math.nan])
    inner = random.choice(
        [
            Kind(float, lambda _: extreme),
            Kind(Any, lambda _: [extreme]),
            Kind(int, lambda _: 0.5),
            Kind(dict, lambda _: {404: 1}),
            Kind(Counter, lambda _: Counter([404])),
            Kind(list[float | None], lambda _: [extreme]),
            Kind(Card, lambda _: Card(cardHolder="", balance=extreme, pin="")),
        ]
    )
    return random.choice([inner, *around(inner, HASHABLE[0])[-4:]])


def described(value):
    """The value with the class of each part, so that equal descriptions mean more than `==` does."""
    if isinstance(value, msgspec.Struct) or dataclasses.is_dataclass(value):
        return type(value), described(value.held)
    if isinstance(value, dict):
        return type(value), {key: described(held) for key, held in value.items()}
    if isinstance(value, list | tuple | deque):
        return type(value), getattr(value, "maxlen", None), [described(each) for each in value]
    return type(value), value
