import math
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from random import Random
from typing import NamedTuple
from uuid import UUID

import msgspec
import pydantic
import pytest

from asyncstreams import Reject, Topology, UsageError
from asyncstreams.postgres import Database, _upsert
from asyncstreams.testing import Harness
from tests.postgres.rig import ONE_SERVER, opened, record
from tests.support.checkers import Broken, History, Input
from tests.support.database_checkers import NewestRows

pytestmark = ONE_SERVER


@pytest.fixture
async def workers(url, sql):
    """The same step on two workers."""
    await sql.execute("CREATE TABLE products (id text PRIMARY KEY, cents integer CHECK (cents >= 0))")
    databases = Database(url), Database(url)
    steps = [database.upsert("products", key="id") for database in databases]
    async with opened(*databases):
        yield steps


async def products(sql):
    return dict(await sql.fetch("SELECT id, cents FROM products"))


def price(offset, cents, **facts):
    return record(offset, None if cents is None else {"cents": cents}, **facts)


async def wake_with_old_changes(workers, sql, seed):
    """Timestamps are in no order, and for odd seeds there are no offsets, as behind timers."""
    owner, woken = workers
    random = Random(seed)
    inputs = [Input(id, f"k{random.randrange(8)}") for id in range(60)]
    tombstones = {each.id for each in inputs if random.random() < 0.3}
    changes = [
        price(
            -1 if seed % 2 else each.id,
            None if each.id in tombstones else each.id,
            key=each.key,
            id=str(each.id),
            timestamp_ms=random.randrange(100),
        )
        for each in inputs
    ]
    for end in range(10, 61, 10):
        await owner(changes[end - 10 : end])
        start = random.randrange(end - 5)
        await woken(changes[start : start + 5])
        History(inputs[:end]).check(NewestRows(await products(sql), tombstones))


@pytest.mark.parametrize("seed", range(4))
async def test_a_worker_that_wakes_puts_back_no_older_row(workers, sql, seed):
    await wake_with_old_changes(workers, sql, seed)


async def test_the_checker_catches_a_plain_upsert(workers, sql, monkeypatch):
    monkeypatch.setattr(_upsert, "replaces", lambda *_: True)
    with pytest.raises(Broken, match="NewestRows"):
        await wake_with_old_changes(workers, sql, 0)


@pytest.mark.parametrize(
    ("first", "then", "cents"),
    [
        pytest.param([price(1, 1), price(2, None)], [price(1, 1)], None, id="a deleted row"),
        pytest.param([price(1, None), price(2, 2)], [price(1, None)], 2, id="an old tombstone"),
        pytest.param([price(2, 2)], [price(1, 1)], 2, id="a replayed dead letter"),
        pytest.param([price(1, 1), price(2, 2)], [price(3, 1, id="in-1")], 2, id="a late copy behind a key_by"),
        pytest.param([price(9, 9)], [price(0, 1, timestamp_ms=5)], 1, id="a topic that was made again"),
        pytest.param([price(1, 1), price(2, 2)], [price(1, 10), price(2, 20)], 20, id="a reset with new code"),
        pytest.param([price(1, 1)], [price(1, 1, topic="b"), price(1, 2)], 2, id="two inputs in another order"),
        pytest.param([price(1, 1), price(1, 2, topic="b")], [price(1, 1)], 2, id="an old change of another input"),
    ],
)
async def test_which_change_stands(workers, sql, first, then, cents):
    for write, changes in zip(workers, (first, then), strict=True):
        for change in changes:
            await write([change])
    assert (await products(sql)).get("k") == cents


@dataclass
class Plain:
    cents: int


class Packed(msgspec.Struct, rename={"cents": "c"}):
    cents: int


class Model(pydantic.BaseModel):
    cents: int


class Named(NamedTuple):
    cents: int


async def test_kinds_of_values(workers, sql):
    values = [Plain(0), Packed(1), Model(cents=2), Named(3), {"id": "own", "cents": 4}]
    await workers[0]([record(number, value, key=str(number)) for number, value in enumerate(values)])
    assert await products(sql) == {"0": 0, "1": 1, "2": 2, "3": 3, "own": 4}


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (price(1, -1), "products_cents_check"),
        (price(1, "many"), "invalid input"),
        (price(1, 1.5), "invalid input"),
        (price(1, object()), "no column takes"),
        (price(1, 1, key=None), "key column 'id'"),
        (price(1, 1, key="\0"), "Unicode"),
        (record(1, 5), "not int"),
        (record(1, {'cents") --': 1}), "has no column"),
    ],
)
async def test_bad_data_is_rejected(workers, sql, change, complaint):
    with pytest.raises(Reject, match=complaint):
        await workers[0]([price(0, 1, key="good"), change])
    assert await products(sql) == {}


async def test_cells_arrive_unchanged_and_are_never_cut_short(url, sql):
    cells = {
        "bigint": 2**62 + 1,
        "numeric": Decimal("0.10000000000000000001"),
        "float8": -math.inf,
        "bytea": b"\0\xff",
        "timestamptz": datetime(2026, 1, 2, 3, 4, 5, 6, UTC),
        "interval": timedelta(days=-1, microseconds=5),
        "uuid": UUID(int=5),
        "text[]": ["a,b", None, '"'],
        "varchar(3)": "abc",
        "boolean": False,
    }
    columns = ", ".join(f'"{kind}" {kind}' for kind in cells)
    await sql.execute(f"CREATE TABLE cells (id integer PRIMARY KEY, document jsonb, {columns})")
    write = (shop := Database(url)).upsert("cells", key="id")
    async with opened(shop):
        await write([record(1, cells | {"document": {"a": [1]}}, key="7")])
        with pytest.raises(Reject, match="too long"):
            await write([record(2, {"varchar(3)": "abcd"}, key="7")])
    assert dict(await sql.fetchrow("SELECT * FROM cells")) == cells | {"id": 7, "document": '{"a": [1]}'}


async def test_odd_names_and_a_key_of_two_columns(url, sql):
    table = '"a""; {b} $1"'
    await sql.execute(f'CREATE TABLE {table} ("Order" int, "x""y" text, "select" text, PRIMARY KEY ("Order", "x""y"))')
    shop, text = Database(url), "'); DROP TABLE entries; --"
    topology = Topology("app", resources=[shop])
    changes = topology.source("in", key=tuple[int, str], value=dict | None).records()
    changes.map_batch(shop.upsert('a"; {b} $1', key=("Order", 'x"y')), wait=0)
    async with Harness(topology, clock="real") as harness:
        for key, value in [((1, text), {"select": text}), ((2, "b"), {"select": ""}), ((2, "b"), None)]:
            await harness.send("in", value, key=key)
    assert [tuple(row) for row in await sql.fetch(f"SELECT * FROM {table}")] == [(1, text, text)]


@pytest.mark.parametrize(
    ("table", "key", "complaint"),
    [("Products", "id", "no table"), ("products", "sku", "'sku'"), ("products", "cents", "unique index")],
)
async def test_a_table_that_does_not_fit_is_no_fault_of_the_record(workers, url, table, key, complaint):
    async with opened(shop := Database(url)):
        with pytest.raises(UsageError, match=complaint):
            await shop.upsert(table, key=key)([record(1, {"id": "a", "cents": 1})])
