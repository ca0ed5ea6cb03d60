from collections import defaultdict
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from enum import Enum, StrEnum
from uuid import UUID

import pytest
from msgspec import Struct

from asyncstreams import AsyncStreamsError, Topology, UsageError
from asyncstreams._state import large_keys
from asyncstreams.testing import Harness
from tests.event_time.sending import send, values
from tests.event_time.trial import Trial, assert_serial, results, seeds, stored_rows


class Created(Struct):
    id: int


class Deleted(Struct):
    id: int


@dataclass
class Click:
    page: str
    trace: int = field(compare=False)


class Size(StrEnum):
    LARGE = "large"


class Level(Enum):
    HIGH = 2


NOON = datetime(2026, 1, 1, 12, tzinfo=UTC)
# The values of each group are equal, and differ from all others.
GROUPS = [
    [2, 2.0, Decimal("2.00")],
    [2.5, Decimal("2.50")],
    [0, -0.0, Decimal("0E+30"), False],
    [10**18, 1e18],
    [10**18 + 1],
    [-(10**30), Decimal("-1E+30")],
    [Decimal("1E+999999")],
    [0.1],
    [Decimal("0.1")],
    [float("inf"), Decimal("Infinity")],
    ["2"],
    [b"2", bytearray(b"2")],
    ["large", Size.LARGE],
    [Level.HIGH],
    [None],
    [NOON, NOON.astimezone(timezone(timedelta(hours=9)))],
    [NOON.replace(tzinfo=None)],
    [date(2026, 1, 1)],
    [UUID(int=1)],
    [str(UUID(int=1))],
    [{"id": 1, "n": [2]}, {"n": [2.0], "id": 1}],
    [{"id": 1}],
    [Created(1), Created(1)],
    [Deleted(1)],
    [Click("home", 1), Click("home", 2)],
    [{0, 8}, frozenset([8, 0])],
    [[0, 8]],
    [(0, 8)],
    [("list", [0, 8])],
]


def deduplicating(by=None, within=10, **settings):
    topology = Topology("app", **settings)
    topology.source("in", value=int).distinct(by, within=within, name="once").sink("out")
    return topology


@seeds(6)
@pytest.mark.parametrize("repartitions", [0, 1])
async def test_what_passes_is_what_passes_in_a_serial_run(repartitions, seed):
    trial = Trial("distinct", repartitions, seed)
    within, events = trial.random.randint(1, 30), trial.events(["left"], disorder=30)
    stream = trial.rekeyed(trial.source("left"), "by", lambda at: events[at].key, repartitions)
    trial.slowed(stream.distinct(lambda value: value % 3, within=within / 1000, name="once")).sink("out")
    harness = await trial.run(events)

    last, expected = {}, defaultdict(list)
    for event in trial.stamped(events, "left"):
        if event.stamp - last.get((event.key, event.value % 3), -within) >= within:
            expected[event.key].append(event.value)
        last[event.key, event.value % 3] = event.stamp
    assert_serial(expected, results(harness, "out", int, lambda record: record.value))
    assert stored_rows(harness) == 0


@seeds(6)
async def test_partitions_that_are_far_apart_hide_only_what_is_near(seed):
    trial = Trial("gathered", seed)
    within, events = trial.random.randint(1, 6), trial.events(["left"], disorder=0)
    stream = trial.rekeyed(trial.source("left"), "by", lambda _: "all", 1)
    stream.map(int).sink("order")
    stream.distinct(lambda value: value % 2, within=within / 1000, name="once").sink("out")
    harness = await trial.run(events)

    arrived = [events[record.value] for record in harness.read("order", int)]
    assert len(arrived) == len(events)
    assert values(harness, "out") == [
        event.value
        for at, event in enumerate(arrived)
        if not any(each.value % 2 == event.value % 2 and abs(each.time - event.time) < within for each in arrived[:at])
    ]


async def test_equal_values_are_one_and_no_others_are():
    members = [(number, value) for number, group in enumerate(GROUPS) for value in group]
    async with Harness(deduplicating(lambda at: members[at][1])) as harness:
        for at in range(len(members)):
            await harness.send("in", at, "a", wait=False)
        await harness.advance()
        assert [members[at][0] for at in values(harness, "out")] == list(range(len(GROUPS)))


async def test_a_duplicate_is_a_sighting_too_and_keys_are_apart():
    async with Harness(deduplicating(), start=10**6) as harness:
        await send(harness, "in", ("a", 1, 7), ("b", 1, 7), ("a", 10.999, 7), ("a", 20.998, 7), ("a", 30.998, 7))
        assert [(each.key, each.timestamp_ms) for each in harness.read("out")] == [
            ("a", 1000),
            ("b", 1000),
            ("a", 30_998),
        ]


async def test_a_key_has_more_members_than_one_value_could_hold():
    topology = Topology("app", cache_bytes=10_000)
    members = topology.source("in", value=int).flat_map(range).distinct(within=3600, name="once")
    total = members.count(name="total")
    async with Harness(topology) as harness:
        await harness.send("in", 30_000, "a")
        await harness.restart(crash=True)
        await harness.send("in", 30_001, "a")
        assert await harness.get(total, "a") == 30_001


async def test_a_record_that_became_a_dead_letter_was_not_seen():
    divisors = [1, 0]
    topology = Topology("app", dead_letter="dead")
    topology.source("in", value=int).distinct(within=60, name="once").map(lambda n: n // divisors.pop()).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 5, "a")
        assert await harness.replay() == 1
        await harness.send("in", 5, "a")
        assert values(harness, "out") == [5]


async def test_what_cannot_be_compared_or_kept_fails_its_record(monkeypatch):
    monkeypatch.setattr(large_keys, "LEAST_ALLOWANCE", 1400)
    async with Harness(deduplicating(lambda n: n or object(), cache_bytes=1, dead_letter="dead")) as harness:
        for value in (0, 1, 2, 3):
            await harness.send("in", value, "a", timestamp=harness.now)
        strange, surplus = harness.dead_letters
        assert "cannot compare a object. Give it by=" in strange.error
        assert "2 entries in once" in surplus.error


async def test_a_deploy_cannot_change_within(deploy):
    async with deploy(deduplicating()) as harness:
        await harness.send("in", 1, "a")
    with pytest.raises(AsyncStreamsError, match="holds a distinct within=10000"):
        async with deploy(deduplicating(within=20)):
            pass


def test_bad_arguments_are_refused():
    with pytest.raises(UsageError, match="by= of once must be a plain function"):
        deduplicating("id")
    with pytest.raises(UsageError, match="within= of once must be more than 0"):
        deduplicating(within=0)
