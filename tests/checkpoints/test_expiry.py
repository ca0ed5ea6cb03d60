"""Checkpoints that no finishing record deletes."""

import asyncio

import pytest

from asyncstreams import Reject
from asyncstreams._broker.protocol import Committed, Partition
from tests.checkpoints.rig import Paid, handling, stored
from tests.runtime.fleet import until

DAY = 86_400


@pytest.mark.parametrize(("retention", "days"), [(20 * DAY * 1000, 20), (-1, 90)])
async def test_a_letters_checkpoints_stay_as_long_as_kafka_keeps_the_letter(fleet, retention, days):
    async def handle(record, ctx):
        await Paid().through(ctx, 0)
        raise Reject("a bug")

    fleet.cluster.create_topic("in", 1)
    fleet.cluster.create_topic("dead", 1, {"retention.ms": str(retention)})
    fleet.send("k")
    worker = fleet.start(handling(handle))
    await until(lambda: fleet.offset() == 1)
    await worker.stop()
    for wait, is_kept in ((days - 1, True), (2, False)):
        await asyncio.sleep(wait * DAY)
        worker = fleet.start(handling(handle))
        await asyncio.sleep(70)
        assert bool(stored(fleet.cluster)) == is_kept
        await worker.stop()


async def test_those_of_a_record_that_never_comes_back_go_and_those_of_an_unfinished_one_stay(fleet):
    paid = Paid()

    async def handle(record, ctx):
        await paid.through(ctx, record.value)
        await asyncio.Event().wait()

    fleet.cluster.create_topic("in", 1)
    fleet.send("passed over", "unfinished")
    worker = fleet.start(handling(handle))
    await until(lambda: len(paid.receipts) == 2)
    await worker.crash()
    fleet.cluster.set_committed("app", Partition("in", 0), Committed(1, ""))
    await asyncio.sleep(8 * DAY)
    fleet.start(handling(handle))
    await asyncio.sleep(70)
    assert stored(fleet.cluster) == 1
    assert paid.counts == {"": 2}
