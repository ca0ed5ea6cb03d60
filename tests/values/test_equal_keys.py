"""Equal keys are one key, or the app says that they are not."""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal
from typing import Annotated, Any
from uuid import UUID

import msgspec
import pydantic
import pytest

from asyncstreams import Topology, UsageError
from asyncstreams._formats import manifest
from asyncstreams.serdes import Json, Long, MsgPack, Uuid
from asyncstreams.testing import Harness
from tests.values.driving import errors, redeploy, values, warnings


@dataclass(frozen=True)
class Customer:
    id: int
    region: str = "eu"


@dataclass(frozen=True)
class Price:
    amount: Decimal


class Account(pydantic.BaseModel):
    token: pydantic.SecretStr


class Shelf(pydantic.BaseModel):
    number: int = pydantic.Field(0, serialization_alias="shelfNumber")


NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
PRICES = [Decimal("2.50"), Decimal("2.5")]
EQUAL = [
    (Decimal, *PRICES),
    (Decimal, Decimal("1E+2"), Decimal("100.0")),
    (Price, *map(Price, PRICES)),
    (Customer, Customer(7), msgspec.json.decode(b'{"region":"eu","id":7}', type=Customer)),
    (dict[str, str], {"zone": "north", "tier": "gold"}, {"tier": "gold", "zone": "north"}),
    (Annotated[dict[int, int], MsgPack], {2: 0, 1: 0}, {1: 0, 2: 0}),
    (frozenset[int], frozenset([0, 8]), frozenset([8, 0])),
    (tuple[str, float], ("a", 0), ("a", -0.0)),
    (Any, 1.0, 1),
    (datetime, NOON.astimezone(timezone(timedelta(hours=2))), NOON),
]


def counting(kind, keys, step="by-group", total="sizes"):
    topology = Topology("t", dead_letter="dead")
    table = topology.source("in", value=int).key_by(keys.__getitem__, key=kind, name=step).count(name=total)
    table.changes().sink("out")
    return topology, table


def counts(harness):
    return [record.value for record in harness.read("out", key=bytes)]


@pytest.mark.parametrize(("kind", "one", "same"), EQUAL)
async def test_key_by_counts_equal_keys_together(kind, one, same, caplog):
    topology, table = counting(kind, [one, same])
    async with Harness(topology, partitions=3) as harness:
        for number in (0, 1):
            await harness.send("in", number, key="k")
        assert counts(harness) == [1, 2]
        assert await harness.get(table, one) == await harness.get(table, same) == 2
    assert warnings(caplog, "") == []


@pytest.mark.parametrize(
    ("kind", "key", "data"),
    [
        (list[Decimal], [Decimal("2.50"), Decimal("1E+2"), Decimal("-0.0")], b'["2.5","100","0"]'),
        (dict[str, Any], {"b": 1.0, "a": 0.5}, b'{"a":0.5,"b":1}'),
        (tuple[float, frozenset[int]], (2, frozenset([10, 9])), b"[2.0,[9,10]]"),
        (datetime, NOON.astimezone(timezone(timedelta(hours=2))), b'"2026-01-01T12:00:00Z"'),
    ],
)
async def test_the_canonical_form_never_changes(kind, key, data):
    async with Harness(counting(kind, [key])[0]) as harness:
        await harness.send("in", 0, key="k")
        assert [record.key for record in harness.read("out", key=bytes)] == [data]


async def test_keys_that_were_stored_before_stay_where_they_are(monkeypatch, caplog):
    topology, table = counting(Decimal, PRICES)
    monkeypatch.setattr("asyncstreams._topics.internal.canonical_topics", lambda *_: set())  # As the first release.
    async with Harness(topology) as harness:
        await harness.send("in", 0, key="k")
        monkeypatch.undo()
        for step in ("by-group", "renamed"):
            caplog.clear()
            await redeploy(harness, counting(Decimal, PRICES, step)[0])
            for _ in range(2):
                await harness.send("in", 0, key="k")
            assert len(warnings(caplog, "in one form")) == 1
        assert counts(harness) == [1, 2, 3, 4, 5]
        assert await harness.get(table, Decimal("2.50")) == 5

        await redeploy(harness, counting(Decimal, PRICES, "anew", "new-sizes")[0])
        for number in (0, 1):
            await harness.send("in", number, key="k")
        assert counts(harness)[5:] == [1, 2]


async def test_a_stage_keeps_its_canonical_keys_through_deploys():
    async with Harness(counting(Decimal, PRICES)[0]) as harness:
        await harness.send("in", 0, key="k")
        await redeploy(harness, counting(Decimal, PRICES, "renamed")[0])
        await harness.send("in", 0, key="k")
        assert counts(harness) == [1, 2]
        entries = manifest.decode(harness.read("t.manifest", bytes)[-1].value)
        assert entries["t.renamed.repartition"].token.startswith("canonical-")


async def test_key_by_keeps_the_form_that_a_joined_table_may_have():
    topology = Topology("t")
    priced = topology.source("in", value=Decimal).key_by(lambda price: price, key=Decimal, name="by-price")
    priced.join(topology.table("bands", key=Decimal, value=str)).sink("out")
    async with Harness(topology, partitions=3) as harness:
        await harness.send("bands", "cheap", key=b'"2.50"')
        await harness.send("in", Decimal("2.50"), key="k")
        await harness.advance(5)
        assert values(harness) == [["2.50", "cheap"]]


@pytest.mark.parametrize(
    ("kind", "key", "message"),
    [(Account, Account(token="a"), "masked"), (tuple[float], (float("inf"),), "cannot hold inf")],
)
async def test_a_key_whose_bytes_would_stand_for_others_too_is_refused(kind, key, message):
    async with Harness(counting(kind, [key])[0]) as harness:
        await harness.send("in", 0, key="k")
        assert counts(harness) == []
        assert message in errors(harness)[0]


async def test_a_key_of_another_type_than_declared_goes_on_working_with_one_warning(caplog):
    async with Harness(counting(int, ["a"])[0]) as harness:
        for _ in range(2):
            await harness.send("in", 0, key="k")
        assert counts(harness) == [1, 2]
    assert len(warnings(caplog, "The key of by-group does not fit")) == 1


async def test_keys_that_differ_only_in_what_is_not_read_back_stay_apart(caplog):
    async with Harness(counting(Shelf, [Shelf(number=1), Shelf(number=2)])[0]) as harness:
        for number in (0, 1, 0):
            await harness.send("in", number, key="k")
        assert counts(harness) == [1, 1, 2]
    assert len(warnings(caplog, "aliases")) == 1


async def test_a_global_table_goes_by_what_its_keys_mean():
    topology = Topology("t")
    customers = topology.global_table("customers", key=Customer, value=str)
    topology.source("in", value=int).left_join(customers, on=Customer).sink("out")
    topology.source("keyed", key=Customer).left_join(customers).sink("by-key")
    async with Harness(topology) as harness:
        rows = [(b'{"id": 7}', "old"), (b'{"region":"eu","id":7}', "older"), (b'{"id": 7}', "Ada")]
        rows += [(b'{"id":8}', "Bo"), (b'{"id": 8}', None), (b"no JSON", "Cy")]
        for key, name in rows:
            await harness.send("customers", name, key=key, wait=False)
        await harness.advance()
        for number in (7, 8):
            await harness.send("in", number, key="k")
        for key in (b'{ "id":7 }', b"no JSON"):
            await harness.send("keyed", 0, key=key)
        assert values(harness) == [[7, "Ada"], [8, None]]
        assert values(harness, "by-key") == [[0, "Ada"], [0, "Cy"]]
        assert await harness.get(customers, Customer(7)) == "Ada"


async def test_a_global_table_matches_keys_of_another_codec():
    topology = Topology("t")
    customers = topology.global_table("customers", key=Annotated[int, Long], value=str)
    topology.source("in", key=int).join(customers).sink("out")
    async with Harness(topology) as harness:
        await harness.send("customers", "Ada", key=12345678)
        await harness.send("in", 0, key=12345678)
        assert values(harness) == [[0, "Ada"]]


async def test_a_lookup_by_a_key_of_the_wrong_type_is_warned_of(caplog):
    topology = Topology("t")
    topology.source("in").join(topology.global_table("customers", key=int), on=str).sink("out")
    async with Harness(topology) as harness:
        for number in (7, 8):
            await harness.send("in", number, key="k")
    assert len(warnings(caplog, "a key that is no int")) == 1


async def start(topology):
    async with Harness(topology):
        pass


def meeting(how, left, right):
    topology = Topology("t")
    stream = topology.source("left", key=left, value=int)
    if how == "table":
        stream.join(topology.table("right", key=right))
    elif how == "stream":
        stream.join(topology.source("right", key=right, value=int), within=1, name="pairs").count(name="n")
    else:
        stream.merge(topology.source("right", key=right, value=int)).count(name="n")
    return topology


@pytest.mark.parametrize("how", ["table", "stream", "merge"])
@pytest.mark.parametrize(
    ("left", "right", "verdict"),
    [
        (int, Annotated[int, Long], "never"),
        (UUID, Annotated[UUID, Uuid], "never"),
        (str, Annotated[int, Long], "doubtful"),
        (int, Customer, "doubtful"),
        (int, Annotated[int | None, Json], "alike"),
        (str, int, "alike"),
        (bytes, Customer, "alike"),
    ],
)
async def test_sides_whose_keys_are_written_differently_are_refused_or_warned_of(how, left, right, verdict, caplog):
    topology = meeting(how, left, right)
    if verdict == "never" and how != "merge":
        with pytest.raises(UsageError, match=r"can never match.*key_by"):
            await start(topology)
    else:
        await start(topology)
        assert len(warnings(caplog, "bytes are the same")) == (verdict != "alike")


@pytest.mark.parametrize(("key", "expected"), [(b'{"id": 7, "region": "eu"}', 1), (b'{"id":7,"region":"eu"}', 0)])
async def test_state_by_another_producers_form_of_a_key_is_warned_of(key, expected, caplog):
    topology = Topology("t")
    topology.source("in", key=Customer).count(name="n").changes().sink("out")
    async with Harness(topology) as harness:
        for _ in range(2):
            await harness.send("in", 0, key=key)
        assert counts(harness) == [1, 2]
    assert len(warnings(caplog, "Put a key_by after the source")) == expected
