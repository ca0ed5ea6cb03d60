"""Keys and values of every awkward kind, and what stopping on one looks like."""

import asyncio
import traceback
from dataclasses import dataclass

import pytest

from asyncstreams import RecordError, Topology
from asyncstreams.testing import Harness

KEYS = [None, b"", b"\xff\xfe"]


@dataclass
class Order:
    amount: int


async def keys_seen(kind):
    seen = []
    topology = Topology("app", dead_letter="dead")
    topology.source("in", key=kind).records().for_each(lambda record: seen.append(record.key))
    async with Harness(topology) as harness:
        for key in KEYS:
            await harness.send("in", 1, key=key)
        return seen, {letter.record.key: letter.error for letter in harness.dead_letters}


@pytest.mark.parametrize(
    ("kind", "accepted", "refused"),
    [
        (bytes | None, KEYS, []),
        (bytes, KEYS[1:], [None]),
        (str | None, [None, ""], KEYS[2:]),
        (str, [""], [None, KEYS[2]]),
    ],
)
async def test_keys_are_handled_as_their_type_says(kind, accepted, refused):
    seen, errors = await keys_seen(kind)
    assert (seen, list(errors)) == (accepted, refused)
    assert all("| None" in error for key, error in errors.items() if key is None)


async def test_a_topology_that_reads_no_key_takes_any_and_warns_once_of_nulls(caplog):
    topology = Topology("app")
    topology.source("in", key=int).sink("out")
    async with Harness(topology) as harness:
        for key in KEYS * 2:
            await harness.send("in", 1, key=key)
            await harness.advance(60)
        assert [record.key for record in harness.read("out", key=bytes)] == KEYS * 2
    assert caplog.text.count("null key") == 1


async def test_an_empty_key_has_an_order():
    async def wait(seconds):
        await asyncio.sleep(seconds)
        return seconds

    topology = Topology("app")
    topology.source("in", value=int).map(wait).sink("out")
    async with Harness(topology) as harness:
        await harness.send("in", 5, key="")
        await harness.send("in", 1, key="")
        await harness.advance(6)
        assert [record.value for record in harness.read("out")] == [5, 1]


BAD_VALUES = [b"", b"null", b'{"amount":', b"[" * 100_000, b'{"amount":"many"}']


async def test_a_tombstone_is_told_from_every_bad_value():
    seen = []
    topology = Topology("app", dead_letter="dead")
    topology.source("in", value=Order | None).for_each(seen.append)
    async with Harness(topology) as harness:
        for value in [None, *BAD_VALUES, Order(1)]:
            await harness.send("in", value, key="k")
        assert seen == [None, Order(1)]
        letters = [(each.step, each.record.offset, each.record.value) for each in harness.dead_letters]
        assert letters == [("source:in", offset, value) for offset, value in enumerate(BAD_VALUES, 1)]


@pytest.mark.parametrize("value", [None, *BAD_VALUES], ids=range(6))
async def test_a_value_that_cannot_be_decoded_stops_the_app_and_is_named(value):
    topology = Topology("app")
    topology.source("in", value=Order).sink("out")
    async with Harness(topology, partitions=2) as harness:
        await harness.send("in", Order(1), key="k", partition=1)
        with pytest.raises(RecordError, match="source:in failed on topic in, partition 1, offset 1, key 'k'"):
            await harness.send("in", value, key="k", partition=1)


async def test_a_failing_handler_stops_the_app_after_committing_what_finished():
    calls, broken = [], [True]

    async def charge(amount):
        calls.append(amount)
        await asyncio.sleep(2 if amount == 0 else 1)
        return 1 // amount if broken else amount

    topology = Topology("app", commit_interval=3600)
    topology.source("in", value=int).map(charge).sink("out")
    async with Harness(topology) as harness:
        for amount in range(4):
            await harness.send("in", amount, key=f"line\n{amount}")
        with pytest.raises(RecordError) as caught:
            await harness.advance(2)
        broken.clear()
        await harness.restart()
        await harness.advance(2)
    error = caught.value
    assert (error.step, error.topic, error.partition, error.offset, error.key) == ("charge", "in", 0, 0, b"line\n0")
    assert "\n" not in str(error)
    assert [frame.name for frame in traceback.extract_tb(error.__cause__.__traceback__)] == ["charge"]
    assert calls == [0, 1, 2, 3, 0]
