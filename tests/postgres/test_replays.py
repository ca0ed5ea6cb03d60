"""What a replayed dead letter does to a row of `upsert`."""

import pytest

from asyncstreams import Reject, Topology
from asyncstreams.postgres import Database
from asyncstreams.testing import Harness
from tests.postgres.rig import ONE_SERVER

pytestmark = ONE_SERVER

EPOCH = 1_700_000_000_000


def one_row(cents: int) -> str:
    return "k"


def add(total: int, cents: int) -> int:
    return total + cents


SHAPES = {
    "direct": lambda stream: stream,
    "key_by": lambda stream: stream.key_by(one_row, name="row").filter(bool).to_table(name="latest").changes(),
    "total": lambda stream: stream.aggregate(int, add, name="total").changes(),
    "total behind a key_by": lambda stream: stream.key_by(one_row, name="row").aggregate(int, add, name="t").changes(),
}


@pytest.mark.parametrize(
    ("shape", "letter", "times", "cents", "is_rejected"),
    [
        ("direct", 1, (1, 2), 2, False),
        ("direct", 1, (1, 1), 2, False),
        ("direct", 2, (1, 1), 2, False),
        ("direct", 1, (2, 1), 2, True),
        ("key_by", 1, (1, 2), 2, False),
        ("key_by", 2, (1, 2), 2, False),
        ("key_by", 1, (1, 1), 2, True),
        ("total", 1, (1, 2), 3, False),
        ("total behind a key_by", 1, (1, 2), 3, False),
    ],
)
async def test_the_newest_value_stands(url, sql, shape, letter, times, cents, is_rejected):
    """The values 1 and 2 are sent with these `times`, and `letter` is given up at first."""
    refused = {letter}

    def check(cents: int) -> int:
        if cents in refused:
            raise Reject("a bug")
        return cents

    await sql.execute("CREATE TABLE products (id text PRIMARY KEY, cents integer)")
    shop = Database(url)
    topology = Topology("app", resources=[shop], dead_letter="dead", commit_interval=0.005)
    rows = SHAPES[shape](topology.source("in", value=int).map(check)).map(lambda cents: {"cents": cents})
    rows.records().map_batch(shop.upsert("products", key="id"), wait=0)
    async with Harness(topology, clock="real") as harness:
        for value, time in enumerate(times, 1):
            await harness.send("in", value, key="k", timestamp=EPOCH + time)
        refused.clear()
        assert await harness.replay() == 1
        assert ["cannot tell" in each.error for each in harness.dead_letters[1:]] == [True] * is_rejected
    assert await sql.fetchval("SELECT cents FROM products") == cents
