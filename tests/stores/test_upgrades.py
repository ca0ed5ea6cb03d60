"""`upgrade=`: totals that were numbers become `Money` in every kind of state."""

import json

import pytest
from msgspec import Struct

from asyncstreams import MapStore, RecordError, Session, Store, Topology, Tumbling, UsageError
from tests.event_time.sending import send, values


class Money(Struct):
    cents: int = 0

    def __add__(self, other):
        return Money(self.cents + cents(other))

    def __sub__(self, other):
        return Money(self.cents - cents(other))


def cents(total):
    return total.cents if isinstance(total, Money) else total


def from_number(old: bytes) -> Money:
    return Money(json.loads(old))


def plus(total, value):
    return total + value


def minus(total, value):
    return total - value


def in_store(stream, kind, **upgrade):
    store = Store("kept", kind, **upgrade)

    def add(record, ctx):
        try:
            total = ctx.state(store).get(kind())
        except Exception:  # That must not start the key afresh.
            total = kind()
        ctx.state(store).set(total + record.value)
        ctx.emit(total + record.value)

    return stream.process(add, [store])


def in_map(stream, kind, **upgrade):
    store = MapStore("kept", str, kind, **upgrade)

    def add(record, ctx):
        try:
            total = dict(ctx.state(store).items()).get("all", kind())
        except Exception:
            total = kind()
        ctx.state(store).set("all", total + record.value)
        ctx.emit(ctx.state(store).get("all"))

    return stream.process(add, [store])


def aggregated(stream, kind, **upgrade):
    return stream.aggregate(kind, plus, name="kept", value=kind, **upgrade).changes()


def reduced(stream, kind, **upgrade):
    return stream.map(kind).reduce(plus, name="kept", value=kind, **upgrade).changes()


def in_windows(stream, kind, **upgrade):
    totals = stream.window(Tumbling(60)).aggregate(kind, plus, name="kept", value=kind, **upgrade)
    return totals.changes().map(lambda window: window.value)


def in_sessions(stream, kind, **upgrade):
    totals = stream.map(kind).window(Session(60)).reduce(plus, name="kept", value=kind, **upgrade)
    return totals.changes().map(lambda window: window.value)


def in_groups(stream, kind, **upgrade):
    rows = stream.aggregate(int, plus, name="rows", value=int)
    groups = rows.group_by(lambda _: "ada", name="groups", key=str)
    return groups.aggregate(kind, plus, minus, name="kept", value=kind, **upgrade).changes()


every_state = pytest.mark.parametrize(
    "keep", [in_store, in_map, aggregated, reduced, in_windows, in_sessions, in_groups]
)


def summing(keep, kind, **upgrade):
    topology = Topology("app", dead_letter="dead")
    keep(topology.source("in", value=int), kind, **upgrade).map(cents).sink("out")
    return topology


@every_state
async def test_a_failing_upgrade_stops_the_app_and_a_mended_one_goes_on(deploy, keep):
    calls = []

    def counted(old):
        calls.append(old)
        return from_number(old)

    async with deploy(summing(keep, int)) as harness:
        await send(harness, "in", ("ada", 5))
    with pytest.raises(RecordError, match=r"key 'ada'.* in kept is no Money, and its upgrade= failed.*TypeError"):
        async with deploy(summing(keep, Money, upgrade=lambda old: json.loads(old)["cents"])) as harness:
            await send(harness, "in", ("ada", 6))
    async with deploy(summing(keep, Money, upgrade=counted)) as harness:
        await send(harness, "in", ("ada", 7))
        assert values(harness, "out") == [5, 11, 18]
        assert harness.dead_letters == []
    assert calls == [b"5"]


@pytest.mark.parametrize("upgrade", [json.loads, lambda _: None])
async def test_an_upgrade_must_give_the_present_type(deploy, upgrade):
    async with deploy(summing(in_store, int)) as harness:
        await send(harness, "in", ("ada", 5))
    with pytest.raises(RecordError, match="upgrade= failed"):
        async with deploy(summing(in_store, Money, upgrade=upgrade)) as harness:
            await send(harness, "in", ("ada", 6))


async def test_whatever_reads_a_total_sees_it_upgraded(deploy):
    def joining(kind, **upgrade):
        topology = Topology("app")
        totals = topology.source("in", value=int).aggregate(kind, plus, name="kept", value=kind, **upgrade)
        topology.source("asks", value=int).join(totals).sink("answers")
        return topology, totals, totals.join(totals.filter(bool, name="some"), name="pairs")

    async with deploy(joining(int)[0]) as harness:
        await send(harness, "in", ("ada", 5))
    topology, totals, pairs = joining(Money, upgrade=from_number)
    async with deploy(topology) as harness:
        await send(harness, "asks", ("ada", 6))
        assert values(harness, "answers") == [[6, {"cents": 5}]]
        assert await harness.get(totals, "ada") == Money(5)
        assert await harness.get(pairs, "ada") == (Money(5), Money(5))


@every_state
def test_an_upgrade_is_a_plain_function(keep):
    async def waits(old):
        return from_number(old)

    with pytest.raises(UsageError, match="upgrade= of kept must be a plain function"):
        summing(keep, Money, upgrade=waits)
