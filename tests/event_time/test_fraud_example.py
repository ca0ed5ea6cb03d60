"""docs/examples/fraud.py, under the harness and on real Kafka."""

import asyncio
import json
import re
import runpy
from contextlib import closing
from datetime import UTC, datetime, timedelta
from pathlib import Path

from asyncstreams.testing import Harness
from tests.support.outsider import Outsider, eventually

EXAMPLE = Path(__file__).parents[2] / "docs" / "examples" / "fraud.py"
# Recent, or the broker's retention could delete the records.
START = datetime.now(UTC).replace(minute=0, second=0, microsecond=0) - timedelta(hours=2)


def at(minutes):
    return (START + timedelta(minutes=minutes)).isoformat().replace("+00:00", "Z")


def order(customer, cents, minutes):
    return {"customer": customer, "cents": cents, "placed": at(minutes)}


def spend(minutes, cents, risk, over_limit):
    return {"start": at(minutes), "end": at(minutes + 5), "value": dict(cents=cents, risk=risk, over_limit=over_limit)}  # noqa: C408


INPUT = {
    "customers": {"c1": {"cents_limit": 50_000}, "c2": {"cents_limit": 50_000}},
    "orders": {
        "o1": order("c1", 30_000, 0),
        "o2": order("c2", 1000, 1),
        "o3": order("c1", 40_000, 4),
        "o4": order("c1", 2000, 5),
    },
    "payments": {"o1": {"paid": at(2)}, "o2": {"paid": at(16)}, "o3": {"paid": at(19.1)}},
}
SPEND = [("c1", spend(0, 70_000, 0.4, True)), ("c1", spend(5, 2000, 0.02, False)), ("c2", spend(0, 1000, 0.01, False))]
UNPAID = [(key, INPUT["orders"][key]) for key in ("o3", "o4")]


def by_key(pairs):
    return sorted(pairs, key=lambda pair: pair[0])


async def test_the_last_windows_and_alerts_come_once_the_topics_go_quiet():
    async with Harness(runpy.run_path(str(EXAMPLE))["topology"], partitions=3, start=START) as harness:
        for topic, records in INPUT.items():
            for key, value in records.items():
                await harness.send(topic, json.dumps(value).encode(), key, wait=False)
        await harness.restart(crash=True)
        await harness.advance(1000)
        assert by_key((each.key, each.value) for each in harness.read("spend")) == SPEND
        assert by_key((each.key, each.value) for each in harness.read("unpaid")) == UNPAID


def produce(outsider, unique):
    """The backlog, and in each partition a payment that takes event time past it."""
    producer = outsider.producer()
    for topic, records in INPUT.items():
        outsider.create(unique + topic, 2)
        for key, value in records.items():
            producer.produce(unique + topic, json.dumps(value), key, timestamp=int(START.timestamp() * 1000))
    for number in range(20):
        producer.produce(unique + "payments", json.dumps({"paid": at(60)}), f"later{number}")
    assert producer.flush(60) == 0


async def test_a_backlog_on_kafka(kafka, unique, tmp_path):
    app = tmp_path / "fraud.py"
    app.write_text(re.sub(r'"(fraud|orders|payments|customers|spend|unpaid)"', rf'"{unique}\1"', EXAMPLE.read_text()))

    def read(topic, count):
        eventually(lambda: len(outsider.read(unique + topic)) >= count)
        return by_key((each.key().decode(), json.loads(each.value())) for each in outsider.read(unique + topic))

    with closing(Outsider(kafka)) as outsider:
        await asyncio.to_thread(produce, outsider, unique)
        topology = runpy.run_path(str(app))["topology"]
        async with topology.running(brokers=kafka, state_dir=tmp_path / "state", commit_interval=0.2):
            assert await asyncio.to_thread(read, "spend", len(SPEND)) == SPEND
            assert await asyncio.to_thread(read, "unpaid", len(UNPAID)) == UNPAID
