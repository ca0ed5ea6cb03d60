"""`group_by` on a table."""

import asyncio
from dataclasses import dataclass
from decimal import Decimal

import pytest

from asyncstreams import AsyncStreamsError, RecordError, Topology, Tumbling
from asyncstreams.testing import Harness


@dataclass
class Account:
    region: str | None
    cents: int


def region(account: Account) -> str | None:
    return account.region


def add(total: int, account: Account) -> int:
    return total + account.cents


def subtract(total: int, account: Account) -> int:
    return total - account.cents


def balances(group=region, **settings):
    topology = Topology("t", **settings)
    regions = topology.table("accounts", value=Account).group_by(group, name="regions")
    return topology, regions, regions.aggregate(int, add, subtract, name="balances")


def written(harness, topic):
    return [(record.key, record.value) for record in harness.read(topic)]


async def test_a_row_enters_changes_moves_and_leaves():
    topology, regions, totals = balances()
    totals.changes().sink("totals")
    regions.count(name="counts").changes().sink("counts")
    steps = [
        ("a", Account("north", 5), {"north": (5, 1)}),
        ("b", Account("north", -5), {"north": (0, 2)}),
        ("a", Account("north", 7), {"north": (2, 2)}),
        ("a", Account("south", 8), {"north": (-5, 1), "south": (8, 1)}),
        ("b", Account(None, 1), {"north": (None, None)}),
        ("b", None, {}),
        ("a", None, {"south": (None, None)}),
        ("a", None, {}),
    ]
    async with Harness(topology, partitions=2) as harness:
        seen = 0
        for key, account, changes in steps:
            await harness.send("accounts", account, key)
            for at, topic in enumerate(("totals", "counts")):
                assert sorted(written(harness, topic)[seen:]) == [(name, each[at]) for name, each in changes.items()]
            seen += len(changes)


async def test_equal_keys_are_one_group():
    topology = Topology("t")
    prices = topology.table("prices", value=str).group_by(Decimal, name="by-price").count(name="counts")
    async with Harness(topology, partitions=3) as harness:
        await harness.send("prices", "2.5", "a")
        await harness.send("prices", "2.50", "b")
        assert await harness.get(prices, Decimal("2.500")) == 2


async def test_a_replay_mends_a_group_that_seemed_empty_without_its_dead_letter():
    refused = {12}

    def check(total):
        if total in refused:
            raise ValueError

    topology, _, totals = balances(dead_letter="letters")
    totals.changes().for_each(check)
    async with Harness(topology) as harness:
        await harness.send("accounts", Account("north", 5), "a")
        await harness.send("accounts", Account("north", 7), "b")
        await harness.send("accounts", None, "b")
        assert await harness.get(totals, "north") is None
        assert [row async for row in harness.scan(totals)] == []
        refused.clear()
        assert await harness.replay() == 1
        assert await harness.get(totals, "north") == 5
        assert [row async for row in harness.scan(totals)] == [("north", 5)]


async def test_a_change_of_a_group_is_never_skipped():
    topology, _, totals = balances()
    totals.changes().map(lambda total: 1 // total, on_error="skip")
    async with Harness(topology) as harness:
        with pytest.raises(RecordError, match="would stay wrong without it"):
            await harness.send("accounts", Account("north", 0), "a")


async def test_a_row_leaves_the_group_that_it_entered_under_an_earlier_deploy(deploy):
    def shouted(account: Account) -> str:
        return account.region.upper()

    async with deploy(balances()[0]) as harness:
        await harness.send("accounts", Account("north", 5), "a")
    topology, _, totals = balances(shouted)
    async with deploy(topology) as harness:
        await harness.send("accounts", Account("north", 6), "a")
        assert (await harness.get(totals, "north"), await harness.get(totals, "NORTH")) == (None, 6)


async def test_a_grouping_that_is_added_later_says_so_and_subtracts_only_what_it_has_added(deploy, caplog):
    earlier = Topology("t")
    earlier.table("accounts", value=Account)
    async with deploy(earlier) as harness:
        await harness.send("accounts", Account("north", 5), "a")
        await harness.send("accounts", Account("north", 100), "b")
    topology, _, totals = balances()
    async with deploy(topology) as harness:
        await harness.send("accounts", Account("north", 6), "a")
        await harness.send("accounts", None, "b")
        assert await harness.get(totals, "north") == 6
    async with deploy(topology):
        assert caplog.text.count("regions is new, and accounts has been deployed before") == 1


async def test_a_deploy_cannot_add_a_total_to_groups_that_have_members(deploy):
    async with deploy(balances()[0]):
        pass
    topology, regions, _ = balances()
    regions.count(name="counts")
    with pytest.raises(AsyncStreamsError, match="needs a grouping of accounts for balances and counts"):
        async with deploy(topology):
            pass


async def test_a_table_joins_the_totals_of_its_own_rows():
    topology = Topology("t")
    bosses = topology.table("bosses", value=str)
    reports = bosses.group_by(str, name="teams").count(name="reports")
    staff = bosses.left_join(reports, name="staff")
    async with Harness(topology, partitions=2) as harness:
        for name, boss in [("ann", "board"), ("bob", "ann"), ("cy", "ann"), ("cy", "bob"), ("di", "bob"), ("di", None)]:
            await harness.send("bosses", boss, name)
        found = [await harness.get(staff, name) for name in ("ann", "bob", "cy", "di")]
        assert found == [("board", 1), ("ann", 1), ("bob", None), None]


async def test_a_grouping_that_has_missed_a_deploy_cannot_come_back(deploy):
    async with deploy(balances()[0]) as harness:
        await harness.send("accounts", Account("north", 5), "a")
    earlier = Topology("t")
    earlier.table("accounts", value=Account)
    async with deploy(earlier) as harness:
        await harness.send("accounts", Account("north", 100), "a")
    with pytest.raises(AsyncStreamsError, match=r"A deploy without group_by\(regions\) has run"):
        async with deploy(balances()[0]):
            pass


async def test_a_grouping_may_come_back_together_with_its_table(deploy):
    async with deploy(balances()[0]) as harness:
        await harness.send("accounts", Account("north", 5), "a")
    other = Topology("t")
    other.table("other", value=int)
    async with deploy(other):
        pass
    topology, _, totals = balances()
    async with deploy(topology) as harness:
        await harness.send("accounts", Account("north", 6), "a")
        assert await harness.get(totals, "north") == 6


async def test_a_replay_mends_a_group_although_a_window_after_it_has_closed():
    refused = {12}

    def check(total):
        if total in refused:
            raise ValueError

    topology, _, totals = balances(dead_letter="letters")
    totals.changes().for_each(check).window(Tumbling(60)).count(name="changes").final().sink("out")
    async with Harness(topology) as harness:
        for key, cents, minute in (("a", 5, 0), ("b", 7, 0), ("c", 1, 10)):
            await harness.send("accounts", Account("north", cents), key, timestamp=1_700_000_000_000 + 60_000 * minute)
        await harness.advance(5)
        refused.clear()
        await harness.replay()
        assert await harness.get(totals, "north") == 13


@pytest.mark.parametrize("last", [13, 7, None])
async def test_a_replay_puts_no_old_row_into_a_join_with_a_later_table(last):
    refused = {13}

    def check(pair):
        if pair and pair[0] in refused:
            raise ValueError

    topology = Topology("t", dead_letter="letters")
    numbers = topology.table("numbers", value=int)
    counts = numbers.group_by(lambda _: "b", name="all", key=str).count(name="counts")
    pairs = numbers.left_join(counts, name="pairs")
    pairs.changes().for_each(check)
    async with Harness(topology) as harness:
        for number in dict.fromkeys((1, 13, last)):
            await harness.send("numbers", number, "a")
        refused.clear()
        assert await harness.replay() == 1
        assert await harness.get(pairs, "a") == (last and (last, None))


async def test_a_deletion_reaches_a_join_with_a_later_table_through_a_crash():
    async def slowly(pair):
        await asyncio.sleep(10)

    topology = Topology("t")
    numbers = topology.table("numbers", value=int)
    pairs = numbers.left_join(numbers.group_by(lambda _: "b", name="all", key=str).count(name="counts"), name="pairs")
    pairs.changes().for_each(slowly)
    async with Harness(topology) as harness:
        for number in (1, None):
            await harness.send("numbers", number, "a", wait=False)
        await harness.advance(15)
        assert await harness.get(pairs, "a") == (1, None)
        await harness.restart(crash=True)
        await harness.advance(15)
        assert await harness.get(pairs, "a") is None
