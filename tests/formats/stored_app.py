"""An app that stores something of every kind, a day in its life, and a dump of all that it leaves behind.

The morning ends in an outage: records are stuck before and behind a repartition, parked, and dead-lettered.
In the afternoon the outage is over and time runs on until every window has closed.
"""

import asyncio
import sqlite3
from contextlib import closing
from operator import add
from types import SimpleNamespace

import msgspec
from msgspec import Struct

from asyncstreams import Context, Hopping, Retry, Session, Sliding, Store, Topology, Tumbling
from asyncstreams._broker.protocol import Committed, Partition
from asyncstreams._formats import rows
from asyncstreams.testing import Harness
from tests.formats.samples import NOON, raw, shown

GROUP = "shop"
MORNING = 60
spent = Store("spent", int)
recent = Store("recent", str, ttl=300)


class Order(Struct):
    amount: int
    city: str
    trouble: str = ""


def remember(record, ctx: Context[str]) -> None:
    ctx.state(spent).set(ctx.state(spent).get(0) + record.value.amount)
    ctx.emit(f"spent {ctx.state(spent).get()} after {ctx.state(recent).get()}")
    ctx.state(recent).set(record.value.city)
    ctx.schedule("nudge", after=100)
    ctx.schedule("survey", after=3600, clock="wall")


def remind(timer, ctx: Context[str]) -> None:
    ctx.emit(f"{timer.name} at {timer.due:%H:%M:%S}")


def amount(order: Order) -> int:
    return order.amount


def with_id(record):
    return [record.value, record.id]


def build(world):
    async def check(order: Order) -> Order:
        if order.trouble in world.refused:
            raise ValueError(order.trouble)
        if order.trouble == "stuck":
            await world.mended.wait()
        return order

    async def ship(order: Order) -> Order:
        if order.trouble == "stuck later":
            await world.mended.wait()
        return order

    async def deliver(hook: str) -> str:
        if hook.startswith("down") and not world.mended.is_set():
            raise OSError("no route")
        return hook

    topology = Topology(GROUP, dead_letter="dead", buffer_records=24)
    orders = topology.source("orders", value=Order).map(check, retry=Retry(1))
    amounts = orders.map(amount)
    by_city = orders.key_by(lambda order: order.city, name="by-city", key=str).map(ship)
    outputs = {
        "notes": orders.process(remember, stores=[spent, recent], on_timer=remind, name="reminders"),
        "counts": orders.count(name="n").changes(),
        "hopping": amounts.window(Hopping(120, 60, grace=5)).aggregate(int, add, name="hop").final(),
        "sliding": amounts.window(Sliding(20)).aggregate(int, add, name="slide").final(),
        "sessions": amounts.window(Session(45)).aggregate(int, add, merge=add, name="visit").final(),
        "named": amounts.join(topology.table("customers", value=str)),
        "paid": amounts.outer_join(topology.source("payments", value=int), within=90, name="pay"),
        "taxed": by_city.map(amount).left_join(topology.table("taxes", value=int)),
        "tumbling": by_city.window(Tumbling(120)).count(name="tumble").final(),
        "delivered": topology.source("hooks", value=str, overflow="park").map(deliver, retry=Retry(None, jitter=0)),
    }
    for topic, stream in outputs.items():
        stream.records().map(with_id, name=f"{topic}-id").sink(topic)
    return topology, list(outputs)


class Day:
    """With `stored`, it begins where the morning ended."""

    build = staticmethod(build)

    def __init__(self, state_dir, stored=None):
        self.world = SimpleNamespace(mended=asyncio.Event(), refused={"bad", "worse"})
        topology, self.sinks = self.build(self.world)
        start = NOON + (1000 * MORNING if stored else 0)
        self.harness = Harness(topology, partitions=2, start=start, state_dir=state_dir)
        self.cluster = self.harness._cluster
        if stored:
            self._load(stored)

    async def morning(self):
        harness = self.harness
        for key in "ann", "bob", "cy":
            await harness.send("customers", key.title(), key=key, timestamp=NOON - 70_000)
        await harness.send("taxes", 7, key="oslo", timestamp=NOON - 70_000)
        await self._order(-65, "ann", Order(1, "oslo"))
        await self._order(-60, "bob", Order(2, "rome", "bad"))
        self.world.refused.remove("bad")
        await harness.replay()
        await self._order(-55, "cy", Order(4, "rome", "stuck later"))
        await self._order(-50, "ann", Order(8, "oslo"))
        await harness.send("payments", 8, key="ann", timestamp=NOON - 49_000)
        await self._order(-45, "ann", Order(16, "rome", "stuck"))
        for second, key in enumerate(["bob", "cy", "dee", "eve", "ann", "dee"]):
            await self._order(-40 + 6 * second, key, Order(32 << second, "oslo"))
        await self._order(-5, "eve", Order(2048, "oslo", "worse"))
        await harness.send("taxes", 9, key="oslo", timestamp=NOON - 4000)
        for number in range(30):
            await harness.send("hooks", f"down {number}", key="down", headers={"n": str(number)}, partition=0)
        await harness.send("hooks", "up", key="up", partition=0)
        await harness.advance(MORNING)

    async def afternoon(self):
        harness = self.harness
        self.world.mended.set()
        self.world.refused.clear()
        await harness.advance(40)
        self.replayed = await harness.replay()
        await self._order(10, "ann", Order(4096, "oslo"))
        await harness.send("payments", 32, key="bob", timestamp=NOON + 20_000)
        await harness.advance(7200)
        for partition in 0, 1:
            await harness.send("orders", Order(0, "oslo"), key=f"last {partition}", partition=partition)
        await harness.advance(1)

    def outputs(self):
        """For each sink and key, the values with their ids, in order."""
        found = {topic: {} for topic in self.sinks}
        for topic in self.sinks:
            for record in self.harness.read(topic):
                found[topic].setdefault(record.key, []).append(record.value)
        return found

    def dump(self):
        cluster, topics = self.cluster, {}
        for topic, count in sorted(cluster.topics().items()):
            logs = [self._dump_log(Partition(topic, number)) for number in range(count)]
            topics[topic] = {"config": cluster.topic_config(topic), "partitions": logs}
        return topics

    async def _order(self, second, key, order):
        await self.harness.send("orders", order, key=key, timestamp=NOON + 1000 * second, headers={"trace": key})

    def _dump_log(self, partition):
        cluster = self.cluster
        commit = cluster.committed(GROUP, partition)
        return {
            "start": cluster.start_offset(partition),
            "end": cluster.end_offset(partition),
            "commit": commit and list(commit),
            "records": [
                [offset, shown(key), shown(value), timestamp, [[name, shown(data)] for name, data in headers]]
                for offset, key, value, timestamp, headers, _ in cluster.records(partition)
            ],
        }

    def _load(self, topics):
        cluster = self.cluster
        for topic, stored in topics.items():
            cluster.create_topic(topic, len(stored["partitions"]), stored["config"])
            for number, log in enumerate(stored["partitions"]):
                partition = Partition(topic, number)
                for offset, key, value, timestamp, headers in log["records"]:
                    pairs = [(name, raw(text)) for name, text in headers]
                    cluster.append(partition, raw(key), raw(value), timestamp, pairs, offset)
                cluster.write(cluster.log(partition), [], offset=log["end"])  # Past the transaction markers.
                cluster.trim(partition, log["start"])
                if log["commit"]:
                    cluster.set_committed(GROUP, partition, Committed(*log["commit"]))


def local_files(state_dir):
    """What each SQLite file holds, but for the changelog positions, which follow the pace of commits."""
    queries = (
        "SELECT sql FROM sqlite_master ORDER BY name",
        "SELECT * FROM rows ORDER BY key, slot",
        "SELECT topic FROM changelogs ORDER BY topic",
    )
    found = {}
    for path in sorted(state_dir.rglob("*.sqlite")):
        with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as db:
            tables, stored, changelogs = (db.execute(query).fetchall() for query in queries)
        stored = [(key, slot, without_attempts(row)) for key, slot, *row in stored]
        found[path.relative_to(state_dir).as_posix()] = [tables, stored, changelogs]
    return found


def without_attempts(row):
    """The golden app is older than the attempts in a parked queue."""
    value, clock, _ = row
    return (msgspec.structs.astuple(rows.unpack_queue(value))[:4], clock) if clock == rows.PARKED_KEY else tuple(row)
